"""The three things that can be run with a failing allocation: a Python test, a native test, and an import."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from pytest_sanitize.frozen import frozen
from pytest_sanitize.model import Finding
from pytest_sanitize.monitor import import_trials, startup
from pytest_sanitize.monitor.injection import Record, Target
from pytest_sanitize.monitor.log_reader import LogReader
from pytest_sanitize.monitor.shim_records import HANG_SIGNAL
from pytest_sanitize.run.checks.check import Lab
from pytest_sanitize.run.checks.injection.probe import injector_for, record_beside
from pytest_sanitize.run.shared import api_rules
from pytest_sanitize.run.shared.classifier import Classifier
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.protocol import Job
from pytest_sanitize.system.processes import end_child
from pytest_sanitize.tools.reports import is_fatal

_LEAST_SECONDS, _TIME_FACTOR = 3.0, 10  # A run hangs after this long, plus a multiple of its usual time.
_IMPORT_SECONDS = 60.0
_NOWHERE = (0,)  # A target that no allocation has. A run with it differs from the others only in that nothing fails.


@frozen
class Trial:
    """One run of a subject in a new process. Its findings are symbolized."""

    record: Record
    findings: Sequence[Finding]
    passed: bool
    seconds: float = 0.0


class Subject(Protocol):
    """Something that reaches allocations."""

    nodeid: str | None

    def run(self, target: Target, patience: int = 1) -> Trial:
        """Runs it with the target failing, if there is one. `patience` multiplies its time limit."""


def time_limit(plan: Plan, usual_seconds: float) -> float:
    return (
        _LEAST_SECONDS * plan.settings.toolset.slowdown + _TIME_FACTOR * usual_seconds
    ) * plan.settings.timeout_scale


class PythonTest:
    """A test that runs in a worker. If it survives the failure, the other checks look for what it leaked."""

    def __init__(self, plan: Plan, lab: Lab, test: int, seconds: float) -> None:
        self.nodeid: str | None = lab.item(test).nodeid
        self._lab, self._test, self._limit = lab, test, time_limit(plan, seconds)

    def run(self, target: Target, patience: int = 1) -> Trial:
        job = Job(self._test, None, True, self._test + 1, failing=target or _NOWHERE)
        result = self._lab.run_apart(job, self._limit * (patience if target else 10))
        record = Record(record_beside(Path(os.environ[startup.LOGS])))
        if result is None:
            record.failed = ""  # Nothing is known of what followed, so the site counts as not tried.
        findings, passed = result or ((), False)
        if record.failed and not any(map(is_fatal, findings)):  # One that it survived may be in the baseline.
            findings = (*findings, *self._lab.make_other_checks(self._test, target))
        return Trial(record, findings, passed)


class NativeTest:
    """A case of a test executable, or a whole command. The tools check it for leaks as it exits."""

    def __init__(self, plan: Plan, classifier: Classifier, item: Any) -> None:
        self.nodeid: str | None = item.nodeid
        self._plan, self._classifier, self._item, self._injector = plan, classifier, item, injector_for(plan)
        self._limit: float | None = None

    def run(self, target: Target, patience: int = 1) -> Trial:
        item, file = self._item, self._plan.directory / f"allocations-{os.getpid()}"
        variables = {**self._injector.variables(file, target), "LD_PRELOAD": self._plan.injection_library}
        run = item.runner.run_apart(item.suite, item.case, variables, self._limit and self._limit * patience)
        self._limit = self._limit or time_limit(self._plan, run.seconds)
        findings = [self._classifier.resolver.resolve(each, self.nodeid) for each in run.findings]
        return Trial(Record(file), findings, run.status == 0, run.seconds)


class Import:
    """The import of an extension module, in forks of an interpreter that has come as far as that module."""

    nodeid: str | None = None

    def __init__(self, plan: Plan, classifier: Classifier, module: str) -> None:
        self._plan, self._classifier = plan, classifier
        self._directory = Path(tempfile.mkdtemp(prefix="import-", dir=plan.directory))
        self._output, logs = self._directory / "output", self._directory / "logs"
        logs.mkdir()
        self._seconds = _IMPORT_SECONDS
        self._logs = LogReader(logs, classifier.owns)
        binaries = [str(binary.path) for binary in plan.instrumented.binaries]
        request = json.dumps([module, str(self._directory), binaries, sys.path])
        prefix, env = startup.launch(startup.read_config(str(plan.directory)), str(logs), dict(os.environ))
        command = [*prefix, sys.executable, "-m", import_trials.__name__, request]
        with self._output.open("ab") as output:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self._process = subprocess.Popen(command, cwd=plan.invocation_dir, env=env, stderr=output, **pipes)

    def run(self, target: Target, patience: int = 1) -> Trial:
        assert self._process.stdin
        began = time.monotonic()
        self._output.write_bytes(b"")
        (error := self._directory / import_trials.ERROR).write_text("")
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{list(target)}\n".encode())
        limit, findings = time_limit(self._plan, self._seconds) * patience, []
        if (pid := self._answer(time_limit(self._plan, _IMPORT_SECONDS))) is None:
            self._end_interpreter()
        else:
            if (status := self._answer(limit)) is None:
                self._stop_hung(pid, limit)
                findings.append(self._logs.hang(pid, f"still running after {limit:g} s"))
            findings += self._logs.collect(status, self._output.read_text(errors="replace"), pid)
            if status and not any(map(is_fatal, findings)):
                findings.append(self._logs.death(status, ""))
            findings += filter(None, [api_rules.finding_for(error.read_text())])
        findings = [
            self._classifier.resolver.resolve(each) for each in self._classifier.from_interpreter(findings, None)
        ]
        self._seconds = self._seconds if target else time.monotonic() - began
        return Trial(Record(self._directory / import_trials.RECORD), findings, passed=True)

    def close(self) -> None:
        with self._process:
            self._end_interpreter()

    def _stop_hung(self, pid: int, seconds: float) -> None:
        """Asks the fork for its stacks, which ends it. A fork that is stopped or blocks that signal is killed."""
        for number in (HANG_SIGNAL, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
            if self._answer(seconds) is not None:
                return
        self._end_interpreter()

    def _end_interpreter(self) -> None:
        """Kills the interpreter and its fork, since an exit status that came late would be read as a process id."""
        end_child(self._process.pid)

    def _answer(self, seconds: float) -> int | None:
        assert self._process.stdout
        line = self._process.stdout.readline() if select.select([self._process.stdout], [], [], seconds)[0] else b""
        return int(line) if line else None
