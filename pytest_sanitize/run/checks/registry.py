"""Chooses the checks that a run makes. A new check is a folder beside this module, and an entry in `requested`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.tools.tool import LeakCheck

if TYPE_CHECKING:
    from pytest_sanitize.run.checks.check import Check


def requested(plan: Plan) -> Iterator["type[Check]"]:
    """Imports only the checks that the run asks for, since each import is slow under a tool."""
    settings = plan.settings
    leak_check = settings.toolset.leak_check if settings.checks_leaks and plan.shim else None
    if settings.toolset.counts_references:
        from pytest_sanitize.run.checks.refs.check import ReferenceCheck

        yield ReferenceCheck
    if leak_check is LeakCheck.LOST_BLOCKS:
        from pytest_sanitize.run.checks.leaks.tagged import TaggedLeakCheck

        yield TaggedLeakCheck
    if leak_check is LeakCheck.INCREMENTAL:
        from pytest_sanitize.run.checks.leaks.incremental import IncrementalLeakCheck

        yield IncrementalLeakCheck
    if settings.inject:  # Last, because it uses the others.
        from pytest_sanitize.run.checks.injection.check import InjectionCheck

        yield InjectionCheck
