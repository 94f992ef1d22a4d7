"""What the two ways of checking for leaks share."""

import re
from collections.abc import Iterable
from typing import ClassVar

from pytest_sanitize.analysis.judge import LEAK
from pytest_sanitize.model import Finding
from pytest_sanitize.report.labels import place
from pytest_sanitize.run.checks.results import CouldNotCheck
from pytest_sanitize.run.shared.classifier import Classifier

FROM_ONE_RUN = "The test does not pass twice in one process, so this is from one run, and may be one-time set-up."
DIED = CouldNotCheck("it may have lost memory, and its process ended or hung when it was run again to make sure")
DIVERGED = CouldNotCheck("it may have lost memory, and it does not pass when it is run again alone to make sure")
MANY_BLOCKS = 3  # From one stack. One-time set-up seldom loses more.
_IMPORTING = re.compile(r"PyInit_|PyModule_Exec|_PyImport_")


def lost_in_first_run(findings: Iterable[Finding], classifier: Classifier) -> CouldNotCheck | None:
    """Takes the leaks of a test's first run, where its second run had none.

    That is usually one-time set-up. But a second run may not reach the code at all, as with a cache or a used-up
    iterator, so a test that loses many blocks from one line of the project is not called clean.
    """
    for finding in findings:
        amount = re.search(r"in ([\d,]+) blocks", finding.message)
        if amount and int(amount[1].replace(",", "")) >= MANY_BLOCKS:
            found = classifier.resolver.resolve(finding)
            importing = any(_IMPORTING.match(frame.function or "") for frame in found.stacks[0].frames)
            if found.location and not importing:
                where = f"it lost {amount[1]} blocks at {place(found.location)} in its first run and none in a second"
                return CouldNotCheck(f"{where}, which is one-time set-up or a leak that the second did not reach")
    return None


class LeakCheckBase:
    """The name of both leak checks, and the kind of finding that they make."""

    name: ClassVar[str] = "leak check"
    kinds: ClassVar[tuple[str, ...]] = (LEAK,)
