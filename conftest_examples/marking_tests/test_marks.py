import subprocess
import sys

from pytest_torchguard import LeakGuard, torchguard


@torchguard
def test_one_function(tmp_path):
    with open(tmp_path / "log", "w") as log:
        assert log.write("step 1") == 6


@torchguard(grace=5)
class TestWholeClass:
    def test_guarded(self):
        assert subprocess.run([sys.executable, "-c", "pass"]).returncode == 0

    @torchguard(enabled=False)
    def test_opted_out(self):
        assert subprocess.run([sys.executable, "-c", "raise SystemExit(1)"]).returncode == 1


def test_inside_a_test(leak_guard: LeakGuard, tmp_path):
    def step():
        (tmp_path / "metrics").write_text("0.5")

    with leak_guard.block():
        step()
    leak_guard.assert_steady(step, warmup=3, repeats=5)
    assert leak_guard.findings() == []
