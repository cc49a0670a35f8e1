import pytest


@pytest.mark.linux
def test_patched_calls_behave_as_the_originals(suite):
    suite.write(
        """
        import builtins, inspect, os, subprocess, threading
        PLACES = [(builtins, "open"), (os, "open"), (os, "dup2"), (os, "fork"), (os, "dup"), (os, "pipe")]
        PLACES += [(threading.Thread, "start"), (subprocess.Popen, "_execute_child")]
        ORIGINALS = [getattr(*place) for place in PLACES]
        """,
        "conftest.py",
    ).write("""
        import atexit, copy, inspect, io, mmap, os, pickle, sys, threading, warnings
        import pytest
        from conftest import ORIGINALS, PLACES

        @pytest.mark.parametrize("index", range(len(PLACES)))
        def test_looks_the_same(index):
            patched, original = getattr(*PLACES[index]), ORIGINALS[index]
            assert patched is not original
            assert inspect.signature(patched) == inspect.signature(original)
            assert (patched.__name__, patched.__doc__) == (original.__name__, original.__doc__)
            assert inspect.isbuiltin(patched) == inspect.isbuiltin(original)
            assert pickle.loads(pickle.dumps(patched)) is copy.deepcopy(patched) is patched

        def test_same_object_and_keywords(tmp_path):
            assert io.open is open
            assert os.open in os.supports_dir_fd
            open(file=__file__, mode="rb").close()
            os.close(os.open(path=__file__, flags=os.O_RDONLY))

        def test_as_a_class_attribute():
            class Reader:
                opener = open
            Reader().opener(__file__).close()

        def test_errors():
            with pytest.raises(FileNotFoundError):
                open("/no/such/file")
            with pytest.raises(TypeError, match="file"):
                open()

        def test_called_with_no_python_caller():
            atexit.register(open, __file__, "rb", 0)

        def test_warning_names_the_caller():
            with pytest.warns(RuntimeWarning) as caught:
                open(__file__, "rb", buffering=1).close(); line = sys._getframe().f_lineno
            assert (caught[0].filename, caught[0].lineno) == (__file__, line)

        def test_warning_of_an_import_names_the_importer(tmp_path, monkeypatch):
            (tmp_path / "old.py").write_text("import warnings; warnings.warn('old', stacklevel=2)")
            monkeypatch.syspath_prepend(tmp_path)
            with pytest.warns(UserWarning) as caught:
                import old
            assert caught[0].filename == __file__

        def test_mmap_is_still_a_class():
            class Ring(mmap.mmap):
                pass
            with Ring(-1, 1) as ring, mmap.mmap(-1, 1) as plain:
                assert isinstance(ring, mmap.mmap) and isinstance(plain, mmap.mmap)
                assert type(ring) is Ring and not isinstance(plain, Ring)
    """)
    result = suite.guarded()
    assert (result.status, result.report["switched_off"]) == (0, {})


PICKLE_ALL = """
    import builtins, importlib.util, io, mmap, os, pickle, sqlite3, subprocess, threading

    def calls():
        patched = [open, io.open, os.open, os.pipe, os.dup2, os.system, sqlite3.connect, mmap.mmap]
        return [*patched, threading.Thread.start, subprocess.Popen._execute_child, len]

    def pickled(value):
        modules = [pickle, *([__import__("dill")] if importlib.util.find_spec("dill") else [])]
        return [module.dumps(value, protocol) for module in modules for protocol in (2, 5)]

    ORIGINALS = calls()
    BARE = pickled(ORIGINALS)
"""


def test_patched_calls_pickle_to_the_same_bytes(suite):
    suite.write(PICKLE_ALL, "conftest.py").write("""
        import io, pathlib
        from conftest import BARE, ORIGINALS, calls, pickled
        KEPT = []

        def test_patched():
            assert calls()[0] is not ORIGINALS[0]
            assert pickled(calls()) == BARE

        def test_builtins_that_were_bound_before():
            assert pickled(calls()[:7]) == pickled(ORIGINALS[:7])

        def test_open_is_still_tracked():
            assert io.open is open
    """)
    assert suite.guarded().status == 0


def test_the_tests_own_errors_pass_through_a_patched_call(suite):
    """The handler is called at each line of the plugin in turn, as a real signal might do."""
    suite.write("""
        import itertools, os, pathlib, socket, sqlite3, sys, pytest
        KEPT = []

        def ring(*args):
            raise TimeoutError

        def interrupt_at(count):
            lines = itertools.count()

            def trace(frame, event, argument):
                is_ours = "pytest_torchguard" in frame.f_code.co_filename
                if is_ours and event == "line" and frame.f_code.co_name in OBSERVERS and next(lines) == count:
                    ring(14, frame)
                return trace if is_ours else None

            return trace, lines

        OBSERVERS = "_record", "_record_wrapper", "file_identity", "creation", "_attribute"

        @pytest.mark.parametrize("call", [
            lambda: socket.socket().close(),
            lambda: os.close(os.open(__file__, os.O_RDONLY)),
            lambda: sqlite3.connect(":memory:").close(),
        ])
        def test_signal_handler(call):
            for count in itertools.count():
                trace, lines = interrupt_at(count)
                sys.settrace(trace)
                try:
                    call()
                except TimeoutError:
                    continue
                finally:
                    sys.settrace(None)
                assert 0 < next(lines) <= count, "the error was swallowed"
                break

        def load(path):
            return load(path.read_text() and path)

        def test_recursion():
            with pytest.raises(RecursionError):
                load(pathlib.Path(__file__))

        def test_leaks():
            KEPT.append(open(__file__))
    """)
    result = suite.guarded()
    assert (result.junit("failure"), result.report["switched_off"]) == (["test_leaks"], {})
