"""Examples: run each as ``python -m examples.<name>`` from the repository root."""
