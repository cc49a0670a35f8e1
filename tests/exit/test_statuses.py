import signal

import pytest

from pytest_torchguard.system.exits import ending


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (3, "ended with status 3"),
        (-signal.SIGSEGV, "died of SIGSEGV"),
        (0xC000_0005, "died of STATUS_ACCESS_VIOLATION (0xC0000005)"),
        (0xC000_0135, "died of an exception (0xC0000135)"),
        (0xFFFF_FFFF, "ended with status 4294967295"),  # exit(-1) on Windows
    ],
)
def test_ending(status, words):
    assert ending(status) == words
