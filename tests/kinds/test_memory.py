import importlib.util

import pytest

needs_numpy = pytest.mark.skipif(not importlib.util.find_spec("numpy"), reason="needs numpy")
COUNT_WALKS = """
import gc, pytest
from unittest import mock

@pytest.fixture(autouse=True, scope="session")
def no_walk():
    with mock.patch("gc.get_objects", wraps=gc.get_objects) as walk, mock.patch("gc.collect") as collect:
        yield
    assert (walk.call_count, collect.call_count) == (0, 0)
"""


@pytest.mark.linux
@pytest.mark.torch
def test_scenario(suite, mode):
    result = suite.check_scenario("memory", *mode, unless_skipped={"test_loss_keeps_its_graph"})
    notes = {note["owner"]["name"].split("::")[-1]: note for note in result.notes}
    holders = {test: (note["holder"] or "").removeprefix("test_memory.") for test, note in notes.items()}
    assert holders["test_model"].startswith("ZOO['large']")
    assert holders["test_view_of_an_array"].startswith("ARRAYS['frames'][0]['first']")
    assert holders["test_mapped_tensor"].startswith("MAPPED[0]")
    assert holders.get("test_loss_keeps_its_graph", "LOSSES[0]").startswith("LOSSES[0]")
    assert holders["test_steady_keeps_losses"].startswith("GROWING[")
    assert "`self`" in holders["test_attribute"]
    assert "load_table.cache_clear()" in notes["test_cached"]["fix"]
    for test in "test_views_count_once", "test_only_its_own_part":
        assert notes[test]["summary"] == "1 tensor is still in host memory (76.29 MiB)"
    assert notes["test_many_small_tensors"]["resources"] == [{"kind": "memory", "name": "tensor"}]
    assert notes["test_steady_keeps_losses"]["details"]["grows"].endswith("4 bytes, 8 bytes, 12 bytes")


@needs_numpy
def test_clean_tests_pay_for_no_walk_of_the_heap(suite):
    suite.write(COUNT_WALKS, "conftest.py").write("import numpy\nTABLE = numpy.empty(10**8)", "table.py")
    suite.write("""
        import numpy, pytest, tempfile

        @pytest.fixture
        def batch():
            return numpy.empty(10**8)

        def test_frees(batch):
            assert len(numpy.empty(10**8)) == len(batch)

        def test_imports_while_it_holds_much():
            local = numpy.empty(10**8)
            import table

        def test_leaves_a_small_folder():
            tempfile.mkdtemp(dir=".")

        def test_last():
            pass
    """)
    result = suite.guarded()
    assert (result.status, result.verdicts) == (0, [])


@pytest.mark.linux
@needs_numpy
def test_threshold_and_enforcing_without_torch(suite):
    suite.ini("torchguard_size_threshold = 8\ntorchguard_fail = memory").write("""
        import numpy
        KEPT = []

        def test_keeps():
            KEPT.append(numpy.empty(2**21))

        def test_block(leak_guard):
            with leak_guard.block():
                KEPT.append(numpy.empty(2**21))

        def test_steady(leak_guard):
            leak_guard.assert_steady(lambda: KEPT.append(numpy.empty(1)))

        def test_keeps_less():
            KEPT.append(numpy.empty(2**20))
    """)
    result = suite.guarded()
    assert result.verdicts == [(test, "fail", "memory") for test in ("test_block", "test_keeps", "test_steady")]
    assert "1 array is still in host memory (16 MiB)" in result.failure_of("test_keeps")
