"""The plugin that records which native code each test, wide fixture, collector and import runs.

Each of these is a *step*. A step that uses another, as a test uses a fixture or a module imports another, also depends
on all that the other ran, however long ago that was.
"""

import builtins
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from os import getpid  # By name, so that a test's mocks do not reach it.
from pathlib import Path
from typing import Any

import pytest

from pytest_sanitize.analysis.coverage.changes import is_test_file
from pytest_sanitize.analysis.coverage.maps import CoverageMaps
from pytest_sanitize.analysis.symbols.project import Project
from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.elf.reader import find_symbols
from pytest_sanitize.run.shared import context, internals
from pytest_sanitize.run.shared.coverage.regions import Regions
from pytest_sanitize.run.shared.records import Step

SESSION = "session"  # The step that every test uses: plugins, the first conftests, and hooks around collection.


def node_step(nodeid: str) -> str:
    return f"node {nodeid}"


def _imports_directly(module: Path) -> bool:
    """Whether an extension module imports others without `__import__`, as Cython's do, and so may use any."""
    key = ("imports directly", module, cache.signature(module))
    return bool(cache.remembered(key, lambda: bool(find_symbols(module, rb"PyImport_ImportModuleLevel\w*"))))


class ReachRecorder:
    """Gives the marks that appear during a step to that step. Only one process of a controller does so at a time."""

    def __init__(self, config: pytest.Config, collects: bool) -> None:
        self._context = context.connected()
        plan = self._context.plan
        self._regions = Regions(CoverageMaps(Project.of(plan.rootdir, plan.instrumented)).units().values())
        self._test_files = config.getini("python_files")
        self._native = {each.module: each.path for each in plan.instrumented.binaries if each.module}
        self._direct_importers = {name for name, path in self._native.items() if _imports_directly(path)}
        self._pid = getpid()
        self._steps = [Step(SESSION, set(), set())] if collects else []
        self._imports: set[tuple[str, str]] = set()  # Those that were recorded.
        self._statements: set[tuple[object, ...]] = set()  # The import statements that this test has run.
        self._rootdir = plan.rootdir.resolve()
        builtins.__import__ = internals.as_part_of_importlib(self._watching_statements(builtins.__import__))
        internals.wrap_module_loading(self._loading)

    @property
    def _recording(self) -> bool:
        return bool(self._steps) and getpid() == self._pid

    @contextmanager
    def _step(self, name: str) -> Iterator[Step]:
        step = Step(name, set(), set())
        if not self._recording:
            yield step
            return
        self._take_marks()
        self._steps[-1].uses.add(name)
        self._steps.append(step)
        try:
            yield step
        finally:
            self._end(step)

    def _end(self, step: Step) -> None:
        if getpid() == self._pid:
            step.files.update(self._regions.take())
            self._steps = [each for each in self._steps if each is not step]  # Threads may end steps in any order.
            if step.files or step.uses:
                self._context.records.add(step)

    def _take_marks(self) -> set[str]:
        self._steps[-1].files.update(marks := self._regions.take())
        return marks

    def _watching_statements(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def __import__(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            module = original(name, globals, locals, fromlist, level)
            if self._recording:
                self._note_import(globals, getattr(module, "__name__", name) if level else name, fromlist or ())
            return module

        return __import__

    def _note_import(self, namespace: Any, name: str, members: Any) -> None:
        """A function may keep what it imported for later calls, so the importing module uses it too."""
        importing = namespace.get("__name__") if isinstance(namespace, dict) else ""
        statement = (self._steps[-1].name, str(importing), name, len(sys.modules), *members)
        if statement in self._statements:  # pytest has imports in functions that it calls thousands of times.
            return
        self._statements.add(statement)
        members = getattr(sys.modules.get(name), "__all__", ()) if "*" in members else members
        modules = {name, *filter(sys.modules.__contains__, (f"{name}.{each}" for each in members))}
        used = {f"module {each}" for each in modules}
        self._steps[-1].uses.update(used)
        importer = f"module {importing}" if isinstance(namespace, dict) else ""
        if importer not in ("", self._steps[-1].name) and (new := {(importer, each) for each in used} - self._imports):
            self._imports |= new
            self._context.records.add(Step(importer, set(), used))

    @contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        if name in sys.modules:
            if self._recording:
                self._steps[-1].uses.add(f"module {name}")
            yield
            return
        with self._step(f"module {name}") as step:
            yield
            step.uses.add(f"module {name.rpartition('.')[0]}")
            if self._recording:
                self._describe_module(name, step)

    def _describe_module(self, name: str, step: Step) -> None:
        with suppress(TypeError):
            path = vars(sys.modules.get(name)).get("__file__")
            step.files.update(self._if_test_file(path) if isinstance(path, str) else ())
        if name in self._direct_importers:
            step.uses.update(f"module {each}" for each in self._native)

    def _if_test_file(self, path: str) -> set[str]:
        """The file's name, if it holds tests and git knows it. A change to any other Python file runs everything."""
        if not is_test_file(path, self._test_files):
            return set()
        name, worktree = os.path.relpath(os.path.realpath(path), self._rootdir), self._context.plan.worktree
        return {name} if worktree and name in worktree.files else set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        outer = self._steps[-1] if self._recording else None
        with self._step(node_step(collector.nodeid)) as step:
            report = yield
            if outer and isinstance(collector, pytest.File):
                step.files.update(self._if_test_file(str(collector.path)))
            if outer and type(collector) is pytest.Module and report.passed:  # Another test file may import it.
                self._context.records.add(Step(f"module {collector.obj.__name__}", set(), {step.name}))
        if outer:
            outer.uses.discard(step.name)  # The session collects every file, and its tests do not use them all.
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        if self._recording:
            self._end(self._steps[0])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if self._context.alone:  # Extra runs may go on beside the ordinary ones, and must not take their marks.
            return (yield)
        step = Step(node_step(item.nodeid), set(), {SESSION, *(node_step(each.nodeid) for each in item.listchain())})
        self._pid, self._steps, self._statements = getpid(), [step], set()
        try:
            return (yield)
        finally:
            self._end(step)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if not getattr(item, "native", False):
            return (yield)
        with self._step("native set-up"):  # A CTest fixture runs once, for all the tests that require it.
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None]:
        if not getattr(item, "native", False):
            return (yield)
        with self._step(f"executable {item.suite.name}"):  # One process runs many cases, for the first that asks.
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        declared = set(request.fixturenames)
        with self._step(f"fixture {fixturedef.argname}") as step:
            value = yield
            step.uses.update(f"fixture {each}" for each in set(request.fixturenames) - declared)
            return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if self._recording:
            self._take_marks()
            self._steps[-1].uses.update(f"fixture {each}" for each in internals.requested_fixtures(item))

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        """The test that happens to end a wide fixture's scope need not be one of those that use it."""
        if self._recording and (marks := self._take_marks()) and fixturedef.scope != "function":
            self._context.records.add(Step(f"fixture {fixturedef.argname}", marks, set()))
