"""The first code that runs in a replay, and in each Python that the replay starts. PYTHONPATH leads them here.

Any Python may come here, so the syntax is plain. What one before 3.10 changes is not put back.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if _entry != _here]
_this_module = sys.modules.pop(__name__)  # Python 2 would empty a module that nobody refers to

if sys.version_info >= (3, 10):  # noqa: UP036
    if "pytest_torchguard" not in sys.modules:
        # By its path: this interpreter may not have the plugin installed, or may have another version of it.
        import importlib.machinery
        import importlib.util

        _package_parent = os.path.dirname(os.path.dirname(os.path.dirname(_here)))
        _spec = importlib.machinery.PathFinder.find_spec("pytest_torchguard", [_package_parent])
        assert _spec is not None and _spec.loader is not None  # noqa: PT018
        sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[_spec.name])
    from pytest_torchguard.replay.saving import save_originals

    save_originals()

# Run the user's own. If there is none, `site` takes the ImportError to mean just that.
__import__("sitecustomize")
