SOURCE = """
    import pytest
    from pytest_torchguard import Finding, LeakGuard
    KEPT = []

    def test_block_clean(leak_guard: LeakGuard):
        with open(__file__), leak_guard.block():
            open(__file__).close()

    def test_block_leaks(leak_guard):
        with leak_guard.block():
            KEPT.append(open(__file__))

    def test_steady(leak_guard):
        latest = {}
        def step():
            if "file" in latest:
                latest["file"].close()
            latest["file"] = open(__file__)
        leak_guard.assert_steady(step)
        latest["file"].close()

    def test_steady_after_warm_up(leak_guard):
        cache = []
        leak_guard.assert_steady(lambda: len(cache) < 3 and cache.append(open(__file__)))

    def test_garbage_is_not_growth(leak_guard):
        def step():
            cycle = [open(__file__)]
            cycle.append(cycle)
        leak_guard.assert_steady(step)

    def test_grows(leak_guard):
        leak_guard.assert_steady(lambda: KEPT.append(open(__file__)), warmup=1, repeats=3)

    def test_bad_repeats(leak_guard):
        with pytest.raises(ValueError, match="repeats"):
            leak_guard.assert_steady(int, repeats=0)

    @pytest.fixture
    def tidy():
        with open(__file__):
            yield

    def test_findings(tidy, leak_guard):
        assert leak_guard.findings() == []
        with open(__file__):
            (finding,) = leak_guard.findings()
            assert isinstance(finding, Finding)
            assert (finding.kind, finding.origin.function) == ("fd", "test_findings")
        assert leak_guard.findings() == []
"""


def test_checks_inside_a_test(suite):
    result = suite.write(SOURCE).plain("--torchguard-json=report.json")
    assert result.junit("failure") == ["test_block_leaks", "test_grows"]
    assert result.verdicts == [("test_block_leaks", "fail", "fd"), ("test_grows", "fail", "fd")]
    assert "on each of 3 calls after the warm-up: 1, 2, 3, 4" in result.output


def test_report_only_and_off_fail_nothing(suite):
    suite.write(SOURCE)
    assert suite.plain("--torchguard-report-only").status == 0
    assert suite.plain("--no-torchguard", "-k", "not findings").status == 0
