"""The pytest plugin that collects the tests of CMake and Meson projects, and of single executables."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument.process import clean_environment
from pytest_sanitize.instrument.products import NativeTree
from pytest_sanitize.native import ctest, meson_tests
from pytest_sanitize.native.declared import DeclaredTest
from pytest_sanitize.native.items import NativeFile, NativeItem
from pytest_sanitize.native.runner import Runner
from pytest_sanitize.native.stage import Stage, in_order
from pytest_sanitize.native.suites import Lister, Suite
from pytest_sanitize.native.surroundings import Surroundings
from pytest_sanitize.run.plan import Plan


@dataclass(frozen=True, eq=False)
class _Anchor:
    """A file that declares tests."""

    path: Path
    tests: Sequence[DeclaredTest]
    runner: Runner
    tree: NativeTree
    error: SanitizeError | None = None


class NativeCollection:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._anchors: dict[Path, list[_Anchor]] = {}
        self._runners: list[Runner] = []
        self._suites: dict[_Anchor, Sequence[Suite]] = {}
        self._by_source: dict[Path, list[Path]] = {}  # Anchors of which only tests in these sources were asked for.
        self._asked_ids: list[str] = []

    @cached_property
    def _around(self) -> Surroundings:
        return Surroundings(self._plan)

    @cached_property
    def _lister(self) -> Lister:
        return Lister(self._around.instruments, dict(os.environ), self._around.executables)

    def _declared(self, tree: NativeTree) -> list[DeclaredTest]:
        if tree.system == "executable":
            return [DeclaredTest(tree.build.name, (str(tree.build),), tree.build, self._plan.invocation_dir)]
        source = tree.source or tree.build
        if tree.system == "meson":
            return meson_tests.declared_tests(tree.build, source)
        return ctest.declared_tests(tree.build, source, clean_environment())

    def _read_trees(self, config: pytest.Config) -> None:
        shared = "PYTEST_XDIST_WORKER" in os.environ or bool(config.getoption("maxfail"))
        trees = dict.fromkeys(product.native for product in self._plan.instrumented.products if product.native)
        for number, tree in enumerate(trees):
            error = None
            try:
                tests = [test for test in self._declared(tree) if not test.only_runs_pytest]
            except SanitizeError as failure:
                top = (tree.source or tree.build) / ("meson.build" if tree.system == "meson" else "CMakeLists.txt")
                tests = [DeclaredTest(tree.system, (), top, tree.build)]
                error = failure
            runner = Runner(self._around, Stage(self._plan.directory / f"stage-{number}", tests), shared)
            self._runners.append(runner)
            by_file: dict[Path, list[DeclaredTest]] = {}
            for test in tests:
                by_file.setdefault(test.anchor, []).append(test)
            for path, members in by_file.items():
                self._anchors.setdefault(path.resolve(), []).append(_Anchor(path, members, runner, tree, error))

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config, given = session.config, session.config.args
        if not config.pluginmanager.has_plugin("dsession"):  # xdist's own process collects nothing.
            self._read_trees(config)
            config.args = self._arguments(config)
        try:
            return (yield)
        finally:
            config.args = given

    def _arguments(self, config: pytest.Config) -> list[str]:
        """pytest's arguments, and the declaring files that they ask for but that its own walk would not reach."""
        start = config.invocation_params.dir
        explicit = config.args_source is pytest.Config.ArgsSource.ARGS
        arguments = list(config.args)
        paths = {argument: (start / argument).resolve() for argument in arguments if "::" not in argument}
        self._asked_ids = [argument for argument in arguments if "::" in argument]
        whole = not explicit or any(config.rootpath.resolve().is_relative_to(path) for path in paths.values())
        for path, anchors in self._anchors.items():
            above = [given for given in paths.values() if path.is_relative_to(given)]
            if above:
                if not any(_walk_reaches(config, given, path) for given in above) and any(
                    not _walk_reaches(config, given, anchor.tree.source or path)
                    for given in above
                    for anchor in anchors
                ):
                    arguments.append(str(path))
            elif whole:
                arguments.append(str(path))
            else:
                sources = {source for anchor in anchors for test in anchor.tests for source in test.sources}
                asked = [given for given in paths.values() if any(source.is_relative_to(given) for source in sources)]
                if asked:
                    arguments.append(str(path))
                    self._by_source[path] = asked
        # pytest has no collector for a C++ file, and would call that a usage error.
        sources = {
            source for anchors in self._anchors.values() for it in anchors for t in it.tests for source in t.sources
        }
        return [argument for argument in arguments if paths.get(argument) not in sources or argument.endswith(".py")]

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        if file_path.suffix == ".py" or not (anchors := self._anchors.get(file_path.resolve())):
            return None
        nodeid = os.path.relpath(file_path, parent.config.rootpath)

        def suites() -> list[tuple[Suite, Runner]]:
            return [(suite, anchor.runner) for anchor in anchors for suite in self._suites_of(anchor)]

        return NativeFile.from_parent(parent, path=file_path, nodeid=nodeid, suites=suites)

    def _suites_of(self, anchor: _Anchor) -> Sequence[Suite]:
        if anchor not in self._suites:
            broken = [Suite(anchor.tests[0].name, anchor.tests[0], error=anchor.error)]
            self._suites[anchor] = broken if anchor.error else self._lister.suites(anchor.tests)
        return self._suites[anchor]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        seen: set[tuple[Suite, object]] = set()
        kept = []
        for item in items:
            if isinstance(item, NativeItem):
                if (item.suite, item.case) in seen or not self._is_asked_for(item):
                    continue
                seen.add((item.suite, item.case))
            kept.append(item)
        items[:] = kept
        result = yield
        _order(items)
        return result

    def _is_asked_for(self, item: NativeItem) -> bool:
        asked = self._by_source.get(item.path.resolve()) if self._by_source else None
        if asked is None or any(source.is_relative_to(path) for source in item.sources for path in asked):
            return True
        return any(
            f"{item.nodeid}::".partition("::")[2].startswith(f"{it.partition('::')[2]}::") for it in self._asked_ids
        )

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        queues: dict[Suite, list[NativeItem]] = {}
        for item in session.items:
            if isinstance(item, NativeItem) and not any(item.iter_markers("skip")):
                item.queue = queue = queues.setdefault(item.suite, [])
                item.place = len(queue)
                queue.append(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, NativeItem) and report.when == "call" and item.seconds is not None:
            report.duration = item.seconds
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        problems = [problem for runner in self._runners for problem in runner.finish()]
        if problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            for problem in problems:
                reporter.write_line(f"\n{problem}", red=True)


def _walk_reaches(config: pytest.Config, start: Path, path: Path) -> bool:
    if not path.is_relative_to(start):
        return True
    folders = (path if path.is_dir() else path.parent).relative_to(start).parts if path != start else ()
    return not any(Path(folder).match(pattern) for folder in folders for pattern in config.getini("norecursedirs"))


def _order(items: list[pytest.Item]) -> None:
    """Put native tests after those that they depend on, within the places that native tests have."""
    native = [(index, item) for index, item in enumerate(items) if isinstance(item, NativeItem)]
    if not any(item.suite.declared.after or item.suite.declared.requires for _, item in native):
        return
    by_suite: dict[Suite, list[NativeItem]] = {}
    for _, item in native:
        by_suite.setdefault(item.suite, []).append(item)
    suites = list(by_suite)
    ordered = (item for index in in_order([suite.declared for suite in suites]) for item in by_suite[suites[index]])
    for (index, _), item in zip(native, ordered, strict=True):
        items[index] = item
