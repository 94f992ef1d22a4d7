"""Reads a log directory as it grows. Every process writes its own files there, with its id in their names."""

from __future__ import annotations

import codecs
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from io import FileIO  # Not open(), which a test may have mocked.
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_sanitize.model import Finding, Frame
from pytest_sanitize.monitor import shim_records
from pytest_sanitize.parse.startup import failed_to_start, startup_hint
from pytest_sanitize.system import debug_log
from pytest_sanitize.system.processes import is_running
from pytest_sanitize.tools import valgrind
from pytest_sanitize.tools.registry import describe
from pytest_sanitize.tools.reports import SIGNAL_KINDS, UNEXPLAINED_KINDS, is_fatal
from pytest_sanitize.tools.tool import LogFormat

if TYPE_CHECKING:
    from pytest_sanitize.parse.tool_log import ToolLog

_log = debug_log.get_logger(__name__)

# "sanitizer.python3.11.1234", and then whatever the user gave as log_suffix.
_NAME = re.compile(r"[^.]*(?:\.(?P<program>.*))?\.(?P<pid>\d{1,9})(?!\d).*")
_READ_BY_OTHERS = (".", "hang.", "block.")
_CRASH = "crash."
_PIECE = 1 << 20
_POLL_SECONDS = 0.02
_CRASH_SECONDS = 2.0
_MOST_RAW = 8 << 20  # Characters of raw reports from one read. Beyond that, each report keeps only its first lines.
_LOST_REPORT = Finding(
    "process",
    "lost-report",
    "a sanitizer began a report, which could not be written",
    notes=("Does the process limit the size of its files (RLIMIT_FSIZE), or is TMPDIR's disk full?",),
)


class _GrowingLog:
    """A tool's log file, and how far it has been read."""

    def __init__(self, path: Path) -> None:
        from pytest_sanitize.parse.tool_log import TextLog, XmlLog

        self._path = path
        self._offset = 0
        self._last_bytes = b""
        self.had_text = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.text: ToolLog = XmlLog() if path.name.startswith(f"{LogFormat.XML}.") else TextLog("process")

    def findings(self, running: bool, final: bool) -> Iterator[Finding]:
        """Reads the reports that are new. A writer that is `running` gets time to finish its report."""
        with FileIO(self._path) as file:
            descriptor = file.fileno()
            if os.pread(descriptor, len(self._last_bytes), self._offset - len(self._last_bytes)) != self._last_bytes:
                _log.debug("%s was truncated: a runtime opened it again", self._path.name)
                yield from self.text.flush(final=True)
                self._offset, self._last_bytes = 0, b""
            start, deadline = self._offset, 0.0
            while True:
                # ASan takes long over a large buffer, used or not.
                if (size := min(os.fstat(descriptor).st_size - self._offset, _PIECE)) > 0:
                    data = os.pread(descriptor, size, self._offset)
                    self._offset, self._last_bytes = self._offset + len(data), data[-200:]
                    self.had_text = True
                    yield from self.text.feed(self._decoder.decode(data))
                    deadline = time.monotonic() + self.text.seconds_to_wait() if running and size < _PIECE else 0.0
                elif time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                else:
                    break
        if self._offset > start:
            _log.debug("read %d bytes of %s", self._offset - start, self._path.name)
        if self._offset > start or final:
            yield from self.text.flush(final)


