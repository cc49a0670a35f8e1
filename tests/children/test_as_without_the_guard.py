import json
import sys

from harness import SCENARIOS


def test_varied_children_see_and_do_the_same(suite, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    suite.write((SCENARIOS / "varied_children.py").read_text())
    were_guarded = suite.path / "guarded.txt"

    def seen(*flags):
        # By the ini file, since a child of multiprocessing has pytest's own arguments.
        suite.ini("\n".join(["torchguard_grace = 0.2", *flags]))
        result = suite.plain("test_it.py", "--torchguard-json=report.json")
        assert result.status == 0
        answers = were_guarded.read_text().split()
        were_guarded.unlink()
        assert set(answers) == {str(bool(flags))}
        return json.loads((suite.path / "seen.json").read_text()), result

    bare, _ = seen()
    guarded, result = seen("torchguard = true", "torchguard_children = true")
    assert len(bare) >= 50
    for name in bare:
        if sys.version_info >= (3, 11) or name not in ("fork", "spawn"):  # 3.10 prints a line of ours
            assert (name, guarded[name]) == (name, bare[name])
    assert (result.findings, result.report["switched_off"]) == ([], {})
    assert [note["summary"] for note in result.notes] == ["a child is unchecked: it did not answer (7 children)"]
