"""Assembles a pytest run's report from its results and its records, for the Judge to decide on."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest import ExitCode

from pytest_sanitize.analysis import judge
from pytest_sanitize.analysis.symbols.grouping import group
from pytest_sanitize.instrument.compilers.for_tests import CompilersForTests
from pytest_sanitize.model import Finding, Injection, Outcome, Report, Run, TestResult, Waiver
from pytest_sanitize.monitor import unchecked_forks
from pytest_sanitize.run.shared import extension_notes, loaded_code, outsiders, records
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.records import ResultPayload, RunRecords
from pytest_sanitize.tools.registry import ToolSet
from pytest_sanitize.wording import listed

_LEFT_OUT_LIMIT = 200
_AS_PRINTED = "give the line as a finding's `again:` command does; it moves when the file is edited"
_RAN_TO_THE_END = (ExitCode.OK, ExitCode.TESTS_FAILED, ExitCode.NO_TESTS_COLLECTED)


def assemble(
    plan: Plan, log: RunRecords, received: Sequence[ResultPayload], selected: Sequence[str], status: int, waiver: str
) -> Report:
    """`received` are the results that arrived through pytest's reports, and `status` is pytest's own."""
    log.refresh()
    payloads = [*received, *_lost(log.of(ResultPayload), received)]
    missing = Counter(selected) - Counter(payload.result.nodeid for payload in payloads)
    ended = len(log.of(records.SessionEnded)) == len(log.of(records.SessionStarted))
    code = loaded_code.examine(plan)
    run = replace(
        plan.run,
        complete=ended and not missing and status in _RAN_TO_THE_END,
        binaries=code.binaries,
        status=status,
        waiver=str(waiver or (Waiver.NARROWED if log.of(records.Narrowed) else "")),
        selected=len(selected),
        selection=next((each.digest for each in log.of(records.Collected)), ""),
        duration=time.time() - plan.run.started,
        notes=tuple(dict.fromkeys((*plan.run.notes, *_notes(plan, log)))),
        problems=tuple(
            dict.fromkeys([*(each.text for each in log.of(records.Problem)), *extension_notes.problems(plan)])
        ),
        failures=tuple(dict.fromkeys(each.text for each in log.of(records.Failure))),
    )
    run = _with_injection(run, plan, log) if plan.settings.inject else run
    if plan.settings.coverage:
        from pytest_sanitize.analysis.coverage.lines import measure

        run = replace(run, coverage=measure(plan.rootdir, plan.instrumented, plan.directory))
    # A run without results is no pass for that reason, and a complaint about its proof would only distract.
    run = judge.with_proof(run, code.why_none, code.doubts, code.unused) if payloads else run
    unattributed = group(each.finding for each in log.of(records.Unattributed))
    not_run = (
        TestResult(run.name, each, Outcome.SKIPPED, message="not run", finished=False) for each in missing.elements()
    )
    results = _numbered([*_results(run, payloads, unattributed), *not_run])
    findings = group([*(finding for payload in payloads for finding in payload.findings), *unattributed])
    return Report((run,), tuple(results), tuple(findings))


def _with_injection(run: Run, plan: Plan, log: RunRecords) -> Run:
    calls, trials = {each.call: each.name for each in log.of(records.SiteReached)}, log.of(records.SiteTried)
    reached, failed = set(calls.values()), {each.name for each in trials if each.failed}
    untried = {calls[call] for call in calls.keys() - {each.call for each in trials}} - failed
    tried = reached - untried
    left_out = {each.name for each in trials if each.reported} - failed - untried
    notes, problems = [], []
    if run.complete and untried:
        notes.append(f"not tried, since no passing test reaches it when it runs alone: {listed(sorted(untried), 4)}")
    if plan.settings.inject_at and not reached:
        problems.append(f"no test reached an allocation at {plan.settings.inject_at}\n  remedy: {_AS_PRINTED}")
    elif reached and not trials:
        problems.append("no allocation could be made to fail\n  remedy: make the tests pass, each by itself")
    elif not reached:
        notes.append("warning: the tests reached no allocation in the project's code, so none was made to fail")
    problems = problems if run.complete and run.waiver != Waiver.LISTING and not plan.settings.wrap else []
    injection = Injection(len(reached), len(tried), len(failed), len(left_out), plan.settings.inject_at)
    return replace(run, injection=injection, notes=(*run.notes, *notes), problems=(*run.problems, *problems))


def _lost(recorded: Sequence[ResultPayload], received: Sequence[ResultPayload]) -> Iterator[ResultPayload]:
    """The recorded results that never arrived. The id alone would not tell them: another test may have the same."""

    def identity(payload: ResultPayload) -> tuple[str, Outcome, float]:
        return payload.result.nodeid, payload.result.outcome, payload.result.duration

    arrived = Counter(map(identity, received if recorded else ()))
    for payload in recorded:
        arrived[identity(payload)] -= 1
        if arrived[identity(payload)] < 0:
            yield payload


def _results(run: Run, payloads: Sequence[ResultPayload], unattributed: Sequence[Finding]) -> Iterator[TestResult]:
    is_trusted = judge.trust_in(run)
    for payload in payloads:
        result = payload.result
        if payload.history and is_trusted(result):
            result = replace(result, notes=(*result.notes, *payload.history))
        # A finding that came late may still know its test.
        if late := [finding.fingerprint for finding in unattributed if result.nodeid in finding.tests]:
            result = replace(result, findings=(*result.findings, *late))
        yield result


def _numbered(results: Sequence[TestResult]) -> Iterator[TestResult]:
    """Tells tests with one id apart. pytest counts each, with --keep-duplicates, --dist=each or a plugin's own ids."""
    seen: Counter[str] = Counter()
    for result in results:
        yield replace(result, occurrence=seen[result.nodeid]) if result.nodeid in seen else result
        seen[result.nodeid] += 1


def _notes(plan: Plan, log: RunRecords) -> Iterator[str]:
    yield from (note.text for note in log.of(records.Note))
    yield from loaded_code.opened_libraries_note(plan)
    yield from extension_notes.notes(plan)
    yield from unchecked_forks.notes(plan.directory)
    yield from outsiders.notes(plan)
    yield from CompilersForTests(plan.directory).notes()
    uses = [use for use in log.of(records.ThreadUse) if use.threaded]
    if plan.settings.toolset.finds_races and uses:
        tests = {test for use in uses for test in use.threaded}
        threaded = {test for use in uses for test, ran_threads in use.threaded.items() if ran_threads}
        gil = "on" if any(use.gil for use in uses) else "off"
        yield f"{len(threaded):,} of {len(tests):,} tests ran two or more threads; the GIL was {gil}"
        if gil == "off" and not ToolSet(plan.instrumented.interpreter_tools).finds_races:
            yield "warning: TSan cannot see this interpreter's locks, so what only they guard is reported as a race"
        if not threaded:
            remedy = "install pytest-run-parallel, and add --parallel-threads=4"
            yield f"warning: a suite that runs one thread shows nothing about races; {remedy}"
    left_out = Counter(each.text for each in log.of(records.LeftOut))
    if plan.settings.show_left_out:
        for text, count in list(left_out.items())[:_LEFT_OUT_LIMIT]:
            yield f"left out: {text}{f', {count} times' * (count > 1)}"
        if len(left_out) > _LEFT_OUT_LIMIT:
            yield f"left out: {len(left_out) - _LEFT_OUT_LIMIT:,} others"
    elif total := left_out.total():
        yield f"{total:,} left out as one-time set-up or not the project's; --sanitize-show-left-out lists them"