class LogReader:
    """Turns what tools and the shim wrote into findings. Each report is given once, and none is passed over."""

    def __init__(self, logs: Path, owns: Callable[[Frame], bool] = lambda frame: True) -> None:
        self.logs = logs
        self.unparsed = ""  # What a runtime said as it gave up, such as why it could not start. `death` adds it.
        self._owns = owns
        self._files: dict[str, _GrowingLog] = {}
        self._crashed: set[int | None] = set()  # The processes whose fatal signal the shim has recorded.

    def collect(self, status: int | None = None, stderr: str = "", pid: int | None = None) -> list[Finding]:
        """Reads the new findings of process `pid` and its descendants. `status` is given once it has ended."""
        # A crash record is the last thing that a process writes.
        names = sorted(os.listdir(self.logs), key=lambda name: (name.startswith(_CRASH), name))
        self._crashed.update(_writer(name)[1] for name in names if name.startswith(_CRASH))
        findings: list[Finding] = []
        for name in names:
            with suppress(FileNotFoundError, IsADirectoryError):
                if name.startswith(_CRASH):
                    findings += self._read_crash(name, stderr, pid)
                elif name == valgrind.COMPLAINTS:
                    findings += self._read_complaints(pid)
                elif not name.startswith(_READ_BY_OTHERS):
                    findings += self._read_log(name, pid)
        killed = status is not None and status < 0 and not any(map(is_fatal, findings))
        if killed or (status == 0 and self.unparsed and not findings):  # With exitcode=0, a failed start gives 0.
            findings.append(self.death(status or 0, stderr))
        for finding in findings:
            _log.debug("found %s %s (%d times): %s", finding.tool, finding.kind, finding.count, finding.message)
        return findings

    def death(self, status: int, stderr: str) -> Finding:
        """The finding for a process that ended without a report. If its runtime did not start, the notes say why."""
        finding = shim_records.death(status, stderr)
        said, self.unparsed = self.unparsed, ""
        notes = filter(None, [said.strip("=\n ")[:400], startup_hint(f"{said}\n{stderr}")])
        return replace(finding, notes=(*finding.notes, *notes))

    def hang(self, pid: int, message: str) -> Finding:
        """The finding for a process that was sent the shim's request for stacks, and has ended."""
        return shim_records.hang(self._take(f"hang.{pid}"), message)

    def _take(self, name: str) -> str:
        """The text of one of the shim's records, which is then deleted. Empty if there is none."""
        path = self.logs / name
        text = path.read_text(errors="surrogateescape") if path.exists() else ""
        path.unlink(missing_ok=True)
        return text

    def _read_log(self, name: str, watched: int | None) -> list[Finding]:
        program, pid = _writer(name)
        running = pid is None or is_running(pid)
        log = self._files[name] = self._files.get(name) or _GrowingLog(self.logs / name)
        findings = _without_repeats(log.findings(running, final=not running or _has_ended(watched)))
        if not running:
            # A sanitizer creates its log only to write a report.
            if name.startswith(LogFormat.TEXT) and not log.had_text:
                findings.append(_LOST_REPORT)
            (self.logs / name).unlink()
            del self._files[name]
        if findings and (history := self._take(f"block.{pid}")):
            findings[-1] = shim_records.with_block_history(findings[-1], history)
        descendant = watched is not None and pid != watched
        findings = [finding for finding in findings if self._should_report(finding, pid, descendant)]
        if descendant:
            return [_in_descendant(finding, log.text.command or program, pid) for finding in findings]
        return findings if running or watched is None else self._without_failed_start(findings)

    def _read_complaints(self, watched: int | None) -> list[Finding]:
        """Reads the file for Valgrind's own messages, and overwrites what was read with zeros.

        An offset would not do: all Valgrind processes share the file, each has its own position, and a new one empties
        it.
        """
        from pytest_sanitize.parse.tool_log import TextLog

        ended = _has_ended(watched)
        with FileIO(self.logs / valgrind.COMPLAINTS, "r+") as file:
            data = file.readall()
            data = data if ended else data[: data.rfind(b"\n") + 1]
            if not data.strip(b"\0"):
                return []
            os.pwrite(file.fileno(), bytes(len(data)), 0)
        text, log = data.replace(b"\0", b"").decode(errors="replace"), TextLog(valgrind.TOOL.name.value)
        _log.debug("Valgrind said: %s", text[:2000])
        findings = _without_repeats([*log.feed(text), *log.flush(final=True)])
        return self._without_failed_start(findings) if ended and watched is not None else findings

    def _without_failed_start(self, findings: list[Finding]) -> list[Finding]:
        """Drops a runtime's failure to start, which is not the project's defect. `death` explains it instead."""
        unexplained = [finding for finding in findings if finding.kind in UNEXPLAINED_KINDS]
        self.unparsed += "".join(f"{finding.raw}\n" for finding in unexplained)
        if not any(failed_to_start(finding.raw) for finding in unexplained):
            return findings
        _log.debug("the runtime failed to start: %s", self.unparsed[:2000])
        return [finding for finding in findings if finding not in unexplained]

    def _should_report(self, finding: Finding, pid: int | None, descendant: bool) -> bool:
        """False for a tool's report of a signal that is recorded already, or that a descendant was meant to get."""
        if finding.kind not in SIGNAL_KINDS:
            return True
        repeats = describe(finding.tool).repeats_crashes
        if repeats and pid in self._crashed:
            return _dropped(finding, pid, "the shim has recorded this signal")
        is_fault = " at address " in finding.message if repeats else finding.kind != "abort"
        if descendant and not is_fault and not self._in_own_code(finding):
            return _dropped(finding, pid, "a descendant raised or was sent this signal, outside the project's code")
        return True

    def _read_crash(self, name: str, stderr: str, watched: int | None) -> list[Finding]:
        pid, deadline = _writer(name)[1], time.monotonic() + _CRASH_SECONDS
        while pid and is_running(pid) and not (self.logs / name).read_bytes().endswith(shim_records.END.encode()):
            if time.monotonic() > deadline and not _has_ended(watched):
                return []  # It is still being written: the next call reads it.
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        text, descendant = self._take(name), watched is not None and pid != watched
        _log.debug("read %d characters of %s", len(text), name)
        crash = shim_records.crash(text, "" if descendant else stderr)
        if crash is None:
            from pytest_sanitize.parse.unknown import unknown_report

            cut = unknown_report("process", f"a process got a fatal signal, but its record is cut short\n{text}")
            return [_in_descendant(cut, "", pid)] if descendant else []  # Otherwise its exit status tells.
        if not descendant:
            return [crash.finding]
        # Without its stack, a record cannot show that the signal was raised on purpose.
        suspect = crash.explained or self._in_own_code(crash.finding) or not text.endswith(shim_records.END)
        if crash.fault or (suspect and not crash.sent):
            return [_in_descendant(crash.finding, crash.command, pid)]
        _dropped(crash.finding, pid, "another process sent the signal" if crash.sent else "it was raised on purpose")
        return []

    def _in_own_code(self, finding: Finding) -> bool:
        return any(self._owns(frame) for stack in finding.stacks[:1] for frame in stack.frames)


