"""Failures in child processes, and processes that outlive their test."""

import os
import re
import sys

import psutil
import pytest
from support.suites import line_of

CHILDREN = """
import ctypes, multiprocessing
def child(code, *flags, **options):
    code = "from pkg import _fast as bugs; import os; " + code
    return subprocess.run([sys.executable, *flags, "-c", code], **options)

def test_subprocess(): child("bugs.segv()")
def test_isolated(): child("bugs.segv()", "-I", env={})
def test_through_shell(): os.system(f"'{sys.prefix}/bin/python' -c 'from pkg import _fast; _fast.fail_assert()'")

@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method):
    process = multiprocessing.get_context(method).Process(target=bugs.segv)
    process.start()
    process.join()

def test_fatal_error():
    if not (pid := os.fork()):
        ctypes.pythonapi.Py_FatalError(b"no way on")
    os.waitpid(pid, 0)

def test_exit_status(): assert child("exit(3)").returncode == 3
def test_deliberate_abort(): assert child("os.abort()").returncode == -signal.SIGABRT
def test_abort_with_faulthandler(): child("os.abort()", "-Xfaulthandler")
def test_sigpipe(): os.system("yes | head -1")

def test_sent_signal():
    with subprocess.Popen([sys.executable, "-uc", "print(); input()"], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSEGV)
        assert process.wait() == -signal.SIGSEGV
"""
INTERPRETERS = """
try:
    import _interpreters as interpreters
except ImportError:
    import _xxsubinterpreters as interpreters

def in_sub_interpreter(code):
    interpreter = interpreters.create("legacy") if sys.version_info >= (3, 13) else interpreters.create(isolated=False)
    assert not interpreters.run_string(interpreter, code)
    interpreters.destroy(interpreter)

def test_sub_interpreter(): in_sub_interpreter("import json")
def test_bug_in_sub_interpreter(): in_sub_interpreter("from pkg import _fast; _fast.segv()")
def test_own_command(): assert b"would never end" in subprocess.run(sys.orig_argv, capture_output=True).stderr
"""
ENVIRONMENTS = """
import ctypes, resource
from unittest import mock
BUG = "from pkg import _fast; _fast.overflow()"
USERS_PYTHON = f"{sys.prefix}/bin/python"
GCC = "/usr/bin/gcc"  # The one on PATH would instrument.
# Wants an empty environment with the kernel's data just behind it, whose first key is a small number.
INSPECTOR = "int main(int n, char **words, long *env) { return n > 2 ? *(int *)0 : env[0] || !env[1] || env[1] > 99; }"

def test_by_name(): subprocess.run(["python", "-c", BUG], env={"PATH": os.environ["PATH"]})
def test_in_shell(): os.system(f"PYTHONPATH=. python3 -c '{BUG}'")
def test_by_path(): subprocess.run([USERS_PYTHON, "-c", BUG], env={"PYTHONPATH": "."})
def test_by_path_isolated(): subprocess.run([USERS_PYTHON, "-X", "utf8", "-uIc", BUG], env={})
def test_by_path_ignoring(): os.waitpid(os.posix_spawn(USERS_PYTHON, ["python", "-XS", "-E", "-c", BUG], {}), 0)

def test_script(tmp_path, monkeypatch):
    (script := tmp_path / "script").write_text(f"#!{USERS_PYTHON}\\n{BUG}")
    script.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", ".")
    subprocess.run([script])

@pytest.fixture
def script(tmp_path):
    def write(options):
        path = tmp_path / "script"
        path.write_text(f"#!{USERS_PYTHON} {options}\\nimport sys\\nif sys.argv[1:] == ['a b']: {BUG}")
        path.chmod(0o755)
        return path
    return write

def test_route_first_line(script): subprocess.run([script("-I "), "a b"])
def test_route_shell_options(): os.system(f"{USERS_PYTHON} -E -c '{BUG}'")
def test_route_shell_path(script): subprocess.run(["bash", "-c", f"PYTHONPATH=. {script('')} 'a b'; true"], env={})
def test_route_search(script): subprocess.run(["env", "-i", f"PATH=/none:{script('-sE').parent}", "script", "a b"])
def test_route_relative(): subprocess.run(f"PYTHONPATH=. bin/python -c '{BUG}'", shell=True, cwd=sys.prefix)

def test_route_popen(script):
    libc, command = ctypes.CDLL(None), f"{script('')} 'a b'".encode()
    libc.popen.restype = ctypes.c_void_p
    with mock.patch.dict(os.environ, clear=True):
        libc.pclose(ctypes.c_void_p(libc.popen(command, b"r")))

def test_compiled_here(tmp_path):
    (tmp_path / "a.c").write_text("int main(int count) { int one[1] = {0}; return one[count]; }")
    subprocess.run(["cc", "a.c"], cwd=tmp_path, check=True)
    subprocess.run("./a.out 2>/dev/null", cwd=tmp_path, shell=True, env={})

@pytest.mark.parametrize("own", [{}, {"LD_PRELOAD": ""}, {"LD_PRELOAD": "libm.so.6"}])
def test_nothing_shows(own, capfd):
    shown = subprocess.check_output(["env", "env"], env={"A": "1", **own}, text=True)
    assert shown.split() == ["A=1", *map("=".join, own.items())]
    with mock.patch.dict(os.environ, own, clear=True):
        assert os.system("echo $0 $# \\"it's\\" ${LD_PRELOAD-unset}; /usr/bin/env | grep SANITIZE; exit 3") == 3 << 8
    assert capfd.readouterr() == (" ".join(["sh 0 it's", *own.get("LD_PRELOAD", "unset").split()]) + "\\n", "")

def test_other_programs(tmp_path):
    (tmp_path / "a.c").write_text(INSPECTOR)
    for name, flags in {"plain": [], "static": ["-static"], "own_runtime": ["-fsanitize=address"]}.items():
        subprocess.run([GCC, "a.c", "-o", name, *flags], cwd=tmp_path, check=True)
        subprocess.run([tmp_path / name], env={}, check=True)
    strict = {"ASAN_OPTIONS": "verify_asan_link_order=1"}
    assert subprocess.run([tmp_path / "own_runtime"], env=strict, capture_output=True).stderr == b""
    assert subprocess.run([tmp_path / "plain", "crash", "now"]).returncode == -signal.SIGSEGV
    subprocess.run(["./static", USERS_PYTHON], cwd=tmp_path)

def test_without_site(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "a.c").write_text("")
    subprocess.run([GCC, "-shared", "a.c", "-o", f"pkg/{os.path.basename(bugs.__file__)}"], cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "-Sc", "import pkg._fast"], cwd=tmp_path, env={})

def test_no_files():
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    subprocess.run([sys.executable, "-Bc", BUG], preexec_fn=limit, capture_output=True)

@pytest.mark.parametrize("python", [sys.executable])
def test_id(python): bugs.fine()
"""
FORKS = """
def fork():
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)

@pytest.fixture
def thread():
    (waiting := threading.Thread(target=(done := threading.Event()).wait)).start()
    yield
    done.set()
    waiting.join()

def test_alone(): bugs.fine(), fork()
def test_exec(thread): subprocess.run(["true"], preexec_fn=int), subprocess.run(["true"])
def test_with_thread(thread): fork()
"""
ORPHANS = '''
import concurrent.futures, multiprocessing
SERVER = """
import os, signal, socket, time
if os.fork(): os._exit(0)
os.setsid()
for number in (signal.SIGHUP, signal.SIGTERM): signal.signal(number, signal.SIG_IGN)
server = socket.create_server(("127.0.0.1", 0))
print(os.getpid(), server.getsockname()[1], flush=True)
time.sleep(600)
"""
kept = []

def test_daemon():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=-1) as parent, open("daemon", "wb") as file:
        file.write(parent.stdout.readline())

@pytest.fixture(scope="module")
def servers():
    started = [subprocess.Popen(["sleep", "600"])]
    yield started
    for process in started:
        process.kill()
        process.wait()

def test_fixture_server(servers): servers.append(subprocess.Popen(["sleep", "601"]))
def test_servers_live_on(servers): assert [process.poll() for process in servers] == [None, None]

def test_executor():
    kept.append(concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    assert kept[0].submit(abs, -1).result() == 1

def test_executor_lives_on(): assert kept[0].submit(abs, -2).result() == 2
'''


