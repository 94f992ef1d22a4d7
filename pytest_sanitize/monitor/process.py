"""Runs one process under the tools, and collects what they and the shim report about it and its descendants."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.frozen import frozen
from pytest_sanitize.instrument.elf.reader import runtime_of
from pytest_sanitize.model import Finding, Frame, Leaks
from pytest_sanitize.monitor import startup
from pytest_sanitize.monitor.log_reader import LogReader
from pytest_sanitize.monitor.shim_records import HANG_SIGNAL
from pytest_sanitize.settings import Settings
from pytest_sanitize.system import debug_log
from pytest_sanitize.system.processes import adopted, end, end_child, end_families, family_of, is_running, wait_for_exit
from pytest_sanitize.system.textfile import MEGABYTE
from pytest_sanitize.tools.environment import for_executable
from pytest_sanitize.tools.registry import describe

OUTPUT, ERRORS, LOGS = "output", "errors", "logs"  # Names in a monitor's scratch directory.
_STARTED = "PYTEST_SANITIZE_STARTED"  # Names the file that shim/loaded_binaries.c writes.
_STACKS_SECONDS = 5.0
_OUTPUT_LIMIT = 256 * MEGABYTE
_TICK = 0.005  # Popen.wait polls at doubling intervals, so a longer one would notice an exit late.
_log = debug_log.get_logger(__name__)


@frozen
class Execution:
    """A process that has ended, and what the tools saw of it."""

    status: int
    output: str
    findings: tuple[Finding, ...]
    seconds: float
    started: tuple[Path, ...] = ()  # The programs that ran and the libraries that were loaded.
    survivors: tuple[int, ...] = ()  # The processes that outlived it.
    errors: str = ""  # Standard error, if that was kept apart from `output`.

    @property
    def timed_out(self) -> bool:
        return any(finding.kind == "timeout" for finding in self.findings)


@dataclass
class Heartbeat:
    """A file to which a process adds `mark` as it begins each test case, so that each case gets the whole timeout."""

    path: Path
    mark: bytes
    offset: int = 0

    def has_new_mark(self) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb") as stream:
            stream.seek(max(self.offset - len(self.mark) + 1, 0))
            data, self.offset = stream.read(), stream.tell()
            return self.mark in data
        return False


class ProcessMonitor:
    """Owns a scratch directory, and the command prefix and environment that send one process's reports there.

    `owns` tells whether a frame is in the project's code. With `own_status`, a leak or a race leaves the exit status
    alone, so that the status still tells how the test went.
    """

    def __init__(
        self,
        settings: Settings,
        shim: Path | None,
        directory: Path,
        owns: Callable[[Frame], bool],
        base: Mapping[str, str],
        own_status: bool,
    ) -> None:
        self._settings, self._shim, self._owns, self._own_status = settings, shim, owns, own_status
        self.scratch = Path(tempfile.mkdtemp(prefix="native-", dir=directory))
        self.keeps_logs = False  # Set if descendants live on, so that their reports can be read after `close`.
        (self.scratch / LOGS).mkdir()
        self.log_reader = LogReader(self.scratch / LOGS, owns)
        if shim and {" ", ":"} & set(str(shim)):  # LD_PRELOAD splits at these.
            (link := self.scratch / shim.name).symlink_to(shim)
            shim = link
        launch = for_executable(settings.tools, self.scratch / LOGS, settings, base, shim, own_status)
        self.prefix = launch.prefix
        self.environment = {
            **launch.env,
            _STARTED: str(self.scratch / "started"),
            startup.KEPT_PRELOAD: str(shim or ""),
        }
        if launch.prefix and startup.directory:
            self.environment[startup.READY] = ""  # A Python that it starts is under the wrapping tool already.
        _log.debug("environment: %s", {name: value for name, value in launch.env.items() if base.get(name) != value})

    def run(
        self,
        command: Sequence[str],
        cwd: Path,
        timeout: float | None,
        heartbeat: Heartbeat | None = None,
        stdin: Path | str = os.devnull,
        errors_apart: bool = False,
    ) -> Execution:
        """Runs a command and captures its output in files: a process that it left behind would hold a pipe open."""
        output, errors = self.scratch / OUTPUT, self.scratch / (ERRORS if errors_apart else OUTPUT)
        words, began = [*self.prefix, *command], time.monotonic()
        _log.debug("running %s in %s", shlex.join(words), cwd)
        try:
            with open(stdin, "rb") as source, output.open("ab") as out, errors.open("ab") as err:
                process = subprocess.Popen(words, cwd=cwd, env=self.environment, stdin=source, stdout=out, stderr=err)
        except OSError as error:
            cause = f"cannot start {command[0]}: {error.strerror}: {error.filename}"
            raise SanitizeError(cause, "check the test's command and directory") from None

        def check_output_size() -> str | None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_TICK)
            flooding = sum(path.stat().st_size for path in {output, errors}) > _OUTPUT_LIMIT
            return f"still running after printing {_OUTPUT_LIMIT // MEGABYTE} MB" if flooding else None

        hang = self.wait(process, timeout, check_output_size, heartbeat)
        status, seconds, survivors = process.returncode, time.monotonic() - began, () if hang else self._survivors()
        text = output.read_bytes().decode(errors="replace")
        error_text = errors.read_bytes().decode(errors="replace") if errors_apart else ""
        findings = (*self.findings(None if hang else status, error_text or text, process.pid), *hang)
        _log.debug("status %d after %.2f s; %d findings; left %s", status, seconds, len(findings), survivors)
        unparsed = "" if findings else self.log_reader.unparsed
        text, error_text = (text, error_text + unparsed) if errors_apart else (text + unparsed, "")
        return Execution(status, text, findings, seconds, self.started(), survivors, error_text)

    def wait(
        self,
        process: subprocess.Popen[bytes],
        timeout: float | None,
        tick: Callable[[], str | None],
        heartbeat: Heartbeat | None = None,
    ) -> list[Finding]:
        """Waits for the process to end. If it had to be stopped, returns a timeout finding with its stacks.

        `tick` is called over and over. It must block for a moment, and may return a reason to stop the process.
        """
        since, reason = time.monotonic(), None
        try:
            while process.poll() is None:
                if reason:
                    return [self._stop_hung(process.pid, reason)]
                reason = tick()
                if heartbeat and heartbeat.has_new_mark():
                    since = time.monotonic()
                if timeout is not None and time.monotonic() - since > timeout:
                    reason = f"still running after {timeout:g} s"
            return []
        finally:
            if process.poll() is None:
                end_child(process.pid)
            process.wait()

    def findings(self, status: int | None, output: str, pid: int) -> list[Finding]:
        """The reports since the last call, none of them judged yet. `status` is given once the process has ended."""
        findings = self.log_reader.collect(status, output[-MEGABYTE:], pid)
        if self._own_status and any(map(_may_have_halted, findings)):
            findings = [finding for finding in findings if finding.raw != signal.SIGABRT.name]
        return findings + self._printed_findings(output)

    def started(self) -> tuple[Path, ...]:
        """Every program that ran and every library that was loaded, in order."""
        return _paths_in(self.scratch / "started")

    def executed(self) -> tuple[Path, ...]:
        """The programs that its descendants executed. One that `started` lacks did not load the shim."""
        return _paths_in(self.scratch / "started.executed")

    def close(self) -> None:
        if not self.keeps_logs:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _printed_findings(self, output: str) -> list[Finding]:
        """Reports that a process printed because it lacked our options. One that names no real code is a quotation."""
        if "Sanitizer" not in output and "runtime error:" not in output:
            return []
        from pytest_sanitize.parse.log import parse_text

        def is_real(frame: Frame) -> bool:
            known_file = frame.file and not frame.file.startswith("/usr/") and os.path.isfile(frame.file)
            return bool(known_file) or self._owns(frame)

        tools = self._settings.toolset if self._settings.leaks is Leaks.OFF else self._settings.toolset.with_included()
        reports = (finding for finding in parse_text(output) if finding.tool in tools.names)
        return [each for each in reports if any(is_real(frame) for stack in each.stacks for frame in stack.frames)]

    def _survivors(self) -> tuple[int, ...]:
        """The processes that were left running, as far as they still have this monitor's environment."""
        return tuple(pid for pid in sorted(adopted()) if was_started_in(pid, self.scratch))

    def _stop_hung(self, pid: int, message: str) -> Finding:
        """Ends the process and all that it started, after taking the stacks of the one that runs the project's code."""
        family = family_of(pid)
        hung = next((member.pid for member in reversed(family) if self._runs_project(member.pid)), pid)
        if self._shim:
            with suppress(ProcessLookupError):
                os.kill(hung, HANG_SIGNAL)
            wait_for_exit([hung], _STACKS_SECONDS)
        end(family, keep=pid)
        end_families(set(self._survivors()) - {pid})
        return self.log_reader.hang(hung, message)

    def _runs_project(self, pid: int) -> bool:
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(pid)
            wrapped = (word for word in process.cmdline()[1:] if not word.startswith("-"))
            program = next(wrapped, None) if self._settings.toolset.wraps_process else process.exe()
            return program is not None and self._owns(Frame(module=program))
        return False


