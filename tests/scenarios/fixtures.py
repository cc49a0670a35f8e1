import contextlib
import functools
import os
import socket
import subprocess
import threading
import unittest

import pytest

KEPT = []
SWEPT = []


@pytest.fixture
def careless():
    KEPT.append(open(__file__))  # expect fail fd of test_function_fixture_counts_as_its_test


def test_function_fixture_counts_as_its_test(careless):
    pass


@pytest.fixture
def without_teardown():
    return open(__file__)


def test_only_pytest_holds_the_argument(without_teardown):
    assert not without_teardown.closed


@pytest.fixture(scope="module")
def never_cleans_up():
    KEPT.append(open(__file__))  # expect fail fd


def test_user_of_a_leaky_fixture(never_cleans_up):
    pass


@pytest.fixture(scope="module", params=[1, 2])
def switched():
    with open(__file__) as file:
        yield file


def test_parametrised_fixture(switched):
    assert not switched.closed


@pytest.fixture(scope="session")
def start():
    with contextlib.ExitStack() as stack:

        def start():
            child = stack.enter_context(subprocess.Popen(["sleep", "60"], stdout=subprocess.PIPE))
            stack.callback(child.terminate)

        yield start


def test_factory_fixture_owns_what_it_makes(start):
    start()


@pytest.fixture(scope="module")
def open_raw(request):
    def open_raw():
        request.addfinalizer(functools.partial(os.close, os.open(__file__, os.O_RDONLY)))

    return open_raw


def test_finalizer_holds_a_raw_descriptor(open_raw):
    open_raw()


@pytest.fixture(scope="module")
def numbers():
    return list(range(1000))


def test_equal_number_is_not_a_descriptor(numbers):
    os.open(__file__, os.O_RDONLY)  # expect fail fd


@pytest.fixture(scope="module")
def hoard():
    files = []
    KEPT.append(files)
    return files


def test_fixture_answers_for_what_it_holds(hoard):
    hoard.append(open(__file__))  # expect fail fd of hoard


@pytest.fixture(scope="module")
def server():
    def serve():
        with listener.accept()[0] as connection:
            connection.sendall(b"x")
            stop.wait()

    stop = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        yield listener.getsockname()
        stop.set()
        thread.join()


def test_connection_of_a_fixtures_thread(server):
    with socket.create_connection(server) as client:
        assert client.recv(1) == b"x"


class Lazy:
    def start(self):
        self.file = open(__file__)


@pytest.mark.parametrize("lazy", [Lazy()], ids=["lazy"])
def test_only_a_parameter_holds_it(lazy):
    lazy.start()


def test_fails_holding_a_local():
    file = open(__file__)
    assert file.closed


def test_fails_and_leaks():
    KEPT.append(open(__file__))  # expect warn fd
    raise ValueError


def test_skips_holding_a_local():
    file = open(__file__)
    pytest.skip(file.name)


def test_skips_and_leaks():
    KEPT.append(open(__file__))  # expect fail fd
    pytest.skip("later")


@pytest.fixture
def skips():
    KEPT.append(open(__file__))  # expect fail fd of test_skipped_in_setup_and_leaks
    pytest.skip("later")


def test_skipped_in_setup_and_leaks(skips):
    pass


@pytest.mark.xfail
def test_xfails_and_leaks():
    KEPT.append(open(__file__))  # expect fail fd
    raise ValueError


class TestPlainClass:
    def test_file_on_self(self):
        self.file = open(__file__)

    def test_file_on_self_and_in_a_global(self):
        self.file = open(__file__)  # expect fail fd
        KEPT.append(self.file)

    def test_process_on_self(self):
        self.child = subprocess.Popen(["sleep", "60"])  # expect fail process


class TestTidyClass(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.file, cls.lazy = open(__file__), Lazy()

    @classmethod
    def tearDownClass(cls):
        cls.file.close()
        del cls.lazy

    def test_starts_what_the_class_holds(self):
        self.lazy.start()


class TestUntidyClass(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.file = open(__file__)  # expect fail fd

    def test_uses_the_class(self):
        assert not self.file.closed


@pytest.fixture(scope="module", autouse=True)
def sweep():
    yield
    for file in SWEPT:
        file.close()


def test_last_leaks_before_a_fixture_sweeps():
    SWEPT.append(open(__file__))  # expect fail fd
