"""Runs many cases in one process, and still puts every finding on the case that caused it.

A batch in which nothing is found settles all its cases. Any other is run again in parts, down to single cases:
UBSan and Valgrind report a place only once in a process, and leaks are reported only at its end.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_sanitize.model import Finding, Outcome
from pytest_sanitize.native import places
from pytest_sanitize.native.execution import Execution
from pytest_sanitize.native.frameworks.protocol import Case, Transcript
from pytest_sanitize.native.rulings import Ruling, matching, skip_reason, with_output
from pytest_sanitize.native.suites import Suite
from pytest_sanitize.native.watch import end_families
from pytest_sanitize.report.phrases import counted, listed
from pytest_sanitize.run.evidence import is_fatal
from pytest_sanitize.stats.order import find_culprits

_NAME_BYTES = 60_000  # Linux refuses an argument over 128 KB, and escaping may double a name.
_PARTS = 6
_SEARCH_SECONDS = 30.0
_SHARED_CASES, _SHARED_SECONDS = 100, 0.25


@dataclass(frozen=True)
class Attempt:
    run: Execution
    transcript: Transcript


class Batches:
    def __init__(
        self,
        suite: Suite,
        attempt: Callable[[Sequence[Case]], Attempt],
        resolve: Callable[[Finding], Finding],
        ignored: Sequence[str],
        shared: bool,
    ) -> None:
        """`shared`: other workers take cases of this suite too, or the run may stop early, so little is run ahead."""
        self._suite, self._launch, self._resolve, self._ignored, self._shared = suite, attempt, resolve, ignored, shared
        self._rulings: dict[str, Ruling | None] = {}  # None: it leaves a process behind, so it runs in its own turn.
        self._reach = 1.0 if shared else math.inf
        self._background: frozenset[Hashable] | None = None
        self._unplaced: dict[Hashable, Finding] = {}
        self._told: set[Hashable] = set()

    def ruling(self, case: Case, upcoming: Iterable[Case]) -> Ruling:
        """`upcoming` are cases that may be run along with it. A ruling is used once, so a repeat really runs."""
        if case.key not in self._rulings:
            batch = [case, *self._companions(case, upcoming)]
            while len(batch) > 1 and case.key not in self._rulings:
                self._rulings |= self._settle(batch)
                batch = [member for member in batch if member.key not in self._rulings]
        return self._told_of_the_rest(self._rulings.pop(case.key, None) or self._single(case, self._attempt([case])))

    def alone(self, case: Case) -> Ruling:
        return self._told_of_the_rest(self._single(case, self._attempt([case])))

    def _told_of_the_rest(self, ruling: Ruling) -> Ruling:
        fresh = [finding for key, finding in self._unplaced.items() if key not in self._told]
        self._told.update(self._unplaced)
        return replace(ruling, findings=(*ruling.findings, *fresh)) if fresh else ruling

    def _companions(self, first: Case, upcoming: Iterable[Case]) -> Iterator[Case]:
        size, taken = len(first.key.encode()), {first.key}
        for case in upcoming:
            size += len(case.key.encode()) + 3
            if size > _NAME_BYTES or len(taken) >= self._reach:
                return
            if case.key not in self._rulings and case.key not in taken:
                taken.add(case.key)
                yield case

    def _attempt(self, cases: Sequence[Case]) -> Attempt:
        attempt = self._launch(cases)
        if self._shared:
            busy = sum(result.duration for result in attempt.transcript.finished.values())
            budget = max(_SHARED_SECONDS, attempt.run.seconds - busy)
            self._reach = max(1, min(_SHARED_CASES, 4 * self._reach, budget * len(cases) / max(busy, 1e-6)))
        return attempt

    def _findings(self, cases: Sequence[Case], attempt: Attempt) -> list[Finding]:
        """Without planned deaths, and without what the executable does even when it runs no case."""
        findings = [finding for finding in attempt.run.findings if finding.kind not in self._ignored]
        if attempt.transcript.running is not None:
            return findings
        if self._suite.framework and self._suite.framework.name == "GoogleTest":
            named = all("Death" in case.name for case in cases)
            findings = [
                finding
                for finding in findings
                if not places.may_be_planned_death(finding)
                or not (named or places.is_in_death_test(self._resolve(finding)))
            ]
        if findings and self._background is None:
            empty = self._launch([]).run
            end_families(empty.survivors)
            self._background = frozenset(map(_identity, empty.findings))
        for finding in findings:
            if _identity(finding) in (self._background or ()) and attempt.transcript.finished:
                self._set_aside(finding, f"{self._suite.name} does this even when it runs no case.")
        return [finding for finding in findings if _identity(finding) not in self._unplaced]

    def _set_aside(self, finding: Finding, why: str) -> None:
        self._unplaced.setdefault(_identity(finding), replace(finding, when="shutdown", notes=(*finding.notes, why)))

    def _objection(self, attempt: Attempt) -> str | None:
        """What is wrong with the process, beyond its findings and what the framework says of each case."""
        run, finished = attempt.run, attempt.transcript.finished.values()
        if attempt.transcript.stray:
            return attempt.transcript.stray
        if pattern := matching(self._suite.declared.expectation.fail_patterns, run.output):
            return with_output(f"the output matches the failure expression {pattern}", run.output)
        explained = any(not places.may_be_planned_death(finding) for finding in run.findings)
        explained |= any(result.outcome is Outcome.FAILED for result in finished)
        explained |= any(result.outcome is Outcome.SKIPPED for result in finished) and run.status == 4  # Catch2 3.
        if run.status and not explained and run.status != self._suite.declared.expectation.skip_status:
            return with_output(f"{self._suite.name} exited with status {run.status}", run.output)
        return None

    def _single(self, case: Case, attempt: Attempt) -> Ruling:
        run, result = attempt.run, attempt.transcript.finished.get(case.key)
        findings = tuple(self._findings([case], attempt))
        skip = None if findings else skip_reason(self._suite.declared.expectation, run)
        output = run.output if attempt.transcript.last_output is None else attempt.transcript.last_output
        ruling = Ruling(Outcome.PASSED, "", output, run.seconds, findings)
        if result is None:
            if skip:
                return replace(ruling, outcome=Outcome.SKIPPED, message=skip)
            if any(map(_kills, findings)):
                return ruling
            if attempt.transcript.running is not None and not any(map(_kills, run.findings)):
                message = f"the process exited with status {run.status} in the middle of the case"
                return replace(
                    ruling, findings=(*findings, Finding("process", "unexpected-exit", message, raw=message))
                )
            message = f"{self._suite.name} ended with status {run.status} and no result for this case"
            return replace(
                ruling, outcome=Outcome.FAILED, message=attempt.transcript.stray or with_output(message, run.output)
            )
        ruling = replace(ruling, output=result.output or output)
        if result.outcome is Outcome.FAILED:
            return replace(ruling, outcome=Outcome.FAILED, message=result.message)
        if objection := self._objection(attempt):
            return replace(ruling, outcome=Outcome.FAILED, message=objection)
        if (result.outcome is Outcome.SKIPPED or skip) and not findings:
            return replace(ruling, outcome=Outcome.SKIPPED, message=result.message or skip or "skipped")
        return ruling

    def _settle(self, cases: Sequence[Case]) -> dict[str, Ruling | None]:
        """Rulings for at least one of the cases. Those after a crash are left for another batch."""
        attempt = self._attempt(cases)
        end_families(attempt.run.survivors)
        if len(cases) == 1:
            return {cases[0].key: None if attempt.run.survivors else self._single(cases[0], attempt)}
        transcript = attempt.transcript
        findings, objection = self._findings(cases, attempt), self._objection(attempt)
        finished = [case for case in cases if case.key in transcript.finished]
        victim = next((case for case in cases if case.key == transcript.running), None)
        skipped = any(result.outcome is Outcome.SKIPPED for result in transcript.finished.values())
        unexplained_skip = not skipped and skip_reason(self._suite.declared.expectation, attempt.run)
        if len(finished) == len(cases) and not (findings or objection or unexplained_skip or attempt.run.survivors):
            return {case.key: self._accept(case, attempt) for case in cases}

        rulings: dict[str, Ruling | None] = {}
        if victim:
            # The cases before it were never checked for leaks.
            rulings |= self._settle_all(finished) | self._settle_victim(victim, attempt, finished)
        else:
            size = math.ceil(len(cases) / _PARTS)
            for start in range(0, len(cases), size):
                rulings |= self._settle_all(cases[start : start + size])
        if not self._suite.isolated:
            rulings |= {case.key: _as_first_run(rulings[case.key], case, transcript) for case in finished}
        self._place_lost(findings, rulings, finished)
        if objection and not victim and all(not it or it.outcome is not Outcome.FAILED for it in rulings.values()):
            message = f"after {len(cases)} cases in one process, and after none of them alone:\n{objection}"
            last = rulings[cases[-1].key] or Ruling(Outcome.FAILED)
            if not self._suite.isolated:
                rulings[cases[-1].key] = replace(last, outcome=Outcome.FAILED, message=message)
        return rulings

    def _settle_all(self, cases: Sequence[Case]) -> dict[str, Ruling | None]:
        rulings: dict[str, Ruling | None] = {}
        while rest := [case for case in cases if case.key not in rulings]:
            rulings |= self._settle(rest)
        return rulings

    def _accept(self, case: Case, attempt: Attempt) -> Ruling | None:
        result = attempt.transcript.finished[case.key]
        if result.outcome is Outcome.FAILED and (self._suite.isolated or self._shared):
            return None  # Company that the project never gives it may be to blame.
        return Ruling(result.outcome, result.message, result.output, result.duration)

    def _settle_victim(self, victim: Case, attempt: Attempt, predecessors: Sequence[Case]) -> dict[str, Ruling | None]:
        ending = list(filter(_kills, attempt.run.findings))
        if attempt.run.timed_out and not self._suite.isolated:  # Waiting for it again would tell no more.
            return {
                victim.key: self._single(victim, replace(attempt, run=replace(attempt.run, findings=tuple(ending))))
            }
        if not predecessors and not attempt.run.survivors:
            return {victim.key: self._single(victim, attempt)}
        again = self._settle([victim])[victim.key]
        if again is None or again.findings or attempt.run.timed_out:
            return {victim.key: again}
        culprits = self._culprits(victim, predecessors)
        if culprits and self._suite.isolated:  # The project never runs them together.
            return {victim.key: again}
        crashed = self._single(victim, replace(attempt, run=replace(attempt.run, findings=tuple(ending))))
        others = listed([case.name for case in culprits], 5) or counted(len(predecessors), "other case")
        note = f"This happened after {others} in one process, and not when the case ran alone."
        findings = tuple(replace(finding, notes=(*finding.notes, note)) for finding in crashed.findings)
        return {victim.key: replace(crashed, findings=findings, after=tuple(case.key for case in culprits))}

    def _culprits(self, victim: Case, predecessors: Sequence[Case]) -> Sequence[Case]:
        """The case that crashes is often not the one that did the damage."""

        def crashes_after(cases: Sequence[Case]) -> bool:
            attempt = self._launch([*cases, victim])
            end_families(attempt.run.survivors)
            return attempt.transcript.running == victim.key

        deadline = time.monotonic() + _SEARCH_SECONDS
        return find_culprits(predecessors, crashes_after, lambda: time.monotonic() < deadline) or ()

    def _place_lost(self, findings: Sequence[Finding], rulings: dict[str, Ruling | None], ran: Sequence[Case]) -> None:
        """A rare race, or a leak that takes two cases, may not come back in any part. It still counts."""
        kept = [*self._unplaced.values(), *(found for it in rulings.values() if it for found in it.findings)]
        again = set(map(_place, kept))
        for finding in findings:
            # A crash that was blamed on a case may well look different alone.
            if _place(finding) in again or (_kills(finding) and len(ran) < len(rulings)):
                continue
            if self._suite.isolated and finding.kind == "memory-leak":  # One case overwrote what another kept.
                continue
            note = f"Seen when {len(ran)} cases of {self._suite.name} shared a process, and not when they were parted."
            case = places.case_in_stacks(self._resolve(finding), self._suite.cases)
            if case and (ruling := rulings.get(case.key)):
                noted = replace(finding, notes=(*finding.notes, note))
                rulings[case.key] = replace(ruling, findings=(*ruling.findings, noted))
            else:
                self._set_aside(finding, note)


def _as_first_run(ruling: Ruling | None, case: Case, transcript: Transcript) -> Ruling | None:
    """An assertion that failed among the other cases has failed, whatever it does without them."""
    result = transcript.finished[case.key]
    if ruling and result.outcome is Outcome.FAILED:
        return replace(ruling, outcome=result.outcome, message=result.message)
    return ruling


def _kills(finding: Finding) -> bool:
    """Behind a wrapper, the executable is itself a descendant."""
    return is_fatal(replace(finding, process=""))


def _identity(finding: Finding) -> Hashable:
    return finding.kind, tuple(stack.frames for stack in finding.stacks)


def _place(finding: Finding) -> Hashable:
    return finding.kind, tuple(stack.frames[:2] for stack in finding.stacks[:1])
