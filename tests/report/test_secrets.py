import pytest

from pytest_torchguard import masking
from pytest_torchguard.masking import masked
from pytest_torchguard.model import printable
from pytest_torchguard.policy.baseline import parse_baseline


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("connect('postgres://ci:p@ss@db:5432/x')", "connect('postgres://ci:***@db:5432/x')"),
        ("redis://:pw@cache", "redis://:***@cache"),
        (
            "HF_TOKEN=abc python a.py --api-key abc --password='a b' -v",
            "HF_TOKEN=*** python a.py --api-key *** --password='***' -v",
        ),
        ("https://host/a?page=2&access_token=abc&b=1", "https://host/a?page=2&access_token=***&b=1"),
        ("login(token='abc')", "login(token='***')"),
        ("sorted(names, key=len); login(token=token)", None),
        ("http://host:8080/a@b TOKENIZERS_PARALLELISM=false --max-tokens 5 --token-file a PWD=/home", None),
    ],
)
def test_secrets_that_the_text_itself_shows(text, shown):
    assert masked(text) == masked(masked(text)) == (shown or text)


def test_values_of_variables(monkeypatch):
    monkeypatch.setattr(masking, "_known", set())
    variables = {
        "DB_PASSWORD": "postgres",
        "MY_SECRET": "a\\b/c d1",
        "URL": "x://u:p%40ssw0rd@h",
        "USE_AUTH": "1",
        "HOME": "/home/me",
    }
    for name, value in variables.items():
        masking.remember(name, value)
    text = r"['postgres'] 'a\\b/c d1' a%5Cb%2Fc%20d1 p@ssw0rd test_postgres.py postgres://h 1 /home/me"
    assert masked(text) == "['***'] '***' *** *** test_postgres.py postgres://h 1 /home/me"


def test_older_entry_with_a_password_reads_as_a_masked_one():
    text = "torchguard baseline, format 2\n* | fd | a.py | connect | kept by connect('db://ci:pw@host')"
    [entry] = parse_baseline(text, "leaks.txt").entries
    assert entry.detail == "kept by connect('db://ci:***@host')"


@pytest.mark.parametrize("text", ["::error::a", "   ::stop-commands::a", "a\n::error::b", "a ##[error]b"])
def test_no_line_is_a_github_command(text):
    [line] = printable(text).splitlines()
    assert not line.lstrip().startswith("::")
    assert "##[" not in line
    assert printable("a.py::test[::1]") == "a.py::test[::1]"


@pytest.mark.linux
def test_no_output_has_a_secret_and_entries_outlast_a_rotation(suite, mode):
    suite.write("import os; os.environ['LATE_TOKEN'] = os.environ['SEED'][::-1]", "conftest.py").write("""
        import atexit, functools, os, socket, subprocess, threading
        CLIENTS, KEPT = {}, []

        @functools.cache
        def connect(url): return socket.socket()

        def client(token):
            if token not in CLIENTS:
                CLIENTS[token] = socket.socket()

        def test_cache(): connect(os.environ["DATABASE_URL"])
        def test_key(): client(os.environ["HF_TOKEN"])

        def test_variable_that_is_gone_by_the_check(monkeypatch):
            monkeypatch.setenv("OWN_API_KEY", name := os.environ["SEED"][::-1] + "x")
            threading.Thread(target=threading.Event().wait, name=f"upload-{name}", daemon=True).start()

        def test_long_command():
            words = ["a" * 50, os.environ["HF_TOKEN"], "b" * 200]
            KEPT.append(subprocess.Popen(["sh", "-c", "read line", *words], stdin=subprocess.PIPE))

        def test_exit(): atexit.register(int, os.environ["LATE_TOKEN"])
    """)

    def run(secret, *flags):
        values = {
            "DATABASE_URL": f"db://ci:{secret}@host/x",
            "HF_TOKEN": f"hf_{secret}LmN0pQrS",
            "SEED": f"1-{secret}-1"[::-1],
        }
        for name, value in values.items():
            suite.setenv(name, value)
        return suite.guarded("-v", "--torchguard-html=report.html", *flags, *mode)

    suite.setenv("GITHUB_ACTIONS", "true")
    result, gate = run("Zq81"), "--torchguard-baseline=leaks.txt"
    assert len(result.findings) == 5
    # Python itself prints the error at exit.
    written = [line for line in result.output.splitlines() if not line.startswith("ValueError")]
    written += [(suite.path / name).read_text() for name in ("report.json", "report.html", "junit.xml")]
    run("Zq81", gate, "--torchguard-update-baseline")
    assert [text for text in (*written, (suite.path / "leaks.txt").read_text()) if "Zq" in text] == []
    assert "* | fd | test_it.py | client | 1 socket | kept by CLIENTS['***']" in (suite.path / "leaks.txt").read_text()
    assert run("Yy55", gate, "--torchguard-strict").status == 0
