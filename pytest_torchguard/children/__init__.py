"""Guarding inside the Python processes that tests start. `parent.py` and `child.py` are the two sides."""
