import importlib.util
import sys

import pytest

pytest.register_assert_rewrite("harness")

from harness import XDIST, Suite  # noqa: E402

collect_ignore = (
    [] if sys.platform == "linux" else ["exit", "replay", "watcher", "children", "kinds/cuda", "test_docs.py"]
)


@pytest.fixture
def suite(pytester, monkeypatch):
    return Suite(pytester, monkeypatch)


@pytest.fixture(params=[(), XDIST], ids=["serial", "xdist"])
def mode(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