@pytest.mark.parametrize("tool", ["none", "asan"])
def test_a_crash_in_a_child_fails_the_test_that_ignored_it(suite, tool):
    result = suite.write(CHILDREN).run(tool)
    crashes = ["test_subprocess", "test_isolated", "test_multiprocessing[fork]", "test_multiprocessing[spawn]"]
    assert result.not_passed == dict.fromkeys([*crashes, "test_through_shell", "test_fatal_error"], "failed"), result
    for test in crashes:
        assert result.places(test) == [("segv", line_of("segv"))]
    assert result.places("test_through_shell") == [("assertion-failed", line_of("fail_assert"))]
    (fatal,) = result.findings("test_fatal_error")
    assert (fatal["kind"], fatal["message"]) == ("abort", "Fatal Python error: no way on")
    assert fatal["process"].startswith("a fork of the test's process (pid ")
    assert re.match(r"python -c from pkg .* bugs.segv\(\) \(pid", result.findings("test_subprocess")[0]["process"])


def test_a_sub_interpreter_gets_the_instrumented_code_and_starts_no_second_run(suite):
    result = suite.write(INTERPRETERS).run("asan")
    assert result.totals == "1 failed, 2 passed", result
    assert result.places("test_bug_in_sub_interpreter") == [("segv", line_of("segv"))]


