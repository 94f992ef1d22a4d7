"""Runs any command under the tools, with its input and output passed through. Nothing is built."""

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import tty
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from pytest_sanitize.analysis.judge import Origin, lacking_tools
from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument.compilers.toolchain import find_toolchain, runtimes
from pytest_sanitize.instrument.elf import binaries, reader
from pytest_sanitize.instrument.notes import binary_notes
from pytest_sanitize.instrument.products import BinaryKind
from pytest_sanitize.model import Binary, Finding, Frame, Leaks
from pytest_sanitize.monitor import startup, unchecked_forks
from pytest_sanitize.monitor.process import ProcessMonitor, unchecked_import, without_normal_exit
from pytest_sanitize.monitor.shim import FREE_LISTS_STAY, LIBRARY_NAME, build_shim
from pytest_sanitize.parse.startup import startup_hint
from pytest_sanitize.run.worker import orphans
from pytest_sanitize.settings import Settings
from pytest_sanitize.system import reaper
from pytest_sanitize.system.processes import end_child
from pytest_sanitize.tools.environment import without_leak_check
from pytest_sanitize.tools.registry import ToolSet
from pytest_sanitize.tools.user_options import option_notes
from pytest_sanitize.wording import listed

_SYSTEM = re.compile(r"/(usr/(?!local/|src/)|lib|s?bin/)|.*/(lib)?python[\d.]*t?(\.so[\d.]*)?$|.*/lib-dynload/")
_MODULE = re.compile(r"\.(cpython-[^.]*|abi3)\.so$")
_TAIL = 1 << 16
_LEAKS_IF_LINKED = "PYTEST_SANITIZE_LEAKS_IF_LINKED"  # See the shim's leaks.c.


