# Importing these changes torch, so not even the search for doctests may. `test_other.py` runs them.
collect_ignore = ["other.py", "on_other.py"]
