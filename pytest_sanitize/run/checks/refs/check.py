"""The controller's half of the reference check: it narrows a drift down to a test, and has that test traced."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import chain, dropwhile
from pathlib import Path
from typing import ClassVar

from pytest_sanitize.monitor import startup
from pytest_sanitize.run.checks.check import Lab, Measurement, in_sequence
from pytest_sanitize.run.checks.refs.blame import REFERENCE_LEAK, REFERENCE_UNDERFLOW, ReferenceBlame
from pytest_sanitize.run.checks.refs.probe import AUDIT, COUNT, FIRST, JOIN, TRACE, ReferenceProbe, Stretch, Subject
from pytest_sanitize.run.checks.results import CheckResult, Clean, CouldNotCheck, Found, Suspect
from pytest_sanitize.run.shared import context
from pytest_sanitize.run.shared.classifier import Classifier
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.protocol import SAME_TEST, Job
from pytest_sanitize.system import debug_log

_DIED = CouldNotCheck("counts may have drifted, and its process ended or hung when it was run again to make sure")
_DIVERGED = CouldNotCheck("counts may have drifted, and it does not pass when it is run again to make sure")
_PARTS, _FEW = 8, 32  # Suspects are divided into this many groups, unless they are so few that each can be its own.
_log = debug_log.get_logger(__name__)


class ReferenceCheck:
    """Suspects the tests of a stretch in which a count drifted, and blames those in whose every run it drifts again."""

    name: ClassVar[str] = "reference check"
    kinds: ClassVar[tuple[str, ...]] = (REFERENCE_LEAK, REFERENCE_UNDERFLOW)

    def __init__(self, plan: Plan, classifier: Classifier) -> None:
        self._classifier = classifier
        self._blame = ReferenceBlame(plan.settings.toolset.counts_references[0].value, classifier)
        self._found: set[int] = set()
        self._had_underflow: set[int] = set()  # In the stretch that it was screened in.
        self._after_free: set[int] = set()  # It failed in a worker that had freed an object too early.
        self._frees: dict[int, int] = {}  # By test, the address of the type of an object that it frees too early.

    @staticmethod
    def before_tests(plan: Plan) -> None:
        """Nothing: each worker takes its own first census."""

    @staticmethod
    def probe(plan: Plan, logs: Path) -> ReferenceProbe:
        assert startup.reference_module and startup.free_list_module
        return ReferenceProbe(startup.reference_module, startup.free_list_module)

    def screen(self, tests: Sequence[int], measurement: Measurement) -> Mapping[int, CheckResult]:
        stretches = measurement.data.stretches
        results: dict[int, CheckResult] = {test: Clean() for stretch in stretches for test in stretch.tests}
        if any(len(each.reached_project) > 1 for each in stretches):
            context.connected().note(
                "quick tests shared a count of references, in which opposite mistakes on one object would cancel;"
                " --sanitize-isolation=test counts each alone"
            )
        for stretch in (each for each in stretches if each.drifts):
            underflow = any(drift.references < 0 for drift in stretch.drifts)
            results |= dict.fromkeys(stretch.reached_project, Suspect(spoiled_worker=underflow))
            self._had_underflow.update(stretch.reached_project if underflow else ())
        later = dropwhile(lambda each: not each.freed, stretches)
        failed = {test for stretch in later for test in stretch.tests if test in measurement.failed}
        self._after_free |= failed
        return results | dict.fromkeys(failed, Suspect(spoiled_worker=True))

    def follow_up(self, suspects: Sequence[int], lab: Lab) -> Mapping[int, CheckResult]:
        only_first: dict[int, CheckResult] = {}
        results = {} if self._found.issuperset(suspects) else self._clear(suspects, lab, only_first)
        fresh = True
        for test in (each for each in suspects if each not in results):
            results[test] = self._examine_free(test, lab) or self._examine(test, lab, fresh or test in self._frees)
            fresh = isinstance(results[test], CouldNotCheck) or test in self._frees
        self._found.update(test for test in suspects if isinstance(results[test], Found))
        for test in self._after_free.intersection(suspects) if self._found & self._had_underflow else ():
            results[test] = Clean(was_harmed=True) if isinstance(results[test], Clean) else results[test]
        return results | {test: doubt for test, doubt in only_first.items() if isinstance(results[test], Clean)}

    def _clear(self, suspects: Sequence[int], lab: Lab, only_first: dict[int, CheckResult]) -> dict[int, CheckResult]:
        """Runs ever smaller groups. Leaves out of its results the tests that drift alone, after a warm-up.

        `only_first` gets the tests whose first run drifted, and had the project's code do what the second did not.
        """
        results: dict[int, CheckResult] = {}
        first_runs: dict[int, Stretch] = {}
        groups = dict.fromkeys(self._divided(suspects), 0)  # With the number of rounds in a row that had no drift.
        is_warm = False
        while groups:
            firsts, jobs = {group[0] for group in groups}, in_sequence([test for group in groups for test in group])
            runs = lab.run([replace(job, step=COUNT if job.index in firsts else JOIN) for job in jobs], not is_warm)
            balanced = {test for group in groups if groups[group] for test in group}
            results |= {run.test: Clean() if run.test in balanced else _DIVERGED for run in runs if run.diverged}
            if not runs[-1].finished:
                results[runs[-1].test] = _DIED
                groups, is_warm = {rest: 0 for group in groups if (rest := _without(group, results))}, False
                continue
            if isinstance(measured := lab.measure(), CouldNotCheck):
                return results  # Each of the others is examined alone.
            drifting = {test: each for each in measured.data.stretches if each.drifts for test in each.reached_project}
            if freed := {test: each.freed.type_address for test, each in drifting.items() if each.freed}:
                self._frees |= {group[0]: freed[group[0]] for group in groups if len(group) == 1 and group[0] in freed}
                left = filter(None, (_without(group, {*results, *self._frees}) for group in groups))
                parts = ([each] if freed.keys().isdisjoint(each) else self._divided(each) for each in left)
                groups, is_warm, first_runs = dict.fromkeys(chain(*parts), 0), False, {}  # That worker is damaged.
                continue
            digests = {test: it for each in measured.data.stretches for test, it in each.reached_project.items()}
            for test, first in first_runs.items():
                if first.example and first.reached_project[test] != digests.get(test):
                    only_first[test] = CouldNotCheck(
                        f"in its first run the references to {first.example}, and later runs do not repeat its calls"
                    )
            first_runs = {} if is_warm else drifting
            before, groups = groups, {}
            for group, quiet in before.items():
                rest = _without(group, results)
                is_quiet = drifting.keys().isdisjoint(group)
                if is_quiet and quiet:
                    results |= dict.fromkeys(rest, Clean())
                elif rest and (is_quiet or not is_warm):
                    groups[rest] = is_quiet
                elif len(group) > 1:
                    groups |= dict.fromkeys(self._divided(rest), 0)
            is_warm = True
        return results

    def _examine_free(self, test: int, lab: Lab) -> Found | None:
        """Traces a test that frees an object too early, in its first run, since a second would use that object."""
        if test in self._frees and lab.run([Job(test, None, True, step=f"{FIRST}{self._frees[test]}")])[-1].finished:
            measured = lab.measure()
            for subject in measured.data.subjects if isinstance(measured, Measurement) else ():
                return Found(self._blame.findings(subject) or [self._blame.without_line(subject)])
        return None

    def _examine(self, test: int, lab: Lab, fresh: bool) -> CheckResult:
        """Traces a test, twice if need be.

        If nothing drifts while it keeps its fixtures of wider scope, each run then sets them up anew. If the result is
        in doubt, more runs may settle it: a pointer that the interpreter caches hides one reference, once.
        """
        following: int | None = SAME_TEST
        result: CheckResult = Clean()
        for _ in range(2):
            runs = lab.run([Job(test, following, True, step=step) for step in (JOIN, COUNT, TRACE, AUDIT)], fresh)
            if not runs[-1].finished:
                return _DIED
            if isinstance(measured := lab.measure(), CouldNotCheck):
                return measured
            if any(run.diverged for run in runs):
                return _DIVERGED
            if subjects := measured.data.subjects:
                result = self._judged(subjects, lab.item(test).nodeid)
            if subjects and not isinstance(result, CouldNotCheck):
                break
            following, fresh = SAME_TEST if subjects else None, False
        return result

    def _judged(self, subjects: Sequence[Subject], test: str) -> CheckResult:
        _log.debug("in %s, these drifted: %s", test, [(each.description, each.drifts) for each in subjects[:10]])
        steady = [each for each in subjects if min(each.drifts) > 0 or max(each.drifts) < 0]
        findings = {finding.stacks[:2]: finding for each in reversed(steady) for finding in self._blame.findings(each)}
        if findings:
            return Found(list(findings.values()))
        for subject in (each for each in (*steady, *subjects) if each.touched or each.deallocator):
            why = "no call of the project's code explains it" if subject in steady else "that is erratic"
            moves = ", ".join(f"{each:+,}" for each in subject.drifts)
            return CouldNotCheck(f"in three runs the references to {subject.description} drifted by {moves}; {why}")
        self._classifier.leave_out("a count that drifts outside the project's code", None, test)
        return Clean()

    def _divided(self, tests: Sequence[int]) -> list[tuple[int, ...]]:
        """Keeps the tests that may lose references apart from the others, whose surplus would make up for it."""
        size = 1 if len(tests) <= _FEW else -(-len(tests) // _PARTS)
        kinds = ([test for test in tests if (test in self._had_underflow) is kind] for kind in (False, True))
        return [tuple(each[start : start + size]) for each in kinds for start in range(0, len(each), size)]


def _without(group: Sequence[int], done: Container[int]) -> tuple[int, ...]:
    return tuple(test for test in group if test not in done)
