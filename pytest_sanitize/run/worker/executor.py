"""Runs tests through pytest's own protocol, and tells the controller what happens."""

import copy
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from typing import Any, Protocol

import pytest

from pytest_sanitize.model import Finding
from pytest_sanitize.monitor import startup
from pytest_sanitize.monitor.shim.calls import Shim
from pytest_sanitize.run.checks import registry
from pytest_sanitize.run.shared import api_rules, context, internals, protocol, relay
from pytest_sanitize.run.shared.protocol import Event, Finished, Interrupted, Job, Paused
from pytest_sanitize.run.worker.earlier_threads import EarlierThreads
from pytest_sanitize.run.worker.log_watch import LogWatch
from pytest_sanitize.run.worker.orphans import Orphans

# The session counts failures for -x, the logging plugin needs the phase, and syrupy which snapshots were used.
_LOCAL_PLUGINS = ("session", "logging-plugin", "syrupy")
_getpid = os.getpid  # Reports are made while a test's mocks are still in place.
_is_gil_enabled = getattr(sys, "_is_gil_enabled", lambda: True)
_NOT_COLLECTED = (
    "a spawned worker did not collect the test that it was to run\n"
    "  remedy: make the suite collect the same tests every time, or use --sanitize-isolation=none"
)
_LOST_REPORT = Finding(
    "process", "lost-report", "a sanitizer made a report, which could not be written", notes=("Is TMPDIR's disk full?",)
)


class ControllerLink(Protocol):
    """How the executor's events reach the controller. `pause` returns once the controller has read the logs."""

    def send(self, event: Event) -> None: ...

    def pause(self, event: Paused) -> None: ...


def _call_locally(call: internals.Call, implementations: Sequence[Any], arguments: Mapping[str, Any]) -> None:
    call([each for each in implementations if each.plugin_name in _LOCAL_PLUGINS])


