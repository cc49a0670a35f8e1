import re

import pytest

from pytest_torchguard.kinds.state.values import changed_briefly, comparable

LIBRARY = """
    import os
    CACHE = "SHARDS_CACHE"

    def first_use(folder):
        os.environ.setdefault(CACHE, folder)
        os.environ["SHARDS_READY"] = "yes"

    def seed_everything(seed):
        os.environ["SHARDS_SEED"] = str(seed)

    def launch():
        os.environ["MASTER_PORT"] = "29500"

    def load(name):
        os.environ[name] = "1"
"""


def subjects(findings):
    return sorted((each["owner"]["name"].split("::")[-1], each["subject"]) for each in findings)


@pytest.mark.linux
@pytest.mark.torch
def test_each_row_has_its_severity_and_a_failing_test_names_it(suite):
    suite.write("def test_victim(): assert False", "test_victim.py")
    result = suite.check_scenario("state_rows", "-Werror::UserWarning", also_failing={"test_victim"})
    found = result.findings + result.notes
    summaries = {each["owner"]["name"].split("::")[-1]: each["summary"] for each in found}
    assert "float32_matmul_precision from highest to medium" in summaries["test_precision"]
    assert "from off to torch.bfloat16 on cpu" in summaries["test_autocast"]
    assert {"env.WORLD_SIZE", "inductor.triton.cudagraphs", "operator.kept::scale", "torch.Tensor.cuda"} <= {
        resource["name"] for each in found for resource in each["resources"]
    }
    lead = result.explanation_of("test_victim")
    assert "::test_dispatch_mode: the stack of dispatch modes was changed from [] to [Counts]" in lead
    assert re.search(r"and \d+ older changes", lead)


def test_a_variables_value_is_in_no_report(suite):
    suite.setenv("OLD_TOKEN", "first-secret")
    suite.setenv("GITHUB_ACTIONS", "true")
    suite.write("""
        import os

        def test_sets():
            os.environ["OLD_TOKEN"] = "second-secret"
            os.environ.update(NEW_TOKEN="third-secret")

        def test_victim():
            assert False
    """)
    args = "-v", "-otorchguard_fail=state:env.OLD_*", "--torchguard-html=report.html"
    result = suite.guarded(*args)
    assert result.verdicts == [("test_sets", "fail", "state"), ("test_sets", "note", "state")]
    assert "test_it.py:4 in test_sets" in result.failure_of("test_sets")
    reports = [(suite.path / name).read_text() for name in ("report.json", "report.html", "junit.xml", "output.txt")]
    assert all("NEW_TOKEN" in text and "-secret" not in text for text in reports)


def test_who_is_blamed_for_a_variable(suite):
    suite.write(LIBRARY, "site-packages/shards.py").write("import os; os.environ['LAZY'] = '1'", "lazy.py")
    suite.ini("pythonpath = . site-packages").write("""
        import os, pytest, shards
        from unittest import mock
        os.environ["AT_IMPORT"] = "1"

        def test_first_use():
            shards.first_use(os.getcwd())
            with mock.patch.dict(os.environ):  # this sets every variable again as it ends
                pass

        def test_value_given_to_a_library():
            shards.seed_everything(2)

        def test_launcher_variable():
            shards.launch()

        def test_name_given_to_a_library():
            shards.load("GIVEN")

        def test_hides_a_leak_for_a_while(monkeypatch):
            monkeypatch.delenv("GIVEN")
            import colorsys

        def test_repairs():
            del os.environ["GIVEN"]

        def test_undoes_its_import():
            with mock.patch.dict(os.environ):
                import lazy

        def test_removes_what_an_import_set():
            del os.environ["AT_IMPORT"]

        def test_first_port():
            os.environ["PORT"] = "1"

        @pytest.fixture(scope="class")
        def restores():
            with mock.patch.dict(os.environ, MODE="fast"):
                yield

        @pytest.mark.usefixtures("restores")
        class TestUnderAFixture:
            def test_second_port(self):
                os.environ["PORT"] = "2"

            def test_removes_what_the_fixture_set(self):
                del os.environ["MODE"]
    """)
    assert subjects(suite.guarded().notes) == [
        ("test_first_port", "env.PORT"),
        ("test_launcher_variable", "env.MASTER_PORT"),
        ("test_name_given_to_a_library", "env.GIVEN"),
        ("test_removes_what_an_import_set", "env.AT_IMPORT"),
        ("test_removes_what_the_fixture_set", "env.MODE"),
        ("test_second_port", "env.PORT"),
        ("test_value_given_to_a_library", "env.SHARDS_SEED"),
    ]


