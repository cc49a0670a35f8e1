from pathlib import Path

from pytest_torchguard import torchguard


def pytest_collection_modifyitems(items):
    # This hook is given the tests of every folder.
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent) and not item.get_closest_marker("torchguard"):
            item.add_marker(torchguard)
