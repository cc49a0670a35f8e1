"""Did an interpreter exit well, and who broke it? `recorder.py` runs inside it, and `verdict.py` after its end."""
