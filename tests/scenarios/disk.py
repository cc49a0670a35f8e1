"""The large files here are sparse, and so take no space."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

MIB = 2**20


def fill(path, mebibytes):
    with open(path, "wb") as file:  # expect note disk of test_named_files
        file.truncate(mebibytes * MIB)


def test_folder():
    folder = Path(tempfile.mkdtemp())  # expect note disk
    (folder / "epoch").mkdir()
    fill(folder / "epoch/first", 40)
    fill(folder / "second", 40)


def test_folder_filled_by_a_child():
    folder = tempfile.mkdtemp()  # expect note disk
    subprocess.run([sys.executable, "-Sc", f"open('data', 'w').truncate({65 * MIB})"], cwd=folder, check=True)


def test_file():
    with tempfile.NamedTemporaryFile(delete=False) as file:  # expect note disk
        file.truncate(65 * MIB)


def test_named_files():
    for name in "first", "second":
        fill(os.path.join(tempfile.gettempdir(), f"{name}-{os.getpid()}"), 40)


def test_adds_to_an_older_file():
    with open(os.path.join(tempfile.gettempdir(), f"first-{os.getpid()}"), "ab") as file:
        file.truncate(65 * MIB)


def test_renamed_folder():
    folder = tempfile.mkdtemp()  # expect note disk
    fill(os.path.join(folder, "data"), 65)
    os.rename(folder, folder + "-final")


def test_no_more_than_the_threshold():
    fill(os.path.join(tempfile.mkdtemp(), "data"), 64)


def test_link_to_a_large_file(tmp_path):
    fill(tmp_path / "data", 65)
    os.symlink(tmp_path, os.path.join(tempfile.mkdtemp(), "link"))


def test_removed():
    with tempfile.TemporaryDirectory() as folder:
        fill(os.path.join(folder, "data"), 65)


def test_under_pytests_folders(tmp_path, tmp_path_factory, monkeypatch):
    fill(os.path.join(tempfile.mkdtemp(dir=tmp_path), "data"), 65)
    fill(tmp_path_factory.mktemp("other") / "last.pt", 65)
    monkeypatch.chdir(tmp_path)
    fill("last.pt", 0)


def test_shared_folder_filled_by_another_process():
    folder = os.path.join(tempfile.gettempdir(), f"cache-{os.getpid()}")
    os.mkdir(folder)
    subprocess.run([sys.executable, "-Sc", f"open('data', 'w').truncate({65 * MIB})"], cwd=folder, check=True)


def test_checkpoints():
    Path("best.ckpt").write_bytes(b"weights")  # expect note disk
    Path("last.ckpt").write_bytes(b"w")


def test_checkpoint_moved_into_place(tmp_path):
    fill(tmp_path / "draft", 0)
    shutil.move(tmp_path / "draft", "moved.pt")  # expect note disk


def test_checkpoint_removed():
    fill("removed.pt", 0)
    os.remove("removed.pt")


def test_other_file_in_the_working_folder():
    fill("results.csv", 65)


@pytest.fixture(scope="module")
def folders():
    os.mkdir("runs")
    folder = tempfile.mkdtemp()
    yield folder
    shutil.rmtree("runs")
    shutil.rmtree(folder)


def test_writes_into_a_fixtures_folders(folders):
    fill("runs/last.pt", 0)
    fill(os.path.join(folders, "data"), 65)


@pytest.fixture(scope="module")
def careless():
    return tempfile.mkdtemp()  # expect note disk


def test_fills_a_careless_fixtures_folder(careless):
    fill(os.path.join(careless, "data"), 65)


def test_steady(leak_guard):
    def step():
        with tempfile.NamedTemporaryFile(delete=False) as file:  # expect note disk of test_steady
            file.write(b"log")

    leak_guard.assert_steady(step)