def _writer(name: str) -> tuple[str, int | None]:
    """The program and the process id in a file's name, as far as it has them."""
    parts = _NAME.fullmatch(name)
    return (parts["program"] or "", int(parts["pid"])) if parts else ("", None)


def _has_ended(watched: int | None) -> bool:
    """Whether the watched process has ended, after which no later call may come to read the rest of a report."""
    return watched is None or not is_running(watched)


def _in_descendant(finding: Finding, command: str, pid: int | None) -> Finding:
    name = shim_records.plain_command(command) or "a child process"
    return replace(finding, process=f"{name} (pid {pid or 'unknown'})")


def _dropped(finding: Finding, pid: int | None, reason: str) -> bool:
    _log.debug("dropped %s %s of process %s: %s", finding.tool, finding.kind, pid, reason)
    return False


def _without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Merges reports that differ only in numbers into one finding with a count, so a flood takes little memory."""
    distinct: dict[object, Finding] = {}
    raw_size = 0
    for finding in findings:
        # Leaks are told apart by their sizes.
        message = finding.message if finding.kind == "memory-leak" else re.sub(r"0x\w+|\d+", "", finding.message)
        key = finding.tool, finding.kind, message, finding.stacks
        if first := distinct.get(key):
            distinct[key] = replace(first, count=first.count + finding.count)
        else:
            raw_size += len(finding.raw)
            distinct[key] = finding if raw_size < _MOST_RAW else replace(finding, raw=finding.raw[:500])
    return list(distinct.values())
