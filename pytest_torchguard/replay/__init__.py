"""Running tests again in fresh interpreters, and searching for those that cause something."""
