import tracking

from pytest_torchguard import State


def pytest_torchguard_state():
    return [State("tracking_run", read=tracking.active_run, restore=tracking.set_active_run, severity="note")]
