"""The pytest side, and the only layer that imports pytest.

The entry point and `-p pytest_torchguard` both name the real plugin like this, so that it is
registered once, however many ways it is asked for.
"""

pytest_plugins = ["pytest_torchguard.plugin.hooks"]
