"""All the runs of one test. It keeps counts and a few examples, so its size does not grow with them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import pytest

from pytest_sanitize.model import FailureCount, Finding
from pytest_sanitize.run.attempt import Attempt

_KEPT = 20  # Distinct findings, and distinct ways to fail.


@dataclass
class Trial:
    index: int
    item: pytest.Item
    shown: Attempt | None = None  # The first failure, or else the first run.
    runs: int = 0
    failures: int = 0
    fresh_runs: int = 0
    fresh_failures: int = 0
    triggered: bool = False
    after: tuple[str, ...] = ()
    findings: dict[str, Finding] = field(default_factory=dict)
    ways: dict[str, FailureCount] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def has_failing_finding(self) -> bool:
        return any(finding.fails for finding in self.findings.values())

    def add(self, attempt: Attempt) -> None:
        if self.shown is None or _weight(attempt) > _weight(self.shown):
            self.shown = attempt
        distinct: dict[str, Finding] = {}
        for finding in attempt.findings:
            distinct.setdefault(finding.fingerprint, finding)
        for finding in distinct.values():
            if finding.fingerprint in self.findings:
                first = self.findings[finding.fingerprint]
                self.findings[finding.fingerprint] = replace(first, count=first.count + 1)
            elif len(self.findings) < _KEPT or not self.runs:
                self.findings[finding.fingerprint] = finding
        if attempt.skipped:
            return
        retried = sum(str(report.outcome) == "rerun" for report in attempt.reports)  # By pytest-rerunfailures.
        self.runs += 1 + retried
        self.failures += retried
        self.fresh_runs += attempt.fresh
        if attempt.failed:
            self.failures += 1
            self.fresh_failures += attempt.fresh
            way = _way(attempt)
            key = way.description
            if key not in self.ways and len(self.ways) >= _KEPT:
                key, way = "", FailureCount("in other ways", 0)
            way = self.ways.get(key, way)
            self.ways[key] = replace(way, count=way.count + 1)

    def restart(self) -> Attempt:
        """Forget the counts, to amend the shown run and add it again."""
        assert self.shown is not None
        attempt, self.shown = self.shown, None
        self.runs = self.failures = self.fresh_runs = self.fresh_failures = 0
        self.ways.clear()
        for finding in attempt.findings:
            self.findings.pop(finding.fingerprint, None)
        return attempt


def _weight(attempt: Attempt) -> tuple[bool, bool, bool]:
    return attempt.failed, any(finding.fails for finding in attempt.findings), bool(attempt.findings)


def _way(attempt: Attempt) -> FailureCount:
    if finding := next((finding for finding in attempt.findings if finding.fails), None):
        place = f" at {finding.location.file}:{finding.location.line}" if finding.location else ""
        return FailureCount(f"{finding.kind}{place}", 0, finding.fingerprint)
    report = next(report for report in attempt.reports if report.failed)
    if crash := getattr(report.longrepr, "reprcrash", None):
        # By place and type, since the message holds values that differ from run to run.
        kind = "assertion" if crash.message.startswith("assert") else crash.message.partition(":")[0][:80]
        return FailureCount(f"{kind} at {crash.path.rpartition('/')[2]}:{crash.lineno}", 0)
    return FailureCount(str(report.longrepr).strip().partition("\n")[0][:120], 0)
