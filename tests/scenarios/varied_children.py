"""Correct children, each of which says what it sees. `seen.json` must be the same whether or not they are guarded."""

import concurrent.futures
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest

#: It notes the modules first, and prints without importing any that a child may have its own version of.
SHOW = """
import sys
def show(modules=True, descriptors=True):
    names = sorted({name.partition(".")[0] for name in sys.modules} - {"pytest_torchguard", "copyreg", "threading"})
    import _signal, faulthandler, gc, os
    print("modules", modules and names)
    print("pickled", not modules and __import__("pickle").dumps([open, os.kill]))
    print("path", sys.path, list(map(type, sys.meta_path)), sys.argv, descriptors and sys.orig_argv, sys.flags)
    handlers = map(_signal.getsignal, range(1, _signal.NSIG))
    print("handlers", [getattr(each, "__qualname__", each) for each in handlers], faulthandler.is_enabled())
    with open("/proc/self/status") as status:
        print("signals", [line for line in status if line.startswith(("Sig", "Shd")) and line[3] != "Q"])
    print("timers", [_signal.getitimer(which) for which in range(3)], "threads", len(os.listdir("/proc/self/task")))
    print("descriptors", descriptors and os.listdir("/proc/self/fd"), sys.excepthook is sys.__excepthook__)
    print("collector", gc.isenabled(), gc.get_threshold())
    print("variables", sorted(os.environ.items()), flush=True)
    with open(os.path.dirname(__file__) + "/guarded.txt", "a") as file:
        print("pytest_torchguard.children.child" in sys.modules, file=file)
"""
PYTHON = shlex.quote(sys.executable)
PLAIN = "import probe; probe.show()"
#: A standard package comes with all of its modules that the guard has loaded, and with what those import.
AFTER_IMPORTS = "import probe; probe.show(modules=False)"


def python(*args, **options):
    return [sys.executable, *args], options


def code(text, *flags, **options):
    return python(*flags, "-c", textwrap.dedent(text), **options)


def shell(line, **options):
    return line, {"shell": True, **options}