def test_a_python_child_is_checked_whatever_its_environment_and_has_one_path_in_all_runs(suite):
    result = suite.write(ENVIRONMENTS).run("asan", PATH=f"{sys.prefix}/bin:{os.environ['PATH']}")
    by_path = ("test_by_path", "test_by_path_isolated", "test_by_path_ignoring")
    routes = re.findall(r"test_route_\w+", ENVIRONMENTS)
    guilty = ("test_by_name", "test_in_shell", "test_script", *by_path, *routes)
    assert result.not_passed == dict.fromkeys([*guilty, "test_compiled_here", "test_no_files"], "failed"), result
    for test in guilty:
        assert result.places(test) == [("heap-buffer-overflow", line_of("overflow"))], result
    assert result.places("test_compiled_here") == [("stack-buffer-overflow", 1)], result
    loaded, started = (note for note in result.report["runs"][0]["notes"] if "outside the run" in note)
    assert loaded.endswith(": python -Sc import pkg._fast") and started.endswith(f": ./static {sys.prefix}/bin/python")
    assert result.places("test_no_files") == [("lost-report", None)], result
    again = suite.run("asan", result.report["tests"][-1]["nodeid"])
    assert (again.status, again.totals) == (0, "1 passed"), again


def test_the_run_names_the_tests_whose_forks_tsan_could_not_check(suite):
    result = suite.write(FORKS).run("tsan", "-Wignore")
    (note,) = (note for note in result.report["runs"][0]["notes"] if "TSan sees nothing in a fork" in note)
    assert (result.status, note.rpartition(": ")[2]) == (0, "test_it.py::test_with_thread"), result


@pytest.mark.parametrize(("policy", "status"), [("warn", 0), ("fail", 1)])
def test_an_orphan_is_named_and_ended_and_other_processes_are_innocent(suite, policy, status):
    result = suite.write(ORPHANS).run("none", f"--sanitize-orphans={policy}")
    pid, port = (suite.root / "daemon").read_text().split()
    (finding,) = result.findings()
    assert (finding["kind"], finding["tests"]) == ("leaked-process", ["test_it.py::test_daemon"]), result
    assert f"port {port}" in finding["message"]
    assert (result.status, len(result.not_passed)) == (status, status), result
    assert not psutil.pid_exists(int(pid))


@pytest.mark.parametrize(
    ("tool", "options"), [("none", ()), ("tsan", ("-pxdist", "-n1"))], ids=["forked template", "spawned template"]
)
def test_a_conftests_processes_can_be_watched_from_every_worker(suite, tool, options):
    suite.write(
        """
        import multiprocessing
        def pytest_configure(config):
            config.server = subprocess.Popen(["sleep", "600"])
            config.helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)
            config.helper.start()
        """,
        "conftest.py",
    ).write("""
        @pytest.mark.parametrize("worker", range(2))
        def test_alive(pytestconfig, worker):
            assert (pytestconfig.server.poll(), pytestconfig.helper.is_alive()) == (None, True)
        def test_ended(pytestconfig):
            bugs.fine()
            pytestconfig.server.terminate()
            assert pytestconfig.server.wait() == -signal.SIGTERM
    """)
    result = suite.run(tool, "--sanitize-isolation=test", "-Wignore", *options)
    assert (result.totals, result.findings()) == ("3 passed", []), result
