"""Applies the requested checks to tests: screens each batch, follows up the suspects, and notes what went unchecked."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pytest

from pytest_sanitize.model import Finding
from pytest_sanitize.run.checks import registry
from pytest_sanitize.run.checks.check import PROBE_LOG, Check, ExtraRun, InjectingCheck, Measurement, in_sequence
from pytest_sanitize.run.checks.results import CheckResult, Clean, CouldNotCheck, Found, Suspect
from pytest_sanitize.run.controller.attempt import Attempt
from pytest_sanitize.run.controller.extra_runs.reruns import Reruns
from pytest_sanitize.run.controller.recorder import FindingRecorder
from pytest_sanitize.run.controller.test_runs import TestRuns
from pytest_sanitize.run.controller.workers.supervisor import WorkerKind, WorkerSupervisor
from pytest_sanitize.run.shared import context, markers
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.protocol import Job, Stop
from pytest_sanitize.run.shared.records import Problem
from pytest_sanitize.system import debug_log

_BATCH_SECONDS = 3.0  # A batch lasts at least this long...
_BATCH_TO_MEASURING_RATIO = 25  # ...and at least so many times as long as the last measurement took.
_TIME_LIMIT_FACTOR = 100  # For an extra run, against the longest test so far. A follow-up may trace every allocation.
_WORKER_DIED = CouldNotCheck("its process ended or hung during the check")
_DIVERGED = CouldNotCheck("its process ended before the check, and it did not pass when it was run again")
_log = debug_log.get_logger(__name__)


class Checker:
    """Runs every `Check` for the driver, which knows none of them."""

    def __init__(self, plan: Plan, workers: WorkerSupervisor, recorder: FindingRecorder, reruns: Reruns) -> None:
        self._settings, self.workers, self._recorder, self._reruns = plan.settings, workers, recorder, reruns
        self._checks = [check(plan, recorder.classifier) for check in registry.requested(plan)]
        self._names = [check.name for check in self._checks]
        self._injecting = next((check.name for check in self._checks if isinstance(check, InjectingCheck)), None)
        self._unmeasured: set[int] = set()
        self._suspects: dict[str, set[int]] = {name: set() for name in self._names}
        self._duplicates: dict[int, set[str]] = {}  # Fingerprints, by test.
        self._next_measurement = 0.0  # Set by the first run, since a worker may take long to start.

    @property
    def due(self) -> bool:
        return bool(self._unmeasured) and time.monotonic() > self._next_measurement

    def applies_to(self, item: pytest.Item) -> bool:
        """Whether the checks must measure this test. A native test is a process, which the tools check at its exit."""
        return bool(self._checks) and not getattr(item, "native", False)

    def note_run(self, test: TestRuns, attempt: Attempt) -> bool:
        """Takes note of a run. Returns whether its worker must be measured before the test is published."""
        if not self.applies_to(test.item):
            test.checked.update(self._names)
            if self._injecting and not (attempt.failed or attempt.skipped):
                self._suspects[self._injecting].add(test.index)  # Its follow-up starts executables itself.
                return True
        elif attempt.finished is None:
            test.unchecked |= dict.fromkeys(self._names, "it ended its process")
        elif any(report.when == "call" for report in attempt.reports) or not attempt.skipped:
            self._unmeasured.add(test.index)
            self._next_measurement = self._next_measurement or time.monotonic() + _BATCH_SECONDS
            return True
        return False

    def give_up(self, test: TestRuns) -> None:
        """Marks the checks that a test still awaits as not made."""
        for name, suspects in self._suspects.items():
            if test.index in suspects or test.index in self._unmeasured:
                test.unchecked.setdefault(name, "the run ended first")

    def screen(self, tests: Sequence[TestRuns]) -> list[int]:
        """Measures the current worker for its batch. Returns the tests that need a follow-up."""
        began = time.monotonic()
        if (batch := [test for test in tests if self.applies_to(test.item)]) and (measured := self.measure()):
            self._unmeasured.difference_update(test.index for test in batch)
            for check in self._checks:
                self._screen(check, batch, measured[check.name])
        now = time.monotonic()
        self._next_measurement = now + max(_BATCH_SECONDS, _BATCH_TO_MEASURING_RATIO * (now - began))
        pending = self._unmeasured.union(*self._suspects.values())
        return [test.index for test in tests if test.index in pending]

    def follow_up(self, tests: Sequence[TestRuns]) -> None:
        """Gives each of these tests its final result from every check."""
        self._measure_again([test for test in tests if test.index in self._unmeasured])
        self._follow_up([check for check in self._checks if not isinstance(check, InjectingCheck)], tests)
        self._follow_up([check for check in self._checks if isinstance(check, InjectingCheck)], tests)
        self.workers.retire(Stop(finalize=False))

    def finish(self) -> None:
        """Makes the checks that belong to no test."""
        for check in self._checks:
            if isinstance(check, InjectingCheck):
                check.try_imports()

    def check_failure(self, test: TestRuns, failing: tuple[int, ...]) -> list[Finding]:
        """What the other checks find in the current worker's run of a test, if that allocation fails in each run.

        The findings are symbolized. They include a crash of the checks on the objects that the failure left behind.
        """
        others = [check for check in self._checks if not isinstance(check, InjectingCheck)]
        with self._recorder.diverting() as crashes:
            measured = self.measure() if others else None
            results = (
                {} if crashes else {each.name: self._on_error_path(each, test, failing, measured) for each in others}
            )
        for name, result in results.items():
            if isinstance(result, CouldNotCheck):
                test.unchecked.setdefault(f"{name} of an error path", result.reason)
        found = (finding for each in results.values() if isinstance(each, Found) for finding in each.findings)
        located = [self._located(finding, test) for finding in found]
        known = self._said_better(located) | test.findings.keys()
        return [finding for finding in (*crashes, *located) if finding.fingerprint not in known]

    def _on_error_path(
        self,
        check: Check,
        test: TestRuns,
        failing: tuple[int, ...],
        measured: Mapping[str, Measurement | CouldNotCheck] | None,
    ) -> CheckResult:
        own = measured[check.name] if measured else _WORKER_DIED
        result = check.screen([test.index], own)[test.index] if isinstance(own, Measurement) else own
        if isinstance(result, Suspect):
            return check.follow_up([test.index], _FailingLab(self, check, test, failing))[test.index]
        return result

    def measure(self) -> Mapping[str, Measurement | CouldNotCheck] | None:
        """None if there is no worker, or it did not survive."""
        if (measured := self.workers.measure()) is None:
            return None
        data, logged = measured
        kinds = {kind for check in self._checks for kind in check.kinds}
        self._recorder.of_no_test((finding for finding in logged if finding.kind not in kinds), "shutdown")
        return {
            check.name: value
            if isinstance(value := data[check.name], CouldNotCheck)
            else Measurement(value, [finding for finding in logged if finding.kind in check.kinds])
            for check in self._checks
        }

    def _follow_up(self, checks: Sequence[Check], tests: Sequence[TestRuns]) -> None:
        """Records no result before all these checks have theirs, since two may have found the same defect."""
        outcomes = []
        for check in checks:
            if suspects := [test for test in tests if test.index in self._suspects[check.name]]:
                if injects := isinstance(check, InjectingCheck):
                    self.workers.retire(Stop(finalize=False))
                results = check.follow_up([test.index for test in suspects], _Lab(self, check, suspects))
                outcomes.append((check, suspects, results))
                if injects:
                    self.workers.discard()
        for test in tests if len(outcomes) > 1 else ():
            found = [each for _, _, results in outcomes if isinstance(each := results.get(test.index), Found)]
            located = [self._located(finding, test) for each in found for finding in each.findings]
            self._duplicates[test.index] = self._said_better(located)
        for check, suspects, results in outcomes:
            kept = {test.index: self._distinct(results[test.index], test) for test in suspects if test.index in results}
            self._suspects[check.name].difference_update(test.index for test in suspects)
            self._record_results(check, suspects, kept)
            for test in () if isinstance(check, InjectingCheck) else suspects:
                if isinstance(kept.get(test.index), Found):
                    self._seek_verdict(check, test)
                elif kept.get(test.index) == Clean(was_harmed=True) and not test.findings:
                    for attempt in self.workers.run_extra(in_sequence([test.index]), WorkerKind.USUAL):
                        test.restart()
                        test.add(attempt)

    def _said_better(self, located: Sequence[Finding]) -> set[str]:
        from pytest_sanitize.run.checks.overlap import duplicates

        return duplicates(located, self._settings.ignore)

    def _located(self, finding: Finding, test: TestRuns) -> Finding:
        return self._recorder.classifier.resolver.resolve(finding, test.item.nodeid)

    def _distinct(self, result: CheckResult, test: TestRuns) -> CheckResult:
        """The result without the findings that another check has said better."""
        if not (isinstance(result, Found) and (dropped := self._duplicates.get(test.index))):
            return result
        kept = [each for each in result.findings if self._located(each, test).fingerprint not in dropped]
        return Found(kept) if kept else Clean()

    def _screen(self, check: Check, tests: Sequence[TestRuns], measured: Measurement | CouldNotCheck) -> None:
        indices = [test.index for test in tests]
        failed = {test.index for test in tests if test.failures}
        if isinstance(measured, CouldNotCheck):
            self._record_results(check, tests, dict.fromkeys(indices, measured))
        else:
            self._record_results(check, tests, results := check.screen(indices, replace(measured, failed=failed)))
            if Suspect(spoiled_worker=True) in results.values():
                self.workers.retire(Stop(finalize=True))

    def _record_results(self, check: Check, tests: Sequence[TestRuns], results: Mapping[int, CheckResult]) -> None:
        for test in tests:
            result = results.get(test.index, CouldNotCheck("the check gave no result"))
            _log.debug("%s of %s: %s", check.name, test.item.nodeid, type(result).__name__)
            if isinstance(result, Suspect):
                self._suspects[check.name].add(test.index)
            elif isinstance(result, CouldNotCheck):
                test.unchecked.setdefault(check.name, result.reason)
                if result.broken:
                    context.connected().records.add(Problem(f"the {check.name} does not work: {result.reason}"))
            else:
                test.checked.add(check.name)
            if isinstance(result, Found) and isinstance(check, InjectingCheck):
                attempt = Attempt(test.item, fresh=True)  # It is no run of the test, and counts toward no rate.
                self._recorder.add(attempt, "call", result.findings)
                test.findings |= {finding.fingerprint: finding for finding in attempt.findings}
            elif isinstance(result, Found):
                attempt = test.restart()  # A batch cannot tell which repeat was at fault, so counting starts again.
                self._recorder.add(attempt, "call", result.findings)
                test.add(attempt)

    def _measure_again(self, tests: Sequence[TestRuns]) -> None:
        """Reruns and measures tests whose worker died first. A test that kills a worker even alone stays unchecked."""
        groups = [tests] if tests else []
        while groups:
            group = groups.pop()
            runs = _Lab(self, self._checks[0], group).run(in_sequence([test.index for test in group]))
            self.screen(group)
            if group[0].index not in self._unmeasured:
                for test in (test for test, run in zip(group, runs, strict=True) if run.diverged):
                    test.unchecked |= dict.fromkeys(self._names, _DIVERGED.reason)
            elif runs[-1].finished and (broken := self._measure_empty_worker()):
                for check in self._checks:
                    self._screen(check, [test for test in tests if test.index in self._unmeasured], broken)
                self._unmeasured.difference_update(test.index for test in tests)
                return
            elif len(group) == 1:
                self._unmeasured.remove(group[0].index)
                group[0].unchecked |= dict.fromkeys(self._names, _WORKER_DIED.reason)
            elif runs[-1].finished:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:
                groups += filter(None, [group[len(runs) :], group[len(runs) - 1 : len(runs)], group[: len(runs) - 1]])

    def _measure_empty_worker(self) -> CouldNotCheck | None:
        """Returns why the checks are broken if measuring kills a worker that ran no test, as it does without ptrace."""
        self.workers.run_extra((), WorkerKind.USUAL)
        if self.measure() is not None:
            return None
        logs = sorted(self._recorder.log_reader.logs.glob(f"{PROBE_LOG}*"))
        said = " ".join(logs[-1].read_text(errors="replace")[-400:].split()) if logs else "nothing"
        cause = f"it ends even a worker that has run no test, and the tool said: {said}"
        remedy = "if that is about ptrace, allow it (docker run --cap-add SYS_PTRACE) or use --sanitize=valgrind"
        return CouldNotCheck(f"{cause}\n  remedy: {remedy}", broken=True)

    def _seek_verdict(self, check: Check, test: TestRuns) -> None:
        """Repeats a check that failed a test, to tell whether the test is flaky or broken."""
        rerun = partial(self._rerun, check, test)
        repeat = markers.repeat_of(test.item, self._settings)
        if repeat and repeat.count:
            for _ in range(repeat.count - 1 if self.workers.isolated else 0):
                test.add(rerun())
        elif self._reruns.wanted(test):
            self._reruns.run(test, rerun=rerun)

    def _rerun(self, check: Check, test: TestRuns) -> Attempt:
        """Makes the follow-up once more, and returns its first run of the test with what the check found."""
        lab = _Lab(self, check, [test])
        result = self._distinct(check.follow_up([test.index], lab).get(test.index, Clean()), test)
        if isinstance(result, Found):
            self._recorder.add(lab.attempts[0], "call", result.findings)
        lab.attempts[0].abandoned |= isinstance(result, CouldNotCheck) and not lab.attempts[0].failed
        return lab.attempts[0]


class _Lab:
    """Lets one check run its suspects again and measure their worker. It implements `Lab`."""

    def __init__(self, checker: Checker, check: Check, tests: Sequence[TestRuns]) -> None:
        self.attempts: list[Attempt] = []
        self._checker, self._name = checker, check.name
        self._tests = {test.index: test for test in tests}

    def item(self, test: int) -> pytest.Item:
        return self._tests[test].item

    def run(self, jobs: Sequence[Job], fresh: bool = True) -> list[ExtraRun]:
        attempts = self._checker.workers.run_extra(jobs, WorkerKind.USUAL if fresh else None, _TIME_LIMIT_FACTOR)
        self.attempts = self.attempts or attempts
        runs = []
        for job, attempt in zip(jobs, attempts, strict=False):
            test = self._tests[job.index]
            diverged = test.shown is not None and _diverged(attempt, test.shown)
            runs.append(ExtraRun(job.index, attempt.finished is not None, diverged))
            # A defect counts even if only an extra run reaches it. A timeout does not, since tracing is slow.
            new = (each for each in attempt.findings if each.fails and each.fingerprint not in test.findings)
            if any(finding.kind != "timeout" for finding in new):
                test.add(attempt)
                test.notes.append(f"this happened when the test was run again for the {self._name}")
        return runs

    def measure(self) -> Measurement | CouldNotCheck:
        measured = self._checker.measure()
        return _WORKER_DIED if measured is None else measured[self._name]

    def run_apart(self, job: Job, seconds: float) -> tuple[Sequence[Finding], bool] | None:
        attempt = self._checker.workers.run_apart(job, seconds)
        if attempt is None:
            return None
        return attempt.findings, attempt.finished is not None and not any(each.failed for each in attempt.reports)

    def make_other_checks(self, test: int, failing: tuple[int, ...]) -> Sequence[Finding]:
        return self._checker.check_failure(self._tests[test], failing)


class _FailingLab(_Lab):
    """A `Lab` in which one allocation fails in every run. The test is then expected to fail."""

    def __init__(self, checker: Checker, check: Check, test: TestRuns, failing: tuple[int, ...]) -> None:
        super().__init__(checker, check, [test])
        self._failing = failing

    def run(self, jobs: Sequence[Job], fresh: bool = True) -> list[ExtraRun]:
        workers, jobs = self._checker.workers, [replace(job, failing=self._failing) for job in jobs]
        if fresh:
            workers.discard()
        attempts = workers.run_extra(jobs, WorkerKind.USUAL if fresh else None, _TIME_LIMIT_FACTOR)
        return [ExtraRun(job.index, bool(each.finished), False) for job, each in zip(jobs, attempts, strict=False)]


def _diverged(again: Attempt, first: Attempt) -> bool:
    """Whether a test that pytest did not fail at first has now died, failed or been skipped."""
    stopped = again.finished is None or (again.skipped and not first.skipped)
    return not any(each.failed for each in first.reports) and (stopped or any(each.failed for each in again.reports))
