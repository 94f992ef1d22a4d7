"""The object behind the `native` fixture: the project's instrumented executables, for Python tests."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument.native_trees import SYSTEMS
from pytest_sanitize.native.execution import execute
from pytest_sanitize.native.surroundings import Surroundings
from pytest_sanitize.native.watch import Watch, end, family_of
from pytest_sanitize.run.evidence import is_running
from pytest_sanitize.run.link import Link

if TYPE_CHECKING:
    import pexpect

Word = str | int | Path
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_GRACE_SECONDS = 2.0  # For a child that was told to quit, and whose leak check comes as it ends.


class Native:
    def __init__(self, link: Link, request: pytest.FixtureRequest) -> None:
        self._link = link
        self._around = Surroundings(link.plan)
        self._spawned: list[tuple[pexpect.spawn[Any], Watch, Path]] = []

    def path(self, target: str) -> Path:
        """An executable, by the name of its target or file, or by its path in the build directory."""
        executables = self._around.executables
        names: dict[str, set[Path]] = {}
        for product in self._link.plan.instrumented.products:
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
        self._around.ran(found)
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
        command = [str(self.path(target)), *map(str, args)]
        if timeout is not None:
            timeout *= self._link.plan.settings.timeout_scale
        with closing(Watch(self._around.instruments, os.environ if env is None else env)) as watch:
            stdin = watch.scratch / "input"
            stdin.write_bytes(input.encode() if isinstance(input, str) else input or b"")
            run = execute(watch, command, Path(cwd) if cwd else None, timeout, stdin=stdin, errors_apart=True)
            streams = [(watch.scratch / name).read_bytes() for name in ("output", "errors")]
        self._around.ran(run.started)
        self._link.report(run.findings)
        output, errors = (run.output, run.errors) if text else streams
        done = subprocess.CompletedProcess(command, run.status, output, errors)
        if check:
            done.check_returncode()
        return done

    def spawn(self, target: str, *args: Word, **options: Any) -> pexpect.spawn[Any]:
        """A child on a terminal. `options` are pexpect's; its text is `str` unless `encoding=None` is given."""
        import pexpect

        path = self.path(target)
        watch = Watch(self._around.instruments, options.pop("env", None) or os.environ)
        command = [*watch.prefix, str(path), *map(str, args)]
        options = {"encoding": "utf-8", "codec_errors": "replace", **options}
        child: pexpect.spawn[Any] = pexpect.spawn(command[0], command[1:], env=watch.environment, **options)
        self._spawned.append((child, watch, path))
        return child

    def close(self) -> None:
        """End the children that still run, and report what the tools saw of all of them."""
        while self._spawned:
            child, watch, path = self._spawned.pop()
            with closing(watch):
                assert child.pid is not None
                status = self._finish(child)
                before = (
                    child.before if isinstance(child.before, str) else (child.before or b"").decode(errors="replace")
                )
                self._link.report(watch.findings(path, status, before.replace("\r\n", "\n"), child.pid))

    def _finish(self, child: pexpect.spawn[Any]) -> int | None:
        """The signal that it died of, negated, unless the test or we sent it."""
        import pexpect

        assert child.pid is not None
        if not child.closed:
            child.expect([pexpect.EOF, pexpect.TIMEOUT], timeout=_GRACE_SECONDS if is_running(child.pid) else 0)
            if child.flag_eof:
                _await(child.pid)
            if child.isalive():
                end(family_of(child.pid), keep=child.pid)
            child.close()
        return -child.signalstatus if child.signalstatus in _CRASHES else None


def _await(pid: int) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.005)