COMMANDS = {
    "-c": code(PLAIN),
    "a script with arguments": python("tool.py", "a b", "", "é"),
    "-m": python("-m", "tool"),
    "a script on stdin": python("-", input=PLAIN),
    "a shebang": (["./tool.py"], {}),
    "-I": code(f"import sys; sys.path.append('.'); {PLAIN}", "-I"),
    "-E -s -B -OO": code(PLAIN, "-EsB", "-OO"),
    "-bb -X dev -W error": code(PLAIN, "-bb", "-Xdev", "-Werror"),
    "-W with a class of its own": code(PLAIN, "-Wignore::app.Old", env={"PYTHONPATH": "src"}),
    "--version": python("--version"),
    "an empty environment": code(PLAIN, env={}),
    "an environment in bytes": code(PLAIN, env={b"A": b"\xff"}),
    "its own sitecustomize": code(PLAIN, env={"PYTHONPATH": "site"}),
    "PYTHONPATH with a default": shell(f'PYTHONPATH="${{PYTHONPATH:-src}}" {PYTHON} -c "import app; {PLAIN}"'),
    "PYTHONPATH extended": shell(f"PYTHONPATH=$PYTHONPATH:src {PYTHON} tool.py"),
    "PYTHONPATH replaced": shell(f"PYTHONPATH=src {PYTHON} tool.py"),
    "forty steps": shell("; ".join([*["timeout 5 true"] * 40, f"timeout 60 {PYTHON} tool.py"])),
    "a pipeline": shell(f"echo '{PLAIN}' | {PYTHON} | sort"),
    "a shell's syntax error": shell("echo 'unbalanced"),
    "behind env": (["env", "-u", "HOME", "A=1", sys.executable, "tool.py"], {}),
    "env itself": (["env"], {"env": {"A": "1"}}),
    "standard names on PYTHONPATH": code(f"import queue, socket, token; {PLAIN}", env={"PYTHONPATH": "names"}),
    "standard names beside a script": python("names/script.py"),
    "standard names added later": code(f"import sys; sys.path.insert(0, 'names'); import socket, token; {PLAIN}"),
    "a standard module, and its spec": code(f"""
        import importlib.util, sys
        print(type(importlib.util.find_spec("socket").loader), "socket" in sys.modules)
        import socket, subprocess
        print(type(socket.__spec__.loader), sys.modules["selectors"] is socket.selectors, importlib.reload(socket))
        {AFTER_IMPORTS}
    """),
    "a module that it forbids": code(f"""
        import sys
        class Forbid:
            def find_spec(self, name, *args):
                if name == "ctypes": raise ImportError("not here")
        sys.meta_path.insert(0, Forbid())
        try: import ctypes
        except ImportError as error: print(error)
        {PLAIN}
    """),
    "warnings": code(f"""
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.warn("caught")
        warnings.warn(f"shown after {{len(caught)}}")
        {AFTER_IMPORTS}
    """),
    "no import path": code(f"{PLAIN}; import sys; sys.path.clear()"),
    "no modules": code(f"{PLAIN}; import sys; sys.modules.clear()"),
    "every import printed": code(f"""
        {PLAIN}
        import sys
        class Printer:
            def find_spec(self, name, *args): print("importing", name)
        sys.meta_path.insert(0, Printer())
        open("probe.py").close()
    """),
    "all descriptors closed": code(f"import os; os.closerange(3, 1000); print(os.open('.', 0)); {PLAIN}"),
    "a variable from preexec_fn": code(PLAIN, preexec_fn=lambda: os.putenv("LATE", "1")),
    "finalizers at exit, in any order": code("""
        import os, socket
        class Last:
            def __del__(self, write=os.write): write(1, b"+")
        socket.kept, in_a_cycle, unflushed = Last(), Last(), open(1, "w", closefd=False)
        in_a_cycle.me = in_a_cycle
        unflushed.write("+")
    """),
    "a status": code(f"{PLAIN}; raise SystemExit(7)"),
    "an error": code(f"{PLAIN}; open('no such file')"),
    "death by a signal": code(f"{PLAIN}; import os; os.kill(os.getpid(), 15)"),
    "an exit handler": code("import atexit, probe; atexit.register(print, 'last'); probe.show()"),
    "an alarm after the main thread": code("""
        import signal, threading
        signal.signal(signal.SIGALRM, lambda *args: rang.set())
        def work():
            threading.main_thread().join()
            print(signal.getsignal(signal.SIGALRM).__name__, signal.setitimer(signal.ITIMER_REAL, 0.01), rang.wait(30))
        rang = threading.Event()
        threading.Thread(target=work).start()
    """),
    "a grandchild": code(f"import subprocess, sys; subprocess.run([sys.executable, 'tool.py']); {AFTER_IMPORTS}"),
    "a fork": code("import os, probe; os.wait() if os.fork() else (probe.show(), os._exit(0))"),
    "an exec": code("import os, sys; os.execv(sys.executable, [sys.executable, '-c', 'import os; print(os.environ)'])"),
    "asyncio": code(f"import asyncio; print(asyncio.run(asyncio.sleep(0.001, 'slept'))); {AFTER_IMPORTS}"),
    "a nested pytest": python("-m", "pytest", "-Werror", "-pno:asyncio", "-qqs", "inner/test_it.py", env={}),
}
FILES = {
    "probe.py": SHOW,
    "tool.py": f"#!{sys.executable}\n{PLAIN}",
    "inner/pytest.ini": "[pytest]",
    "inner/test_it.py": "import probe\ndef test_it(): probe.show(modules=False, descriptors=False)",
    "src/app.py": "class Old(Warning): pass",
    "site/sitecustomize.py": "print('their own sitecustomize')",
    "names/script.py": f"import queue, socket, token, sys; sys.path.append('.'); {PLAIN}",
    **{f"names/{name}.py": f"print('their own {name}')" for name in ("queue", "socket", "token", "types", "copy")},
}


@pytest.fixture(scope="module", autouse=True)
def files():
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        Path(name).chmod(0o755)


