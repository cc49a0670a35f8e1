"""The first of our code to run in a new interpreter. It imports nothing before it can keep that from the child.

A script comes here through `entry.pth`, which is installed in site-packages, and a multiprocessing child as it
unpickles its start-up data. Whatever goes wrong must stay silent: the parent then reports the child as unchecked.
"""

import os

from pytest_torchguard.system.private_imports import PrivateImports

#: Its value is the path of a file with the `ChildConfig`.
VARIABLE = "_PYTEST_TORCHGUARD_CHILD"
#: The name under which `entry.pth` is installed. Python runs such files in order, and others may add to its path.
PTH_FILE = "zz_pytest_torchguard.pth"


def start_script() -> None:
    start(os.environ.pop(VARIABLE), is_script=True)


def start(config_file: str, is_script: bool = False) -> None:
    try:
        if os.stat(config_file).st_uid != os.geteuid():  # unpickling another user's file would run their code
            return
        with PrivateImports():
            from pytest_torchguard.children.child import guard_new_interpreter

            guard_new_interpreter(config_file, is_script)
    except Exception:
        pass
