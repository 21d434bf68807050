"""From a training step, as it was written, to the terms of the evidence."""
