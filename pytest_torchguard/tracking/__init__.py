"""The machinery that every kind of leak uses. The kinds themselves are in `kinds/`."""