class Command:
    """One command of the user's. After `run`, its attributes say what the tools saw of it."""

    def __init__(self, words: Sequence[str], settings: Settings) -> None:
        found = shutil.which(words[0])
        if found is None:
            raise SanitizeError(f"cannot run {words[0]}: no such executable", "check the path and its permissions")
        self._words, self._program, self._settings = [found, *words[1:]], Path(found).resolve(), settings
        info, tools = binaries.remembered_info(self._program), settings.toolset
        self._is_python = re.fullmatch(r"python[\d.]*t?", self._program.name) is not None
        self._preloads = tools.needs_proof and (self._is_python or not tools.compiled) and not (info and info.runtimes)
        is_users = info and not self._is_python and not _SYSTEM.match(str(self._program))
        self.origin = Origin.OWN_EXECUTABLE if is_users else Origin.OTHER_PROGRAM
        self.notes = option_notes(settings.tools, settings, os.environ)
        self.findings: list[Finding] = []  # Not yet symbolized or judged.
        self.binaries: list[Binary] = []  # Those that ran and are not the system's.
        self.doubts: list[str] = []  # Why a clean run would prove nothing, whatever the binaries are.
        self.interrupted = False
        self._stderr_tail = b""
        self._has_shim = False

    def run(self) -> int:
        """Returns the exit status, which is negative for a signal."""
        with tempfile.TemporaryDirectory(prefix="pytest-sanitize-") as directory:
            monitor = self._monitor(Path(directory))
            reaper.adopt_orphans()
            process, hang = self._pass_through(monitor)
            leaked = orphans.end_leaked(reaper.children(os.getpid()))  # First, so that no report comes too late.
            errors = self._stderr_tail.decode(errors="replace")
            status = None if hang or self.interrupted else process.returncode
            self.findings = monitor.findings(status, errors, process.pid) + hang + leaked
            if cause := unchecked_import(monitor.started(), lambda path: bool(_MODULE.search(path.name))):
                self.doubts.append(f"{cause}; make that Python the command, and the runtime is preloaded")
            elif not self.findings and (hint := startup_hint(monitor.log_reader.unparsed + errors)):
                self.doubts.append(hint)
            self._note_what_was_checked(monitor)
            self.notes += unchecked_forks.notes(Path(directory))
        return process.returncode

    def owns(self, frame: Frame) -> bool:
        """Whether a frame is in the command itself, or in any binary that is not the system's."""
        if frame.module == str(self._program) and not self._is_python:
            return True
        return bool(frame.module and not _SYSTEM.match(frame.module) and not frame.module.endswith(LIBRARY_NAME))

    def _monitor(self, directory: Path) -> ProcessMonitor:
        tools, base, toolchain = self._settings.toolset, dict(os.environ), None
        if self._preloads:
            toolchain = find_toolchain(self._settings.tools)
            paths = runtimes(toolchain, self._settings.tools)
            base["LD_PRELOAD"] = ":".join(str(it) for it in paths if self._is_python or reader.runtime_of(it.name))
        else:
            with suppress(SanitizeError):  # Only the shim needs a compiler then, and the command can run without it.
                toolchain = find_toolchain(())
        if self._is_python and (tools.needs_proof or tools.wraps_process):
            base.setdefault("PYTHONMALLOC", "malloc")
        base[unchecked_forks.FOLDER_VARIABLE] = str(directory)
        self._has_shim = (shim := build_shim(toolchain)) is not None
        monitor = ProcessMonitor(self._settings, shim, directory, self.owns, base, own_status=True)
        if self._is_python and self._preloads:  # CPython frees little at exit.
            monitor.environment[_LEAKS_IF_LINKED] = "1"
        elif self._is_python and tools.needs_proof:  # The runtime is linked into it.
            monitor.environment = without_leak_check(monitor.environment)
        elif self._preloads:
            monitor.environment[startup.KEPT_PRELOAD] = monitor.environment["LD_PRELOAD"]
        return monitor

    def _pass_through(self, monitor: ProcessMonitor) -> tuple[subprocess.Popen[bytes], list[Finding]]:
        """Runs the command to its end, passing signals on. Returns it, with a finding if it ran past the timeout.

        Its standard error is copied through this process, since a runtime's last words there explain an abort. If ours
        is a terminal, the command gets one too.
        """
        source, sink = os.openpty() if sys.stderr.isatty() else os.pipe()
        if os.isatty(sink):
            tty.setraw(sink)

        def pass_on(number: int, _: object) -> None:
            if number != signal.SIGINT:  # The terminal has sent that one to the command too.
                process.send_signal(number)
            if self.interrupted:
                end_child(process.pid)
            self.interrupted = True

        def copy_errors(seconds: float = 0.005) -> None:
            if select.select([source], [], [], seconds)[0]:
                with suppress(OSError):  # Nobody may be reading ours.
                    data = os.read(source, 1 << 20)
                    self._stderr_tail = (self._stderr_tail + data)[-_TAIL:]
                    sys.stderr.buffer.write(data)
                    sys.stderr.flush()

        with ExitStack() as undo:
            for descriptor in (source, sink):  # `sink` stays open, so that `source` never reads as ended.
                undo.callback(os.close, descriptor)
            try:
                process = subprocess.Popen([*monitor.prefix, *self._words], env=monitor.environment, stderr=sink)
            except OSError as error:
                cause = f"cannot run {self._words[0]}: {error.strerror}"
                raise SanitizeError(cause, "check that it is an executable") from None
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
            hang = monitor.wait(process, self._settings.timeout or None, copy_errors)
            for _ in range(100):  # Enough to empty a terminal's buffer. A process that was left may write for ever.
                copy_errors(0)
        return process, hang

    def _note_what_was_checked(self, monitor: ProcessMonitor) -> None:
        tools = self._settings.toolset
        started = dict.fromkeys(map(Path.resolve, monitor.started()))
        own = (path for path in {self._program: None, **started} if self.owns(Frame(module=str(path))))
        infos = {path: info for path in own if (info := binaries.remembered_info(path))}
        linked = ToolSet(name for info in infos.values() for name in info.runtimes).with_included().names
        for path, info in infos.items():
            if tools.needs_proof and _SYSTEM.match(str(path)) and not (info.tools or info.runtimes):
                continue  # A shell or `make`, which is no proof even with a runtime preloaded.
            preloaded = self._preloads and not self._is_python and path in started  # A static program is never listed.
            hosts = ToolSet(info.runtimes).with_included().names if info.kind is BinaryKind.EXECUTABLE else linked
            hosted = [name for name in tools.runtime_only if preloaded or name in hosts]
            self.binaries.append(Binary(str(path), tuple(sorted(map(str, {*info.tools, *hosted}))), True))
        self._note_out_of_reach({self._program, *map(Path.resolve, monitor.executed())} - started.keys())
        checked = {Path(each.path): each.path for each in self.binaries if not lacking_tools(each, tools)}
        self.notes += binary_notes(checked, tools)
        checks_leaks = self._settings.leaks is not Leaks.OFF and tools.with_included().leak_check
        if self._is_python:
            if missing := [name for name in tools.runtime_only if name not in linked]:
                self.doubts.append(f"the command ran nothing that {missing[0]} can check")
            if checks_leaks and tools.needs_proof:
                others = "programs that were not linked with the runtime" if self._preloads else "all that it starts"
                self.notes.append(f"not checked: leaks of Python, and of {others}")
            if tools.watches_heap:
                self.notes.append(FREE_LISTS_STAY.format("only pytest --sanitize switches that off"))
        if checks_leaks and not self.findings:
            programs = (path for path, info in infos.items() if info.kind is BinaryKind.EXECUTABLE and info.runtimes)
            cut_short = without_normal_exit(monitor.scratch)
            if names := listed([path.name for path in programs if path in cut_short], 3):
                self.notes.append(f"warning: ended without its exit handlers, and so not checked for leaks: {names}")

    def _note_out_of_reach(self, programs: set[Path]) -> None:
        """Names the programs that loaded no shim, if a tool works through a library that they did not load either."""
        tools = self._settings.toolset
        if not (self._has_shim and (tools.runtime_only or tools.wraps_process)):
            return
        infos = {path: binaries.remembered_info(path) for path in programs if not _SYSTEM.match(str(path))}
        names = sorted(path.name for path, info in infos.items() if info and not info.runtimes)
        if names:
            cause = f"{tools} cannot watch the heap of a program that is static or lost LD_PRELOAD: {listed(names, 4)}"
            if tools.wraps_process and self._program in programs:
                self.doubts.append(f"{cause}\n  remedy: link it dynamically")
            else:
                self.notes.append(f"not checked: {cause}")
