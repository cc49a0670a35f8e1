"""pytest's parent process on Linux. It sees the exit, a stall, and a run that is cut short. Start at `launch.py`."""
