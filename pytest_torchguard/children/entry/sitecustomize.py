"""The first code that runs in a new interpreter that is to be guarded.

A script finds this file through PYTHONPATH, and imports it as its `sitecustomize`. multiprocessing's children run it
with `CONFIG` set. Any Python may come here, so the syntax is plain, and whatever goes wrong must stay silent: the
parent then reports the child as unchecked.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_loaded_before = set(sys.modules)
_is_script = __name__ == "sitecustomize"

if _is_script:  # undo all that the parent did to bring us here
    _config = os.environ.pop("_PYTEST_TORCHGUARD_CONFIG", "")
    sys.path[:] = [_entry for _entry in sys.path if _entry != _here]
    sys.path_importer_cache.pop(_here, None)
    _entries = [_entry for _entry in os.environ.pop("PYTHONPATH", _here).split(os.pathsep) if _entry != _here]
    if _entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(_entries)
    _this_module = sys.modules.pop(__name__)  # Python 2 would empty a module that nobody refers to
else:
    _config = globals()["CONFIG"]

try:
    if _config and sys.version_info >= (3, 10):
        if "pytest_torchguard" not in sys.modules:
            # By its path: this interpreter may not have the plugin installed, or may have another version of it.
            import importlib.machinery
            import importlib.util

            _package_parent = os.path.dirname(os.path.dirname(os.path.dirname(_here)))
            _spec = importlib.machinery.PathFinder.find_spec("pytest_torchguard", [_package_parent])
            assert _spec is not None and _spec.loader is not None  # noqa: PT018
            sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
            _spec.loader.exec_module(sys.modules[_spec.name])

        from pytest_torchguard.children.child import guard_new_interpreter

        guard_new_interpreter(_config, _is_script, _loaded_before)
except Exception:
    pass

if _is_script:
    # Run the user's own. If there is none, `site` takes the ImportError to mean just that.
    __import__("sitecustomize")
