import os

import pytest
from harness import SCENARIOS


@pytest.fixture(autouse=True)
def own_temporary_folder(suite):
    (suite.path / "temporary").mkdir()
    suite.setenv("TMPDIR", str(suite.path / "temporary"))


def by_test(notes):
    return {note["owner"]["name"].split("::")[-1]: note for note in notes}


def test_scenario(suite, mode):
    result = suite.check_scenario("disk", "--torchguard-strict", *mode)
    notes = by_test(result.notes)
    assert result.status == 0
    assert notes["test_folder"]["summary"].startswith("1 temporary folder is left")
    assert notes["test_folder"]["summary"].endswith("80 MiB)")
    assert notes["test_checkpoints"]["summary"] == (
        "2 checkpoints are left in the working folder (best.ckpt, last.ckpt, 8 bytes)"
    )


def test_clean_up_deletes_nothing(suite):
    source = (SCENARIOS / "disk.py").read_text()
    result = suite.write(source).guarded("--torchguard-cleanup", "-otorchguard_fail=disk")
    paths = [resource["name"] for finding in result.findings for resource in finding["resources"]]
    assert paths
    assert [path for path in paths if not os.path.exists(path)] == []
    assert all("not proven" in finding["details"]["not undone"] for finding in result.findings)


def test_threshold_and_pytests_default_folder(suite):
    suite.write("""
        import tempfile

        def test_leaves():
            with tempfile.NamedTemporaryFile(delete=False) as file:
                file.truncate(2**20)

        def test_tmp_path(tmp_path):
            (tmp_path / "last.pt").write_bytes(bytes(2**20))
    """)
    suite.ini("torchguard_size_threshold = 0.5\ntorchguard_fail = disk")
    command = suite.pytest_command("--torchguard", "--torchguard-json=report.json")
    result = suite.command(*(word for word in command if not word.startswith("--basetemp")))
    assert result.verdicts == [("test_leaves", "fail", "disk")]


def test_rule_for_one_file_does_not_accept_another(suite):
    suite.ini("torchguard_allow = disk:*/best.pt").write("""
        def test_it():
            for name in "best.pt", "stray.pt":
                open(name, "wb").close()
    """)
    [note] = suite.guarded().notes
    assert "stray.pt" in note["summary"]
    assert "best.pt" not in note["summary"]


def test_threshold_with_a_unit_is_refused(suite):
    result = suite.ini("torchguard_size_threshold = 64MB").plain()
    assert result.status == pytest.ExitCode.USAGE_ERROR
    assert "torchguard_size_threshold: expected a number of MiB" in result.output


@pytest.mark.linux
@pytest.mark.torch
def test_what_torch_saves_is_a_checkpoint_under_any_name(suite):
    suite.write("""
        import os, torch

        def test_path():
            torch.save(1, "weights")

        def test_file_then_rename():
            with open("draft", "wb") as file:
                torch.save(1, file)
            os.replace("draft", "latest")

        def test_folder_then_rename():
            os.mkdir("part")
            torch.save(1, "part/state", _use_new_zipfile_serialization=False)
            os.rename("part", "step-1")

        def test_torchscript():
            torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "traced")

        def test_tmp_path(tmp_path):
            torch.save(1, tmp_path / "weights")
    """)
    notes = by_test(suite.guarded().notes)
    assert {test: note["resources"][0]["name"] for test, note in notes.items()} == {
        "test_path": str(suite.path / "weights"),
        "test_file_then_rename": str(suite.path / "latest"),
        "test_folder_then_rename": str(suite.path / "step-1/state"),
        "test_torchscript": str(suite.path / "traced"),
    }