class Executor:
    """Runs one job at a time inside the probes of the checks, and pauses whenever a tool has written to a log."""

    def __init__(
        self,
        session: pytest.Session,
        items: Sequence[pytest.Item | None],
        link: ControllerLink,
        logs: Path,
        under_tool: bool,
        inline: bool = False,
    ) -> None:
        self._session, self._config = session, session.config
        self._items = items
        self._link = link
        self._logs = LogWatch(logs)
        self._context = context.connected()
        plan = self._context.plan
        self._pid = os.getpid()
        self._shim = Shim() if plan.shim else None
        if self._shim:
            self._shim.keep_system_errors()
            self._shim.take_system_errors()  # Those of imports, which the controller reports.
        self._injecting = False
        self._earlier_threads = EarlierThreads(self._shim)
        self._counts_threads = plan.settings.toolset.finds_races
        self._checks = list(registry.requested(plan)) if under_tool else []
        self._probes = {check.name: check.probe(plan, logs) for check in self._checks}
        for probe in self._probes.values():
            if hasattr(probe, "plugin"):
                self._config.pluginmanager.register(probe.plugin)
        self._started_children = False
        self._failures_seen = session.testsfailed
        self._orphans = Orphans(self._context.spared, inline)
        self._config.pluginmanager.register(self._orphans)
        self._restorers: dict[int, Callable[[], None]] = {}
        self._reports = self._reports_so_far()
        self._teardown_errors: list[dict[str, Any]] = []
        self._libraries = -1
        self._expected: int | None = None
        self._last: pytest.Item | None = None
        self._troubled = self._paused = self._subtest_failed = False
        self.routes: dict[str, internals.Route] = {
            relay.REPORT: self._on_report,
            relay.WARNING: lambda call, implementations, arguments: link.send(relay.pack_warning(arguments)),
            relay.START: _call_locally,
            relay.FINISH: _call_locally,
        }

    def run(self, job: Job) -> Finished | Interrupted:
        item = self._items[job.index]
        self._link.send(protocol.Started(self._earlier_threads.before_test(item.nodeid if item else "")))
        if item is None:
            return Interrupted(_NOT_COLLECTED, pytest.ExitCode.USAGE_ERROR)
        self._troubled = self._paused = self._subtest_failed = False
        self._context.alone, self._context.culprits = job.alone, ()
        if job.failing:
            self._config.option.tbstyle = "native"  # The quickest. Nobody reads how the test itself fails.
        self._injecting = bool(job.failing)
        threads = self._threads_started()
        try:
            self._guard_exit(self._pid)
            self._prepare(job, item)
            if job.traced_sizes and self._shim and not self._probes:
                self._shim.tag(job.tag, job.traced_sizes)
            with self._probing(job) if self._probes and not getattr(item, "native", False) else nullcontext():
                self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._following(job, item))
            self._end_stray_fork()
            self._pause_for_findings("teardown", self._orphans.after_test(job.index, item))
        except BaseException as error:
            self._end_stray_fork()
            if isinstance(error, pytest.exit.Exception):
                return Interrupted(error.msg, error.returncode)
            return Interrupted(traceback="" if isinstance(error, KeyboardInterrupt) else traceback.format_exc())
        finally:
            self._guard_exit(0)
            self._note_libraries()
        should_fail = str(self._session.shouldfail or "")
        return Finished(
            waiting=bool(self._troubled or self._paused or self._session.shouldstop or should_fail),
            rearmed=not self._paused or (self._shim is not None and self._shim.rearm_ubsan() > 0),
            threaded=self._counts_threads and (self._threads_started() > threads or threading.active_count() > 1),
            gil=_is_gil_enabled(),  # Importing an extension can switch it on.
            culprits=self._context.culprits,
            should_stop=str(self._session.shouldstop or ""),
            should_fail="" if should_fail.startswith("stopping after") else should_fail,  # The controller counts those.
            failures_added=self.take_added_failures(),
        )

    def _following(self, job: Job, item: pytest.Item) -> pytest.Item | None:
        if job.next == protocol.SAME_TEST:
            return copy.copy(item)  # With a copy as the next test, all fixtures stay but those of function scope.
        return None if job.next is None else self._items[job.next]

    @contextmanager
    def _probing(self, job: Job) -> Iterator[None]:
        faults = getrusage(RUSAGE_CHILDREN).ru_minflt  # It grows with each child that is waited for.
        with ExitStack() as probes:
            for probe in self._probes.values():
                probes.enter_context(probe.around(job))
            yield
            self._restorers[job.index]()  # The item's instance would keep what was put on `self` reachable.
        self._started_children |= getrusage(RUSAGE_CHILDREN).ru_minflt > faults

    def take_added_failures(self) -> int:
        """How much tests and fixtures have raised `session.testsfailed` since the last call, apart from reports."""
        added, self._failures_seen = self._session.testsfailed - self._failures_seen, self._session.testsfailed
        return max(0, added)

    def before_tests(self) -> None:
        for check in self._checks:
            check.before_tests(self._context.plan)
        self._forget_logs()

    def measure(self) -> protocol.Measured:
        for name in self._probes if self._started_children else ():
            self._context.note(f"tests started child processes; the {name} does not cover those that run Python")
        measured = protocol.Measured({name: probe.measure() for name, probe in self._probes.items()})
        self._forget_logs()
        return measured

    def _forget_logs(self) -> None:
        """Moves past what a probe made the tool write, so that it is not taken for the next test's."""
        self._logs.grew()
        self._reports = self._reports_so_far()

    def finish(self) -> protocol.Stopped:
        """Tears down the fixtures that are still set up, and looks for processes that they left."""
        for probe in self._probes.values():
            probe.close()
        self._tear_down_for(None)
        self._note_libraries()
        findings = [*self._orphans.after_all(), *((-1, finding) for finding in self._context.reported)]
        self._context.reported.clear()
        return protocol.Stopped(tuple(self._teardown_errors), tuple(findings))

    def _tear_down_for(self, item: pytest.Item | None) -> None:
        if self._last is not None:
            capture = self._config.pluginmanager.get_plugin("capturemanager")
            with capture.item_capture("teardown", self._last) if capture else nullcontext():
                call = pytest.CallInfo.from_call(lambda: internals.tear_down_for(self._session, item), "teardown")
            if call.excinfo:
                report = pytest.TestReport.from_item_and_call(self._last, call)
                self._teardown_errors[:] = [*self._teardown_errors[:9], relay.pack_report(self._config, report)]

    def _prepare(self, job: Job, item: pytest.Item) -> None:
        if self._expected not in (None, job.index):
            self._tear_down_for(item)
        self._expected = job.index if job.next == protocol.SAME_TEST else job.next
        self._last = item
        if job.location:
            item.location = job.location
        if job.index in self._restorers:
            self._restorers[job.index]()
        elif job.alone or self._probes:
            self._restorers[job.index] = internals.remember_state(item)

    def _on_report(self, call: internals.Call, implementations: Sequence[Any], arguments: Mapping[str, Any]) -> None:
        self._end_stray_fork()
        report: pytest.TestReport = arguments["report"]
        if self._subtest_failed and type(report) is pytest.TestReport:
            # It is in this hook that pytest fails a test for its subtests.
            self._config.hook.pytest_report_teststatus(report=report, config=self._config)
        if report.failed:
            self._troubled = True
            self._subtest_failed |= type(report) is not pytest.TestReport
        before = self._session.testsfailed
        _call_locally(call, implementations, arguments)
        self._failures_seen += self._session.testsfailed - before
        self._link.send(protocol.Reported(relay.REPORT, relay.pack_report(self._config, report)))
        self._pause_for_findings(report.when or "call", [])

    def _pause_for_findings(self, when: str, findings: list[Finding]) -> None:
        if self._shim:
            findings = [*findings, *api_rules.broken_rules(self._shim, self._injecting)]
        logged = self._logs.grew()
        before, self._reports = self._reports, self._reports_so_far()
        if self._reports != before and not (logged := logged or self._logs.grew()):
            findings = [*findings, _LOST_REPORT]
        if findings or self._context.reported or logged:
            self._note_libraries()
            self._paused = True
            findings, self._context.reported[:] = findings + self._context.reported, []
            self._link.pause(Paused(when, tuple(findings)))

    def _reports_so_far(self) -> int:
        return self._shim.reports() if self._shim else 0

    def _end_stray_fork(self) -> None:
        """Exits in a fork that a test made and did not end, which would run the rest of the suite a second time."""
        if _getpid() != self._pid:
            os._exit(0)

    def _guard_exit(self, pid: int) -> None:
        if self._shim:
            self._shim.guard_exit(pid)

    def _threads_started(self) -> int:
        return self._shim.threads_started() if self._shim and self._counts_threads else 0

    def _note_libraries(self) -> None:
        count = self._shim.libraries_loaded() if self._shim else len(sys.modules)
        if count != self._libraries:
            self._libraries = count
            startup.note_mapped()
            for tool in self._context.plan.settings.toolset if "greenlet" in sys.modules else ():
                if tool.with_greenlet:
                    self._context.note(f"greenlet moves stacks, which {tool.label} cannot follow: {tool.with_greenlet}")
