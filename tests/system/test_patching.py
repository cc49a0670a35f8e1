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
