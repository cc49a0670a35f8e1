"""Whose is it, and is it still there? `scopes.py` knows who is running, and `check.py` judges what they leave."""
