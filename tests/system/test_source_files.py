import ntpath
import os

import pytest

from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles


@pytest.mark.parametrize(
    ("file", "code_origin", "short"),
    [
        (r"C:\Work\src\Data.py", CodeOrigin.USER, "src/Data.py"),
        (r"c:\work\src\Data.py", CodeOrigin.USER, "src/Data.py"),
        (r"C:/Work/src\Data.py", CodeOrigin.USER, "src/Data.py"),
        (r"C:\Work\.venv\Lib\site-packages\PIL\Image.py", CodeOrigin.LIBRARY, "site-packages/PIL/Image.py"),
        (r"C:\Workshop\data.py", CodeOrigin.LIBRARY, "C:/Workshop/data.py"),
    ],
)
def test_windows_paths_get_the_names_that_they_have_on_linux(monkeypatch, file, code_origin, short):
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        sources = SourceFiles(r"C:\Work")
        found = sources.code_origin(file), sources.short(file)
    assert found == (code_origin, short)
