"""The interface of a check: something that is measured in the worker after tests, and may need extra runs.

A check has two halves. Its `Probe` lives in the worker, surrounds each test, and measures a batch of them at once. The
`Check` itself lives in the controller: it screens each measurement, and follows up the suspects in workers of their
own. The controller sees to the rest: batches, workers that die, time limits, verdicts and what was left unchecked.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import pytest

from pytest_sanitize.frozen import frozen
from pytest_sanitize.model import Finding
from pytest_sanitize.run.checks.results import CheckResult, CouldNotCheck
from pytest_sanitize.run.shared.classifier import Classifier
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.protocol import Job

# A probe that sends a tool's output to a file of its own in the log directory begins that file's name with this.
# If the worker dies, the end of the file is quoted as the reason.
PROBE_LOG = ".probe"


@frozen
class Measurement:
    """What the probe returned, and what the tool wrote to its log meanwhile that is of the check's `kinds`."""

    data: Any
    logged: Sequence[Finding]
    failed: Collection[int] = ()  # The tests of the batch that did not pass.


@frozen
class ExtraRun:
    """How one extra run of a test ended."""

    test: int
    finished: bool  # Its worker survived it.
    diverged: bool  # The test passed at first and did not now, so it may not have reached the same code.


class Lab(Protocol):
    """Workers of a check's own, for its follow-up. These runs have a time limit, and count toward no failure rate."""

    def item(self, test: int) -> pytest.Item: ...

    def run(self, jobs: Sequence[Job], fresh: bool = True) -> list[ExtraRun]:
        """Runs the jobs in a new worker, or in the last one, for as long as it survives."""

    def measure(self) -> Measurement | CouldNotCheck:
        """Has this check's probe measure the last worker."""

    def run_apart(self, job: Job, seconds: float) -> tuple[Sequence[Finding], bool] | None:
        """Runs a job in a new worker, and returns its findings and whether it passed. None if it broke pytest."""

    def make_other_checks(self, test: int, failing: tuple[int, ...]) -> Sequence[Finding]:
        """After `run_apart`, returns what the other checks newly find if this allocation fails in every run."""


class Probe(Protocol):
    """A check's half in the worker. If it has an attribute `plugin`, that is registered with pytest."""

    def around(self, job: Job) -> AbstractContextManager[None]:
        """Surrounds one run of a test, with its set-up and teardown."""

    def close(self) -> None:
        """Undoes whatever would make the interpreter's shutdown differ from that of a run without the check."""

    def measure(self) -> Any:
        """Returns picklable data on the tests since the last call, or a `CouldNotCheck`."""


class Check(Protocol):
    """A check's half in the controller. Tests are named by their index in the collection."""

    name: ClassVar[str]  # Reads well after "no" and "the": "leak check".
    kinds: ClassVar[tuple[str, ...]]  # The kinds of finding that it makes.

    def __init__(self, plan: Plan, classifier: Classifier) -> None: ...

    @staticmethod
    def before_tests(plan: Plan) -> None:
        """Runs once in a process under the tools, after collection and before it runs or forks for a test."""

    @staticmethod
    def probe(plan: Plan, logs: Path) -> Probe: ...

    def screen(self, tests: Sequence[int], measurement: Measurement) -> Mapping[int, CheckResult]:
        """A result for each test of a batch. A test that is left out counts as not checked."""

    def follow_up(self, suspects: Sequence[int], lab: Lab) -> Mapping[int, CheckResult]:
        """A final result for each suspect. It is called again with one test for each run toward a verdict."""


@runtime_checkable
class InjectingCheck(Protocol):
    """A check that makes the project's code fail on purpose. It comes after the others, and may use them."""

    def try_imports(self) -> None:
        """Does to the project's imports what `follow_up` does to tests."""


def in_sequence(tests: Sequence[int]) -> list[Job]:
    """One run of each test, sharing the fixtures that they would share in the suite."""
    return [Job(test, following, True, test + 1) for test, following in zip(tests, [*tests[1:], None], strict=True)]
