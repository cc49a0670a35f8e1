import os

import pytest

from pytest_torchguard.children.commands import environment_of, read_shell_line


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python3.12 -u -W error train.py -I", "guarded"),
        ("launcher --nproc-per-node=2 train.py", "guarded"),
        ("./launcher", "guarded"),
        ("cd sub&&timeout 10 python -m train", "guarded"),
        ("bash -lc 'python train.py'", "guarded"),
        ("bash run.sh", "perhaps"),
        ("python -X dev -uI train.py", "unchecked"),
        ("python -Sc pass", "unchecked"),
        ("isolated", "unchecked"),
        ("python --version", "untouched"),
        ("env", "untouched"),
        ("sh -c 'echo $PYTHONPATH'", "untouched"),
        ("echo 'unbalanced", "untouched"),
    ],
)
def test_reading_a_command(tmp_path, line, expected):
    for name, shebang in ("launcher", "#!/usr/bin/env python3"), ("isolated", "#!/usr/bin/python3 -I"):
        (tmp_path / name).write_text(f"{shebang}\n")
        (tmp_path / name).chmod(0o755)
    command = read_shell_line(line, str(tmp_path), str(tmp_path))
    seen = {"unchecked": command.obstacle, "guarded": command.is_python, "perhaps": command.may_be_python}
    assert next((word for word, true in seen.items() if true), "untouched") == expected


def test_variables_of_native_code_are_inherited():
    os.putenv("SET_BY_NATIVE_CODE", "a=b")
    try:
        assert environment_of(None)["SET_BY_NATIVE_CODE"] == "a=b"
    finally:
        os.unsetenv("SET_BY_NATIVE_CODE")
