"""One file for each format, and the advice texts."""
