"""Runs a test's command under gdb, on the user's terminal or driven through pexpect."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.frozen import frozen
from pytest_sanitize.model import FAILED_ALLOCATION, Finding
from pytest_sanitize.monitor import injection
from pytest_sanitize.system.processes import end_child
from pytest_sanitize.tools.environment import LOGS, without_leak_check
from pytest_sanitize.tools.registry import ToolSet
from pytest_sanitize.tools.reports import API_RULES

_PROMPT = "(pytest-sanitize-gdb) "
_QUIET = ("confirm off", "print thread-events off", "print inferior-events off", "debuginfod enabled off")
_PLAIN = ("pagination off", "width 0", "editing off", "style enabled off", f"prompt {_PROMPT}")
_CHATTER = re.compile(
    r"^(Reading symbols from|\(No debugging symbols|Function .* not defined|\[Thread debugging|Using host libthread_db"
    r"|process \d+ is executing).*\n"
    r"|^warning: File .* auto-loading has been declined(?s:.*?)info \"\(gdb\)Auto-loading safe path\"\n",
    re.MULTILINE,
)
_START_SECONDS, _SERVER_START_SECONDS = 5.0, 60.0  # Allowed beyond the test's timeout.
_BATCH = (
    ("Stacks of all threads", "thread apply all backtrace 200"),
    ("Frame", "frame"),
    ("Arguments", "info args"),
    ("Locals", "info locals"),
)


@frozen
class Debuggee:
    """The command to debug, and the source roots and binaries that tell the project's frames."""

    command: Sequence[str]
    environment: Mapping[str, str]
    directory: str
    roots: Sequence[str]
    binaries: Sequence[str]
    timeout: float | None
    stops_at_allocation: bool = False  # An injected finding that is no crash has no other moment to stop at.

    def with_failure(self, finding: Finding, library: str, scratch: Path) -> "Debuggee":
        """The same command, in which the allocation of an injected finding fails. It must preload any `library`."""
        target = injection.target_of(next(each.frames for each in finding.stacks if each.label == FAILED_ALLOCATION))
        env = {**self.environment, **injection.Injector(map(Path, self.binaries)).variables(scratch / "record", target)}
        if library:
            env["LD_PRELOAD"] += f":{library}"
        elif finding.tests:  # A Python test, whose probe begins the watch.
            del env[injection.RECORD]
        silent = finding.kind.endswith(("-leak", "-underflow")) or finding.kind in API_RULES
        return replace(self, environment=env, stops_at_allocation=silent)


def find_gdb() -> str:
    gdb = shutil.which("gdb")
    if gdb is None:
        raise SanitizeError("gdb is not installed", "install it: apt-get install gdb")
    if subprocess.run([gdb, "-nx", "-batch", "-ex", "python pass"], capture_output=True).returncode:
        raise SanitizeError(f"{gdb} cannot run Python scripts", "install a full gdb, such as Debian's package gdb")
    return gdb


def debug(gdb: str, debuggee: Debuggee, tools: ToolSet, scratch: Path, batch: bool) -> None:
    """Runs the debuggee to its first finding. Then gdb is the user's, or with `batch` prints the state and exits."""
    environment = without_leak_check(debuggee.environment)  # That check is fatal under ptrace.
    with _gdb_server(debuggee, scratch, tools) as remote:
        setup = {"roots": debuggee.roots, "binaries": debuggee.binaries, "logs": environment[LOGS], "remote": remote}
        setup["server"] = next((tool.label for tool in tools if tool.gdb_server), None)
        (scratch / "gdb.json").write_text(
            json.dumps({**setup, "allocation": debuggee.stops_at_allocation}), encoding="ascii"
        )
        # Only the test gets the preload and the options, and gdb's shell and Python do not.
        changes = [f"{name}={value}" for name, value in environment.items() if os.environ.get(name) != value]
        removals = [f"--unset={name}" for name in os.environ if name not in environment]
        program = [debuggee.command[0]] if remote else ["--args", "env", *removals, *changes, *debuggee.command]
        settings = [word for setting in (*_QUIET, *(_PLAIN if batch else ())) for word in ("-iex", f"set {setting}")]
        script = str(Path(__file__).with_name("gdb_script.py"))
        command = [gdb, "-q", *(["-nx"] if batch else []), *settings, "-x", script, *program]
        own = {**os.environ, "PYTEST_SANITIZE_GDB": str(scratch / "gdb.json"), "SHELL": "/bin/sh"}
        if batch:
            timeout = debuggee.timeout and debuggee.timeout + (_SERVER_START_SECONDS if remote else _START_SECONDS)
            _run_batch(command, debuggee.directory, {**own, "TERM": "dumb"}, timeout)
            return
        previous = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is gdb's to handle.
        try:
            subprocess.run(command, cwd=debuggee.directory, env=own, check=False)
        finally:
            signal.signal(signal.SIGINT, previous)


@contextmanager
def _gdb_server(debuggee: Debuggee, scratch: Path, tools: ToolSet) -> Iterator[str | None]:
    """Starts the command under a tool that has a gdb server, if there is one. Yields the command that reaches it."""
    tool = next((tool for tool in tools if tool.gdb_server), None)
    if tool is None:
        yield None
        return
    server, relay = tool.gdb_server[0], tool.gdb_relay[0]
    if not shutil.which(server) or not shutil.which(relay):
        raise SanitizeError(f"{server} or its {relay} is not installed", f"install them: apt-get install {server}")
    command = [*(word.format(scratch=scratch) for word in tool.gdb_server), *debuggee.command]
    with subprocess.Popen(
        command, cwd=debuggee.directory, env=debuggee.environment, stdin=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            yield shlex.join(word.format(scratch=scratch, pid=process.pid) for word in tool.gdb_relay)
        finally:
            end_child(process.pid)


def _run_batch(command: Sequence[str], directory: str, environment: dict[str, str], timeout: float | None) -> None:
    """Prints the stacks and locals for `--batch`. A test that hangs is interrupted after `timeout`, or at Ctrl-C."""
    import pexpect

    options: Any = {"echo": False, "timeout": None, "encoding": "utf-8", "codec_errors": "replace"}
    gdb = pexpect.spawn(command[0], list(command[1:]), cwd=directory, env=environment, **options)

    def answer(seconds: float | None = None) -> str:
        endings: Any = [_PROMPT.strip(), pexpect.EOF]
        try:
            ended = gdb.expect_exact(endings, seconds)
        except (pexpect.TIMEOUT, KeyboardInterrupt):
            gdb.sendintr()
            ended = gdb.expect_exact(endings)
        if ended:
            raise SanitizeError(f"gdb ended early:\n{gdb.before}", "run it without --batch to see why")
        text = str(gdb.before).replace("\r\n", "\n").strip()
        print(_CHATTER.sub("", text), flush=True)
        return text

    try:
        opening = answer(timeout)
        if "pytest-sanitize: stopped at" in opening:
            for title, request in _BATCH:
                print(f"\n--- {title}")
                gdb.sendline(request)
                answer()
        elif "no finding to stop at" not in opening:
            raise SanitizeError("gdb could not run the test", "in a container, allow ptrace: --cap-add=SYS_PTRACE")
    finally:
        sys.stdout.flush()
        if gdb.pid:
            end_child(gdb.pid)
        gdb.close()
