"""Starts pytest in a controller or a spawned worker: `python -c ENTRY DIRECTORY ROLE [FILES [REQUESTS]]`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_sanitize.monitor import startup


@contextmanager
def _unwatched(directory: str) -> Iterator[None]:
    """Has an interpreter with TSan ignore this thread's accesses, which makes it three times as fast."""
    if not startup.read_config(directory)["interpreter_finds_races"]:
        yield
        return
    import ctypes

    process = ctypes.PyDLL(None)
    process.AnnotateIgnoreReadsBegin(None, 0)  # Writes too.
    try:
        yield
    finally:
        process.AnnotateIgnoreReadsEnd(None, 0)


def main() -> None:
    directory, role, *paths = sys.argv[1:]
    with _unwatched(directory):  # These imports are quick until `finish_imports`.
        from pytest_sanitize.run.shared import roles
        from pytest_sanitize.run.shared.plan import Plan
        from pytest_sanitize.run.shared.records import Returned, RunRecords

        plan = Plan.load(Path(directory))
        sys.path[:], sys.argv[:] = plan.sys_path, plan.argv
        os.chdir(plan.invocation_dir)
        roles.assign(roles.Role(plan, role, tuple(map(Path, paths))))

        import pytest

        from pytest_sanitize.run.checks import registry
        from pytest_sanitize.run.shared import plugin_state

        list(registry.requested(plan))
        if role == roles.CONTROLLER:
            from pytest_sanitize.run.controller import plugin  # noqa: F401
            from pytest_sanitize.run.controller.results import collector  # noqa: F401
        else:
            from pytest_sanitize.run.worker import spawned  # noqa: F401
    startup.finish_imports()
    plugin_state.start_coverage(plan)
    try:
        status = int(pytest.main(list(plan.args)))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 1
    finally:
        if role == roles.CONTROLLER:
            RunRecords(plan.directory).add(Returned())
    sys.exit(status)
