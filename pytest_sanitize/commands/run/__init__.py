"""`pytest-sanitize run`: runs any command under the tools, and reports its findings like those of a test."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_sanitize.analysis import judge
from pytest_sanitize.analysis.baseline import Baseline
from pytest_sanitize.analysis.stats.interval import interval
from pytest_sanitize.analysis.symbols.grouping import group
from pytest_sanitize.analysis.symbols.project import Project, SourceTree
from pytest_sanitize.analysis.symbols.resolver import Resolver
from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument.elf.abi import abi_note
from pytest_sanitize.model import Finding, Frame, Leaks, Outcome, Report, Run, TestResult, Verdict
from pytest_sanitize.report import files, kinds, terminal
from pytest_sanitize.report.lines import show
from pytest_sanitize.settings import Settings, parse_duration, parse_suppression, parse_tools
from pytest_sanitize.tools.reports import is_fatal

if TYPE_CHECKING:
    from pytest_sanitize.commands.run.process import Command

ERROR_STATUS = 4
_REMEDY = "\n  remedy: build it with {} and -g, or use --sanitize=valgrind"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, metavar: str, help: str, repeatable: bool = False) -> None:
        action, default = ("append", list[str]()) if repeatable else ("store", None)
        parser.add_argument(
            f"--{name}", f"--sanitize-{name}", action=action, default=default, metavar=metavar, help=help
        )

    parser.add_argument("--sanitize", required=True, metavar="TOOL[,TOOL]", help="as for pytest")
    option("report", "PATH", "write a report: .json, .xml, .sarif, .html or .md; repeatable", True)
    option("timeout", "DURATION", "a command that runs longer is a timeout finding")
    option("suppressions", "TOOL:PATH", "a suppression file in that tool's format; repeatable", True)
    option("ignore", "KIND[,KIND]", "kinds of finding that do not count; repeatable", True)
    option("baseline", "PATH", "findings listed there are known, and fail nothing")
    parser.add_argument("--leaks", "--sanitize-leaks", type=Leaks, choices=list(Leaks), default=Leaks.DEFINITE)
    parser.add_argument("-v", "--verbose", action="store_true", help="show every frame and the raw reports")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def run(options: argparse.Namespace) -> int:
    """Returns 1 for a finding, and otherwise the command's own status."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise SanitizeError("no command was given", "put it last: pytest-sanitize run --sanitize=asan -- ./program")
    if sys.platform != "linux":
        raise SanitizeError("commands can be run under a tool on Linux only", "use a Linux machine or container")
    from pytest_sanitize.commands.run.process import Command

    settings = Settings(
        tools=parse_tools(options.sanitize),
        leaks=options.leaks,
        built_in_suppressions=True,  # The programs are not known beforehand, and any of them may have some.
        suppressions=tuple(parse_suppression(text, Path.cwd()) for text in options.suppressions),
        timeout=parse_duration(options.timeout) if options.timeout else None,
        ignore=tuple(kind.strip().lower() for text in options.ignore for kind in text.split(",")),
    )
    if names := settings.toolset.counts_references:
        raise SanitizeError(f"{names[0]} runs each test again, so it needs pytest", f"use pytest --sanitize={names[0]}")
    baseline = Baseline.load(Path(options.baseline)) if options.baseline else None
    files.check_paths(options.report, [*(path for _, path in settings.suppressions), Path(options.baseline or "")])
    started = time.time()
    monitored = Command(command, settings)
    status = monitored.run()
    name, seconds = "+".join(settings.tools), time.time() - started
    findings, left_out = _judged(monitored, settings, baseline, shlex.join(command))
    again = shlex.join(["pytest-sanitize", "run", f"--sanitize={settings.toolset}", "--", *command])
    findings = [replace(finding, runs=(name,), reproduce=again) for finding in findings]
    notes = [f"{left_out:,} left out as not the project's"] if left_out else []
    record = Run(
        name,
        tuple(map(str, settings.tools)),
        not monitored.interrupted,
        tuple(monitored.binaries),
        status=status if status >= 0 else 128 - status,
        job=name,
        started=started,
        duration=seconds,
        notes=(*monitored.notes, *notes, *kinds.unknown_kind_notes(filter(None, settings.ignore))),
        selected=1,
    )
    why_none = f"the command ran no code that was compiled for {settings.toolset}"
    remedy = _REMEDY.format(settings.toolset.flags_by_hand)
    doubts = [doubt if "remedy:" in doubt else doubt + remedy for doubt in monitored.doubts]
    record = judge.with_proof(record, why_none + remedy, doubts)
    report = Report((record,), (_as_test(shlex.join(command), record, findings),), tuple(findings))
    report = judge.with_status(report, judge.Caller.RUN)
    for finding in findings:
        show([(), *terminal.finding_lines(finding, options.verbose)], sys.stderr)
    files.write_reports(report, options.report, Path.cwd())
    show([(), *terminal.summary_lines(report, options.verbose)], sys.stderr)
    return report.runs[0].status


def _judged(monitored: Command, settings: Settings, baseline: Baseline | None, test: str) -> tuple[list[Finding], int]:
    """The command's findings, symbolized and classified, and how many reports were left out."""
    from pytest_sanitize.native.death_tests import is_planned_death

    paths = [Path(binary.path) for binary in monitored.binaries]
    # With no project to go by, its code is whatever was built for the tools. Other libraries were not.
    own = {binary.path for binary in monitored.binaries if binary.instrumented}

    def is_instrumented(frame: Frame) -> bool:
        return os.path.realpath(frame.module or "/") in own

    rules = judge.Judge(settings, is_instrumented if settings.toolset.compiled else monitored.owns, baseline)
    findings = rules.without_indirect_leaks(monitored.findings)
    kept = [
        settings.toolset.claimed(finding)
        for finding in findings
        if not rules.reason_to_leave_out(finding, monitored.origin)
    ]
    located = []
    with Resolver(Project(Path.cwd(), (SourceTree(Path.cwd()),), frozenset(paths))) as resolver:
        for raw in (each for each in kept if is_fatal(each) or not rules.ignores(each)):
            if not is_planned_death(finding := resolver.resolve(raw, test)):
                located.append(replace(finding, notes=(*finding.notes, *filter(None, [abi_note(paths, raw)]))))
    return group(rules.classify(located, test)), len(findings) - len(kept)


def _as_test(command: str, record: Run, findings: Sequence[Finding]) -> TestResult:
    """Describes the command as the one test of its run."""
    failed = bool(record.status or record.problems) or any(finding.fails for finding in findings)
    outcome, verdict = (Outcome.FAILED, Verdict.FAILED) if failed else (Outcome.PASSED, Verdict.PASSED)
    message = f"exited with status {record.status}" if record.status and not findings else ""
    result = TestResult(record.name, command, outcome, verdict, message=message, duration=record.duration)
    fingerprints = tuple(finding.fingerprint for finding in findings)
    return replace(result, runs=1, failures=int(failed), interval=interval(int(failed), 1), findings=fingerprints)
