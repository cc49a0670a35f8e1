"""An empty pytest plugin. Any `-p` makes pytest read the installed entry points, so the bare run names one too."""
