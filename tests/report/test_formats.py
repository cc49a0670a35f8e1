import json
from pathlib import Path

import pytest
from harness import LEAK

SAMPLE = json.loads((Path(__file__).parents[1] / "samples/report-1.json").read_text())


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items() if key != "torch"}
    return [shape(each) for each in value[:1]] if isinstance(value, list) else type(value)


def test_json_keeps_every_field_of_format_1(suite):
    now, stored = shape(suite.write(LEAK).guarded().report), shape(SAMPLE)
    assert now.pop("findings")[0].items() >= stored.pop("findings")[0].items()
    assert now.items() >= stored.items()


@pytest.mark.linux
def test_json_to_a_redirected_stdout_comes_once_and_loses_no_output(suite):
    output = suite.write(LEAK).plain("--torchguard", "--torchguard-json=/dev/stdout").output
    assert "1 failed, 1 passed" in output
    assert output.count('"findings"') == 1
    report, _ = json.JSONDecoder().raw_decode(output[output.index("\n{") + 1 :])
    assert (len(report["findings"]), report["exit"]) == (1, "clean")


def test_json_is_written_after_an_interrupt(suite):
    result = suite.write(LEAK + "def test_stops(): raise KeyboardInterrupt").guarded()
    assert (result.verdicts, result.report["complete"]) == ([("test_leaks", "fail", "fd")], False)


def test_summary_groups_by_origin_and_stays_short(suite):
    singles = "".join(f"def test_{n}(): KEPT.append(open(__file__))\n" for n in range(30))
    shared = (
        "def leak(): KEPT.append(open(__file__))\n@pytest.mark.parametrize('n', range(40))\ndef test_many(n): leak()"
    )
    output = suite.write(f"import pytest\nKEPT = []\n{singles}{shared}").guarded("--tb=no", "-rN").output
    summary = output.partition("= torchguard =")[2].splitlines()[1:]
    assert summary[0] == "torchguard: 70 tests guarded, 70 leaks (70 fd)"
    assert summary[1] == "   40 fail fd at test_it.py:33 in leak: test_it.py::test_many[0] and 39 more"
    assert len(summary) < 16


@pytest.mark.linux
def test_github_annotation_is_on_the_origin_line_and_names_stay_text(suite):
    suite.setenv("GITHUB_ACTIONS", "true")
    suite.setenv("GITHUB_WORKSPACE", str(suite.path.parent))
    suite.write(r"""
        KEPT = []
        def test_leaks():
            KEPT.append(open("100%\n::warning::\x1b[2J", "w"))
    """)
    result = suite.guarded()
    (annotation,) = [line for line in result.output.splitlines() if line.lstrip().startswith("::")]
    assert annotation.startswith(f"::error file={suite.path.name}/test_it.py,line=3,title=torchguard[fd]::")
    assert "100%25" in annotation
    assert "\x1b" not in result.output
    assert result.junit("failure") == ["test_leaks"]
