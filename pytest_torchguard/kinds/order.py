"""A result that depends on test order. Nothing tracks it: `order/` finds it by replays, after the run."""

from pytest_torchguard.tracking.kind import Kind

KIND = Kind("order", in_children="never")
