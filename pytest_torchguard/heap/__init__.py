"""Walking objects, and the path that keeps one. Nothing here runs any of the user's code."""
