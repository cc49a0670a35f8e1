"""What exists? One tracker for each family of resources."""
