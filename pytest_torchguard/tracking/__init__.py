"""The contracts of a kind, and nothing of any one kind. Start at `kind.py` and `tracked.py`."""