def test_old_handlers_and_those_of_pytest_timeout_cause_no_finding(suite):
    suite.write("""
        import pytest, signal

        class Server:
            def __init__(self):
                self.log = open(__file__)
            def stop(self, *args): ...

        @pytest.fixture(scope="class")
        def server():
            previous = signal.signal(signal.SIGTERM, Server().stop)
            yield
            signal.signal(signal.SIGTERM, previous)

        class TestServer:
            def test_swaps_the_handler(self, server):
                previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
                import colorsys
                signal.signal(signal.SIGTERM, previous)

            def test_fails(self):
                assert False  # pytest-timeout then takes its handler away
    """)
    assert suite.guarded("-ptimeout", "--timeout=60").verdicts == []


@pytest.mark.linux
def test_a_lead_names_only_what_is_still_changed(suite, mode):
    suite.write("""
        import os, tempfile

        def test_leaks(): os.environ.update(RANK="1", SIZE="2")
        def test_repairs(): del os.environ["RANK"]
        def test_leaks_again(): os.environ["SIZE"] = "4"

        def test_deletes_its_folder():
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)

        def test_victim(request):
            os.chdir(request.config.rootpath)
            os.environ["OWN"] = "1"
            assert False
    """)
    lines = suite.guarded(*mode).explanation_of("test_victim").splitlines()[1:]
    assert lines == [
        "A lead, which may not be the cause: this test began with state that was left changed",
        f"  by test_it.py::test_deletes_its_folder: the current folder was changed from {suite.path} to a folder that "
        "was deleted and not put back",
        "  by test_it.py::test_leaks_again: the environment variable SIZE was changed and not put back",
        "To find and prove the cause, run again with --torchguard-bisect",
    ]


OWN_STATE = """
    import dataclasses
    from pytest_torchguard import State

    @dataclasses.dataclass
    class Options:
        debug: bool = False

    RUNS, OPTIONS, CLIENT = [], Options(), {"url": "local"}

    def pytest_torchguard_state():
        yield State("runs", lambda: RUNS)
        yield State("options", lambda: OPTIONS)
        yield State("client", lambda: CLIENT["url"])
        yield State("restless", object)
"""


def test_a_projects_own_state(suite, mode):
    suite.write(OWN_STATE, "conftest.py").write("""
        import pytest
        from conftest import CLIENT, OPTIONS, RUNS

        def test_breaks_a_read(): CLIENT.clear()
        def test_first_run(): RUNS.append("first")
        def test_second_run(): RUNS.append("second")

        @pytest.mark.torchguard(allow="state:options")
        def test_accepted(): OPTIONS.debug = True

        def test_victim():
            RUNS.append("own")
            try:
                assert RUNS == ["own"]
            finally:
                RUNS.clear()
    """)
    result = suite.guarded(*mode)
    assert result.junit("failure") == ["test_first_run", "test_second_run", "test_victim"]
    assert "runs was changed from [] to ['first'] and not put back" in result.failure_of("test_first_run")
    assert ("test_accepted", "accepted", "state") in result.verdicts
    assert re.findall(r"::(\w+): runs", result.explanation_of("test_victim")) == ["test_second_run", "test_first_run"]
    assert result.report["switched_off"] == {
        "state:client": "its read() raised KeyError: 'url'",
        "state:restless": "its read() gives a different value on each call. Return plain data, such as a list",
    }


@pytest.mark.parametrize(
    ("returned", "error"),
    [
        ("[('runs', list)]", "must return a list of State(name, read, restore=None), not ('runs'"),
        ("[State('runs', [])]", "State 'runs': read must be a function, not a list"),
        ("[State('runs', list), State('runs', dict)]", "two states are named 'runs'"),
        ("State('env.HOME', list)", "'env.HOME' is the name of state that is watched already"),
        ("State('tracking_run', list)", "state has no check named 'traking_run'. Did you mean 'tracking_run'?"),
    ],
)
def test_bad_state_is_a_usage_error(suite, returned, error):
    suite.write(f"from pytest_torchguard import State\ndef pytest_torchguard_state(): return {returned}", "conftest.py")
    result = suite.write("def test_it(): pass").guarded("-otorchguard_allow=state:traking_run")
    assert (result.status, error in result.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_a_rule_may_name_a_state_that_this_run_does_not_load(suite):
    suite.write(OWN_STATE, "integration/conftest.py").write("def test_it(): pass", "unit/test_it.py")
    assert suite.ini("torchguard_allow =\n state:runs\n state:*_TOKEN").guarded("unit").status == 0


def test_of_a_long_collection_only_the_difference_is_shown():
    before = dict.fromkeys(range(100), "old")
    wording = changed_briefly(comparable(before), comparable({**before, 70: "new"}))
    assert wording == "has lost {70: 'old'} and gained {70: 'new'}, and was not put back"
