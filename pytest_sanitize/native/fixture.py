"""Implements the `native` fixture, through which Python tests start the project's instrumented executables."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument.backends.native_trees import SYSTEMS
from pytest_sanitize.model import Finding
from pytest_sanitize.monitor.process import ERRORS, OUTPUT, ProcessMonitor
from pytest_sanitize.native.processes import ProcessRunner
from pytest_sanitize.system.processes import end_child, family_of, is_asleep, is_running

if TYPE_CHECKING:
    import pexpect

Word = str | int | Path
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_BUSY_SECONDS = 5.0


class Native:
    """Starts the project's executables for a Python test. Their findings fail that test."""

    def __init__(self, processes: ProcessRunner, request: pytest.FixtureRequest) -> None:
        self._processes, self._plugins, self._test = processes, request.config.pluginmanager, request.node.nodeid
        self._spawned: list[tuple[pexpect.spawn[Any], ProcessMonitor, Path]] = []
        self._ended: set[int] = set()

    def path(self, target: str) -> Path:
        """The path of an executable, given the name of its target or file, or its path in the build directory."""
        path = self._find(target)
        self._processes.note_unmonitored(self._test)
        return path

    def _find(self, target: str) -> Path:
        executables = self._processes.executables
        names: dict[str, set[Path]] = {}
        for product in self._processes.plan.instrumented.products:
            for binary in product.binaries:
                for name in (binary.name, binary.path.name, str(binary.path)) if binary.path in executables else ():
                    names.setdefault(name, set()).add(binary.path)
            if target not in names and product.native and product.native.system in SYSTEMS:
                for built in SYSTEMS[product.native.system].targets(product.native.build):
                    names.setdefault(built.name, set()).update(executables & set(map(Path.resolve, built.artifacts)))
        found = names.get(str(target), set())
        if len(found) != 1:
            known = ", ".join(sorted(str(path) if found else path.name for path in found or executables))
            cause = f"{target} names several executables" if found else f"the project has no executable {target}"
            remedy = f"use one of {known}" if known else "name its CMake or Meson project with --sanitize-native"
            pytest.fail(str(SanitizeError(cause, remedy)), pytrace=False)
        self._processes.count_as_run(found)
        return next(iter(found))

    def run(
        self,
        target: str,
        *args: Word,
        input: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        timeout: float | None = None,
        check: bool = False,
        text: bool = True,
    ) -> subprocess.CompletedProcess[Any]:
        """Like `subprocess.run` with its output captured. Running past `timeout` is a finding."""
        command = [str(self._find(target)), *map(str, args)]
        if timeout is not None:
            timeout *= self._processes.settings.timeout_scale
        with closing(self._processes.monitor(os.environ if env is None else env, own_status=False)) as monitor:
            stdin = monitor.scratch / "input"
            stdin.write_bytes(input.encode() if isinstance(input, str) else input or b"")
            options = {"timeout": timeout, "stdin": stdin, "errors_apart": True}
            run = self._processes.run(self._test, monitor, command, Path(cwd or "."), **options)
            streams = [(monitor.scratch / name).read_bytes() for name in (OUTPUT, ERRORS)]
        self._processes.check_what_ran(self._test, run)
        self._report(run.findings)
        output, errors = (run.output, run.errors) if text else streams
        done = subprocess.CompletedProcess(command, run.status, output, errors)
        if check:
            done.check_returncode()
        return done

    def spawn(self, target: str, *args: Word, **options: Any) -> pexpect.spawn[Any]:
        """Starts a child on a terminal. `options` are pexpect's; its text is `str` unless `encoding=None` is given."""
        import pexpect

        path = self._find(target)
        monitor = self._processes.monitor(options.pop("env", None) or os.environ, own_status=False)
        command = [*monitor.prefix, str(path), *map(str, args)]
        options = {"encoding": "utf-8", "codec_errors": "replace", **options}
        child: pexpect.spawn[Any] = pexpect.spawn(command[0], command[1:], env=monitor.environment, **options)
        if not self._plugins.is_registered(self):
            self._plugins.register(self)
        self._spawned.append((child, monitor, path))
        return child

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """Reports what the children have done so far as the test's own. They run on, since a fixture may need them."""
        try:
            return (yield)
        finally:
            for child, monitor, path in self._spawned:
                _wait_until_idle(child)
                self._collect(child, monitor, path)

    def close(self) -> None:
        """Ends the children that still run, and reports what the tools saw of them."""
        import pexpect

        if self._plugins.is_registered(self):
            self._plugins.unregister(self)
        while self._spawned:
            child, monitor, path = self._spawned.pop()
            with closing(monitor):
                if not child.closed:
                    child.expect([pexpect.EOF, pexpect.TIMEOUT], timeout=0)
                    _wait_until_idle(child)
                    if child.pid and is_running(child.pid):
                        end_child(child.pid)
                    child.close()
                self._collect(child, monitor, path)
                self._processes.note_missed_leak_checks(monitor.scratch)

    def _report(self, findings: tuple[Finding, ...]) -> None:
        self._processes.host.report(self._processes.without_death_tests(findings))

    def _collect(self, child: pexpect.spawn[Any], monitor: ProcessMonitor, path: Path) -> None:
        assert child.pid is not None
        status = None
        if child.pid not in self._ended and not child.isalive():
            self._ended.add(child.pid)
            status = -child.signalstatus if child.signalstatus and child.signalstatus in _CRASHES else None
        said = child.before or ""
        said = said if isinstance(said, str) else said.decode(errors="replace")
        findings = monitor.findings(status, said.replace("\r\n", "\n"), child.pid)
        self._report(self._processes.relevant(findings, path, self._test))
        self._processes.count_as_run(monitor.started())


def _wait_until_idle(child: pexpect.spawn[Any]) -> None:
    """Waits until the child has ended or gone idle: it may still be acting on its last input, or checking for leaks."""
    deadline, idle = time.monotonic() + _BUSY_SECONDS, 0
    while child.pid and not child.closed and is_running(child.pid) and idle < 5 and time.monotonic() < deadline:
        time.sleep(0.02)
        idle = idle + 1 if all(is_asleep(member.pid) for member in family_of(child.pid)) else 0