@pytest.fixture(scope="module")
def seen():
    results = {}
    yield results
    Path("seen.json").write_text(json.dumps(results))


@pytest.mark.parametrize("name", COMMANDS)
def test_command(name, seen):
    command, options = COMMANDS[name]
    child = subprocess.run(command, capture_output=True, errors="backslashreplace", **options)
    seen[name] = child.returncode, child.stdout, child.stderr


def test_os_system(seen, capfd):
    seen["os.system"] = os.system(f"{PYTHON} tool.py # a comment"), *capfd.readouterr()


def show():
    import probe

    probe.show(modules=False, descriptors=False)  # both depend on pytest's process


def show_and_raise():
    show()
    open("no such file")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process(method, seen, capfd):
    child = multiprocessing.get_context(method).Process(target=show_and_raise, name="child")
    child.start()
    child.join()
    seen[method] = child.exitcode, *capfd.readouterr()


def call_fakes():
    time.sleep(600)
    os.system("no such command")
    print(time.sleep.call_count, os.system.call_args_list)


def test_fork_with_fakes(seen, capfd):
    with mock.patch("time.sleep"), mock.patch("os.system"):
        child = multiprocessing.get_context("fork").Process(target=call_fakes)
        child.start()
    child.join()
    seen["a fork with fakes"] = child.exitcode, *capfd.readouterr()


def test_pools(seen, capfd):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seen["a Pool's task"] = pool.apply(show), *capfd.readouterr()
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        seen["an executor's task"] = executor.submit(show).result(), *capfd.readouterr()


#: Each reads a line first, and so counts as long-lived. It goes on after SIGTERM, or at the end of stdin.
SERVERS = {
    "in pause()": """
        signal.signal(signal.SIGTERM, lambda *args: print("stopped") or sys.exit())
        ready(); signal.pause(); print("woken")
    """,
    "in sigwait()": """
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ready(); print(signal.sigwait(signal.valid_signals()))
    """,
    "in native code": """
        import ctypes
        ready(); print("woken", ctypes.CDLL(None).sleep(600))
    """,
    "with all signals blocked": """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG, signal.SIGTERM])
        ready(); sys.stdin.readline(); print(signal.sigpending() - {signal.SIGTERM})
    """,
    "with a handler for SIGURG": """
        signal.signal(signal.SIGURG, lambda *args: print("urgent")); signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready(); sys.stdin.readline(); probe.show(modules=False)
    """,
    "with a native handler for SIGURG": """
        import ctypes
        libc = ctypes.CDLL(None); libc.signal(int(signal.SIGURG), libc.abort); signal.signal(15, signal.SIG_IGN)
        ready(); sys.stdin.readline(); probe.show(modules=False)
    """,
    "with a wakeup descriptor": """
        import os, select
        woken, wake = os.pipe2(os.O_NONBLOCK); signal.set_wakeup_fd(wake); signal.signal(15, lambda *args: 0)
        ready(); select.select([woken], [], []); print(os.read(woken, 9))
    """,
    "in sleep()": """
        import time
        ready(); time.sleep(600); print("woken")
    """,
    "in Event.wait()": """
        import threading
        ready(); print("woken", threading.Event().wait(600))
    """,
    "that reads stdin": """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready(); sys.stdin.readline(); probe.show(modules=False)
    """,
}
START = "import probe, signal, sys; sys.stdin.readline(); ready = lambda: print('ready', flush=True)"


@pytest.fixture(scope="module")
def servers(seen):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    started = {
        name: subprocess.Popen([sys.executable, "-c", START + textwrap.dedent(text)], text=True, **pipes)
        for name, text in SERVERS.items()
    }
    for process in started.values():
        print(file=process.stdin, flush=True)
        process.stdout.readline()
    yield started.values()
    for name, process in started.items():
        process.terminate()
        seen[f"a server {name}"] = *process.communicate(), process.returncode


@pytest.mark.parametrize("again", range(2))
def test_servers(servers, again):
    assert {server.poll() for server in servers} == {None}
