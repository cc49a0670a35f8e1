"""Whose is it, and is it still there? Start at `monitor.py`."""
