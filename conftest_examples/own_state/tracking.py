"""Stands for an experiment tracker."""

_active_run = None


def active_run():
    return _active_run


def set_active_run(name):
    global _active_run
    _active_run = name
