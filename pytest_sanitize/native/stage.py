"""CTest's fixtures and locks. Their state is kept in files, since workers come and go, and may run side by side."""

from __future__ import annotations

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.model import Outcome
from pytest_sanitize.native.declared import DeclaredTest
from pytest_sanitize.native.rulings import Ruling
from pytest_sanitize.native.watch import end_families, was_started_in
from pytest_sanitize.run.evidence import is_fatal, is_running

Perform = Callable[[DeclaredTest], tuple[Ruling, Sequence[int]]]  # Also gives the processes that it left running.


class Stage:
    def __init__(self, directory: Path, tests: Sequence[DeclaredTest]) -> None:
        self._directory = directory
        self._helpers = [test for test in tests if (test.sets_up or test.cleans_up) and not test.disabled]
        self._has_serial = any(test.serial for test in tests)

    def file(self, kind: str, name: str) -> Path:
        self._directory.mkdir(parents=True, exist_ok=True)
        return self._directory / f"{kind}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"

    @contextmanager
    def _lock(self, name: str, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
        with self.file("lock", name).open("ab") as file:
            fcntl.flock(file, operation)
            yield

    @contextmanager
    def turn(self, test: DeclaredTest) -> Iterator[None]:
        """Waits until no test that this one excludes is running. Locks are always taken in one order."""
        with ExitStack() as locks:
            if self._has_serial:
                locks.enter_context(self._lock("serial", fcntl.LOCK_EX if test.serial else fcntl.LOCK_SH))
            if test.requires or test.sets_up or test.cleans_up:
                locks.enter_context(self._lock("fixtures"))
            for name in sorted(set(test.locks)):
                locks.enter_context(self._lock(f"resource {name}"))
            yield

    def _servers(self, setup: DeclaredTest) -> list[int] | None:
        """What a set-up test left running. None if it has not run, or was cleaned up after."""
        with suppress(FileNotFoundError):
            return list(map(int, self.file("up", setup.name).read_text(encoding="ascii").split()))
        return None

    def require(self, test: DeclaredTest, perform: Perform, within: tuple[str, ...] = ()) -> None:
        """Set up what the test needs, if no test before it has."""
        for setup in self._helpers:
            needed = set(setup.sets_up) & set(test.requires)
            if not needed or setup.name in (*within, test.name):
                continue
            servers = self._servers(setup)
            failure = self.file("failed", setup.name)
            # A server dies with the worker that started it.
            if servers is None or (servers and not any(map(is_running, servers))):
                self.require(setup, perform, (*within, test.name))
                self.run_helper(setup, perform)
            if failure.exists():
                raise SanitizeError(
                    f"the fixture {min(needed)} was not set up: {setup.name} {failure.read_text(encoding='utf-8')}",
                    f"mend the test {setup.name}",
                )

    def run_helper(self, test: DeclaredTest, perform: Perform) -> Ruling:
        """Run a set-up or clean-up test, and remember that."""
        if test.sets_up and self._servers(test) is not None:
            self.clean_up(perform, test.sets_up)
        ruling, survivors = perform(test)
        for setup in self._helpers:
            if set(setup.sets_up) & set(test.cleans_up):
                self._forget(setup)
        if test.sets_up:
            self.file("up", test.name).write_text(" ".join(map(str, survivors)), encoding="ascii")
            crash = next(filter(is_fatal, ruling.findings), None)
            self.file("failed", test.name).unlink(missing_ok=True)
            if crash or ruling.outcome is Outcome.FAILED:
                reason = f"ended by {crash.kind}" if crash else ruling.message
                self.file("failed", test.name).write_text(reason, encoding="utf-8", errors="replace")
        return ruling

    def clean_up(self, perform: Perform, only: Sequence[str] | None = None) -> list[tuple[DeclaredTest, Ruling]]:
        """After the fixtures that are still set up."""
        setups = [test for test in self._helpers if test.sets_up and self._servers(test) is not None]
        setups = [test for test in setups if only is None or set(only) & set(test.sets_up)]
        fixtures = {name for test in setups for name in test.sets_up}
        rulings = [(test, perform(test)[0]) for test in self._helpers if fixtures & set(test.cleans_up)]
        for setup in setups:
            self._forget(setup)
        return rulings

    def finish(self, perform: Perform) -> list[tuple[DeclaredTest, Ruling]]:
        if not self._helpers:
            return []
        with self._lock("fixtures"):
            return self.clean_up(perform)

    def _forget(self, setup: DeclaredTest) -> None:
        end_families(pid for pid in self._servers(setup) or () if was_started_in(pid, self._directory.parent))
        self.file("up", setup.name).unlink(missing_ok=True)
        self.file("failed", setup.name).unlink(missing_ok=True)


def in_order(tests: Sequence[DeclaredTest]) -> list[int]:
    """Their indices, with each test after those that it depends on, and clean-up after its fixture's users."""
    providers: dict[tuple[str, str], list[int]] = {}
    for index, test in enumerate(tests):
        roles = [("name", test.name), *(("set", name) for name in test.sets_up)]
        for role in (*roles, *(("use", name) for name in (*test.sets_up, *test.requires))):
            providers.setdefault(role, []).append(index)
    order: dict[int, None] = {}
    entered = set()

    def visit(index: int) -> None:
        if index not in entered:
            entered.add(index)
            test = tests[index]
            for role, names in (("set", test.requires), ("name", test.after), ("use", test.cleans_up)):
                for earlier in (earlier for name in names for earlier in providers.get((role, name), ())):
                    visit(earlier)
            order[index] = None

    for index in range(len(tests)):
        visit(index)
    return list(order)
