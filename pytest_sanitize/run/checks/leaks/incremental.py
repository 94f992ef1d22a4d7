"""The leak check under Valgrind, which lists the blocks that were lost since its last check, but not by whom."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_sanitize.analysis.judge import Origin
from pytest_sanitize.model import Finding
from pytest_sanitize.run.checks.check import Lab, Measurement, in_sequence
from pytest_sanitize.run.checks.leaks.base import DIED, DIVERGED, FROM_ONE_RUN, LeakCheckBase, lost_in_first_run
from pytest_sanitize.run.checks.leaks.blame import ALLOCATOR_DEPTH
from pytest_sanitize.run.checks.leaks.probe import ValgrindProbe
from pytest_sanitize.run.checks.results import CheckResult, Clean, CouldNotCheck, Found, Suspect
from pytest_sanitize.run.shared.classifier import Classifier
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.protocol import SAME_TEST, Job


class IncrementalLeakCheck(LeakCheckBase):
    """Suspects a whole batch that lost blocks, and halves it for as long as a second run of it loses more."""

    def __init__(self, plan: Plan, classifier: Classifier) -> None:
        self._classifier = classifier

    @staticmethod
    def before_tests(plan: Plan) -> None:
        ValgrindProbe().measure()  # Later checks show only what was lost since.

    @staticmethod
    def probe(plan: Plan, logs: Path) -> ValgrindProbe:
        return ValgrindProbe()

    def screen(self, tests: Sequence[int], measurement: Measurement) -> Mapping[int, CheckResult]:
        return dict.fromkeys(tests, Suspect() if self._own(measurement) else Clean())

    def follow_up(self, suspects: Sequence[int], lab: Lab) -> Mapping[int, CheckResult]:
        if len(suspects) <= 2:
            return {test: self._alone(test, lab) for test in suspects}
        runs = lab.run(in_sequence(suspects))
        first = lab.measure()
        runs += lab.run(in_sequence(suspects), fresh=False)
        again = None if any(run.diverged for run in runs) else lab.measure()
        if isinstance(again, Measurement) and not self._own(again) and not self._first_run_doubt(first, None):
            return dict.fromkeys(suspects, Clean())
        half = len(suspects) // 2
        return {**self.follow_up(suspects[:half], lab), **self.follow_up(suspects[half:], lab)}

    def _alone(self, test: int, lab: Lab) -> CheckResult:
        """What one run of a test loses, in a worker that has just run it."""
        job = Job(test, SAME_TEST, True)
        runs = lab.run([job])
        first = lab.measure()
        runs += lab.run([job], fresh=False)
        if isinstance(again := lab.measure(), CouldNotCheck):
            return again if all(run.finished for run in runs) else DIED
        findings = self._own(again)
        if runs[-1].diverged and isinstance(first, Measurement):
            findings = [replace(finding, notes=(FROM_ONE_RUN,)) for finding in self._own(first)]
        if findings:
            return Found(findings)
        return self._first_run_doubt(first, lab.item(test).nodeid) or (DIVERGED if runs[0].diverged else Clean())

    def _first_run_doubt(self, first: Measurement | CouldNotCheck, test: str | None) -> CouldNotCheck | None:
        """Leaves out what a first run lost as one-time set-up, unless it is too much for that."""
        findings = self._own(first) if isinstance(first, Measurement) else []
        if doubt := lost_in_first_run(findings, self._classifier):
            return doubt
        for finding in findings:
            self._classifier.leave_out("blocks lost once", finding, test)
        return None

    def _own(self, measurement: Measurement) -> list[Finding]:
        own = []
        for finding in (each for each in measurement.logged if not each.process):
            if self._classifier.judge.reason_to_leave_out(finding, Origin.OTHER_PROGRAM) or _is_tracemallocs(finding):
                self._classifier.leave_out("a leak outside the project's code", finding, None)
            else:
                own.append(finding)
        return own


def _is_tracemallocs(finding: Finding) -> bool:
    """tracemalloc loses its tracebacks, and allocates them beneath whoever else allocates."""
    frames = (frame for stack in finding.stacks[:1] for frame in stack.frames[:ALLOCATOR_DEPTH])
    return any(frame.function == "traceback_new" for frame in frames)
