"""The leak check under LSan, where the shim tags each block with the test that allocated it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_sanitize.monitor.shim.calls import Shim
from pytest_sanitize.run.checks.check import Lab, Measurement, in_sequence
from pytest_sanitize.run.checks.leaks.base import (
    DIED,
    DIVERGED,
    FROM_ONE_RUN,
    MANY_BLOCKS,
    LeakCheckBase,
    lost_in_first_run,
)
from pytest_sanitize.run.checks.leaks.blame import LeakBlame
from pytest_sanitize.run.checks.leaks.probe import Leak, LsanProbe
from pytest_sanitize.run.checks.results import CheckResult, Clean, CouldNotCheck, Found, Suspect
from pytest_sanitize.run.shared.classifier import Classifier
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.protocol import SAME_TEST, Job

_EVERY_SIZE = (0,)  # As the sizes to trace; see the shim's heap_blocks.c.
_FIRST_RUN = 1 << 29  # Added to the tag of a warm-up run.


class TaggedLeakCheck(LeakCheckBase):
    """Suspects the tests whose tags are on lost blocks, and blames those that lose blocks again after a warm-up."""

    def __init__(self, plan: Plan, classifier: Classifier) -> None:
        self._classifier = classifier
        self._blame = LeakBlame(plan, classifier)
        self._sizes: dict[int, set[int]] = {}  # Of the blocks that each suspect lost. Only those sizes are traced.

    @staticmethod
    def before_tests(plan: Plan) -> None:
        """Nothing: what was lost before the tests has no tag."""

    @staticmethod
    def probe(plan: Plan, logs: Path) -> LsanProbe:
        return LsanProbe(Shim(), logs)

    def screen(self, tests: Sequence[int], measurement: Measurement) -> Mapping[int, CheckResult]:
        for leak in measurement.data:
            self._sizes.setdefault(leak.tag - 1, set()).update(leak.sizes)
        tags = {leak.tag for leak in measurement.data}
        return {test: Suspect() if test + 1 in tags else Clean() for test in tests}

    def follow_up(self, suspects: Sequence[int], lab: Lab) -> Mapping[int, CheckResult]:
        results: dict[int, CheckResult] = {}
        suspects = list(suspects)
        while suspects and not (runs := lab.run(self._jobs(suspects)))[-1].finished:
            results[runs[-1].test] = DIED
            suspects.remove(runs[-1].test)
        if not suspects:
            return results
        if isinstance(measured := lab.measure(), CouldNotCheck):
            if measured.broken or len(suspects) == 1:
                return results | dict.fromkeys(suspects, measured)
            return results | {test: self.follow_up([test], lab)[test] for test in suspects}
        for test in suspects:
            leaks = self._with_stacks(test, _lost_by(test, measured), lab)
            if findings := self._blame.findings(leaks, lab.item(test)):
                results[test] = Found(findings)
            elif any(run.diverged for run in runs if run.test == test):
                results[test] = self._from_one_run(test, lab)
            else:
                many = [leak for leak in _lost_by(test + _FIRST_RUN, measured) if leak.count >= MANY_BLOCKS]
                doubt = lost_in_first_run(self._blame.findings(many, lab.item(test)), self._classifier)
                results[test] = doubt or Clean()
            if results[test] == Clean():
                self._classifier.leave_out("blocks lost once, or not by the project", None, lab.item(test).nodeid)
        return results

    def _jobs(self, tests: Sequence[int]) -> list[Job]:
        """Three runs of each test, of which only the second can fail it.

        The first warms caches and sets up fixtures of wider scope. The third displaces what the second stored, and
        tears those fixtures down.
        """
        jobs = []
        for last in in_sequence(tests):
            test, sizes = last.index, tuple(sorted(self._sizes.get(last.index, _EVERY_SIZE)))
            jobs += [
                Job(test, SAME_TEST, True, test + 1 + _FIRST_RUN, sizes),
                Job(test, SAME_TEST, True, test + 1, sizes),
                Job(test, last.next, True),
            ]
        return jobs

    def _with_stacks(self, test: int, leaks: list[Leak], lab: Lab) -> list[Leak]:
        """A test with random input leaks other sizes on each run, so it runs once more with every size traced."""
        untraced = any(leak.project_ran and self._blame.counts(leak) and not leak.frames for leak in leaks)
        if not untraced or self._sizes.pop(test, None) is None:
            return leaks
        lab.run(self._jobs([test]))
        return _lost_by(test, measured) if isinstance(measured := lab.measure(), Measurement) else leaks

    def _from_one_run(self, test: int, lab: Lab) -> CheckResult:
        """For a test that cannot be warmed up: only what it loses under the project's own frames counts."""
        (run,) = lab.run([Job(test, None, True, test + 1, _EVERY_SIZE)])
        if isinstance(measured := lab.measure(), CouldNotCheck):
            return measured if run.finished else DIED
        findings = self._blame.findings(_lost_by(test, measured), lab.item(test))
        if certain := [replace(finding, notes=(FROM_ONE_RUN,)) for finding in findings if not finding.notes]:
            return Found(certain)
        return DIVERGED if run.diverged else Clean()


def _lost_by(test: int, measurement: Measurement) -> list[Leak]:
    return [leak for leak in measurement.data if leak.tag == test + 1]
