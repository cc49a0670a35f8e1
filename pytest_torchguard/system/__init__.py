"""The operating system and the interpreter: facts, patches, logs and source files."""