def _may_have_halted(finding: Finding) -> bool:
    """Whether its tool halts only on request, as UBSan does. With `own_status` it aborts, which is no second defect."""
    tool = describe(finding.tool)
    return bool(tool.sanitizer) and not (tool.stops_at_report or tool.sets_exit_status)


def _paths_in(path: Path) -> tuple[Path, ...]:
    return tuple(Path(os.fsdecode(name)) for name in path.read_bytes().split(b"\0") if name) if path.exists() else ()


def without_normal_exit(scratch: Path) -> set[Path]:
    """The files that a monitor saw start, less the programs that reached their exit handlers."""
    return {*_paths_in(scratch / "started")} - {*_paths_in(scratch / "started.exited")}


def unchecked_import(started: Sequence[Path], is_module: Callable[[Path], bool]) -> str | None:
    """Names a module that was loaded just before a heap checker's runtime, which so came too late to see anything."""
    for library, following in pairwise(started):
        tool = describe(runtime[0]) if (runtime := runtime_of(following.name)) else None
        if tool and tool.watches_heap and tool.sanitizer and tool.sanitizer.compiled and is_module(library):
            return f"{library.name} was imported by a Python without {tool.label}'s runtime, so it was not checked"
    return None


def was_started_in(pid: int, directory: Path) -> bool:
    """Whether a running process comes from a `ProcessMonitor` in or below the directory."""
    for _ in range(20):
        try:
            environment = Path(f"/proc/{pid}/environ").read_bytes()
        except OSError:
            return False
        if environment or not is_running(pid):
            return os.fsencode(f"{_STARTED}={directory}/") in environment
        time.sleep(0.01)  # It reads as empty in the middle of an exec.
    return False
