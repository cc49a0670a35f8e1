"""A crash, hang or error while the interpreter exits. It has no tracker: the watcher in `shutdown/` finds these."""

from pytest_torchguard.tracking.kind import Kind

KIND = Kind("exit", uses=("thread",), action="set up", stable_names=True)
