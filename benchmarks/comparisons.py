"""Each function is one comparison, and yields its rows."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace

from harness import Bench, Command, Row
from logs import parse
from native import native
from rebuild import python_edit, rebuild
from refs import refs
from selection import changed, coverage
from subjects import Subject, generated, in_cxx, pillow_suite, published

from pytest_sanitize.analysis.history.store import History
from pytest_sanitize.model import Outcome, Report, Run, TestResult

ASAN = "--sanitize=asan"
BY_HAND = "the recipe by hand"
THOROUGH = "the thorough recipe"
ONE_TEST = "tests/test_00000.py::test_sum[1]"


def clean(bench: Bench) -> Iterator[Row]:
    """a clean suite of quick tests, on all cores and on one"""
    tests = bench.size(3000)
    subject, shows = generated(bench, tests), rf"\b{tests} passed"
    commands = subject.pytest(ASAN, shows=shows), subject.by_hand(shows=shows)
    ours, theirs, thorough = bench.medians(*commands, subject.thorough_by_hand(shows))
    yield Row(f"{tests:,} clean tests", ours, BY_HAND, theirs, 0.8)
    yield Row("The same", ours, THOROUGH, thorough)
    ours, theirs = bench.medians(*(each.on_one_core() for each in commands))
    yield Row("The same, held to one core", ours, BY_HAND, theirs, 1.1)


def bounds(bench: Bench) -> Iterator[Row]:
    """the clean suite, in C++ and with checked indexing"""
    tests = bench.size(3000)
    subject, shows = in_cxx(generated(bench, tests)), rf"\b{tests} passed"
    ours, theirs = bench.medians(*(subject.pytest(f"--sanitize={tool}", shows=shows) for tool in ("bounds", "none")))
    yield Row(f"{tests:,} clean tests of C++ under `bounds`", ours, "`none`", theirs, 1.3)


def multidict(bench: Bench) -> Iterator[Row]:
    """the suite of multidict 7.3.0"""
    requirements = ("objgraph", "psutil", "pytest-codspeed", "pytest-cov")
    # Its leak tests measure the process's size, which ASan's quarantine inflates on both sides.
    # The recipe by hand cannot reach the `python -I` children of its import tests.
    ignored = ("--ignore=tests/test_leaks.py", "--ignore=tests/test_circular_imports.py")
    arguments = ("--no-cov", *ignored, "tests" if bench.scale >= 1 else "tests/test_istr.py")
    subject = published(bench, "multidict", "7.3.0", requirements, *arguments)
    shows = r"\b\d{4} passed" if bench.scale >= 1 else r"\b\d+ passed"
    yield from _beside_both_recipes(f"multidict 7.3.0, `{arguments[-1]}`", subject, shows)


def pillow(bench: Bench) -> Iterator[Row]:
    """the suite of Pillow 13.0.0, which needs the headers of libjpeg and zlib"""
    yield from _beside_both_recipes("Pillow 13.0.0, without its tests of memory use", pillow_suite(bench), r"\d passed")


def _beside_both_recipes(work: str, subject: Subject, shows: str) -> Iterator[Row]:
    commands = subject.pytest(ASAN, shows=shows), subject.by_hand(shows=shows), subject.thorough_by_hand(shows)
    ours, theirs, thorough = subject.bench.once_each(*commands)
    yield Row(work, ours, BY_HAND, theirs, 1.0)
    yield Row("The same", ours, THOROUGH, thorough)


def one(bench: Bench) -> Iterator[Row]:
    """one test, with nothing to rebuild"""
    subject, shows = generated(bench, 2), r"\b1 passed"
    commands = subject.pytest(ASAN, ONE_TEST, shows=shows), subject.by_hand(ONE_TEST, shows=shows)
    start = subject.pytest("-p", "no:sanitize", "--version", "--version", shows="pytest version")
    ours, theirs, starting = bench.medians(*commands, start, rounds=3 * bench.rounds)
    yield Row("One test, nothing to rebuild", ours, BY_HAND, theirs, 1.3)
    yield Row("Floor: the start of the user's pytest, and then the recipe", starting + theirs, BY_HAND, theirs)


def crashes(bench: Bench) -> Iterator[Row]:
    """a suite in which some tests crash"""
    tests, crashing = bench.size(300), bench.size(20)
    subject = generated(bench, tests, crashing, ("pytest-xdist",))
    shows = rf"\b{crashing} failed, {tests - crashing} passed"
    ours, floor, theirs = bench.medians(
        subject.pytest(ASAN, "--sanitize-reruns=0", shows=shows, status=1),
        generated(bench, tests, 0, ("pytest-xdist",)).pytest(ASAN, shows=rf"\b{tests} passed"),
        subject.by_hand("-n1", f"--max-worker-restart={tests}", shows=shows, status=1),
    )
    yield Row(f"{tests} tests, {crashing} of which crash", ours, "xdist restarting its worker", theirs, 0.1)
    yield Row(f"Floor: {tests} tests, none of which crashes", floor, "the same", theirs)


def repeat(bench: Bench) -> Iterator[Row]:
    """repeats of one test"""
    subject, times = generated(bench, 2), bench.size(500)
    once = subject.by_hand(ONE_TEST, shows=r"\b1 passed")
    # The runtime is preloaded into pytest alone, since it can crash a shell.
    words = shlex.join(
        ["env", *(f"{name}={value}" for name, value in once.variables.items()), *map(str, once.arguments)]
    )
    loop = Command(("bash", "-ec", f"for _ in $(seq {times}); do {words}; done"), subject.root, once.shows)
    (ours,) = bench.medians(subject.pytest(ASAN, f"--sanitize-repeat={times}", ONE_TEST, shows=rf"\b{times:,} runs"))
    bench.run(once)
    yield Row(f"{times} repeats of one test", ours, "a shell loop", bench.run(loop), 0.02)


def valgrind(bench: Bench) -> Iterator[Row]:
    """clean tests under Valgrind, with leak checks"""
    tests = bench.size(50)
    subject = generated(bench, tests)
    rival = replace(subject, bin=bench.environment("pytest-valgrind"))
    log = bench.directory / "valgrind.log"
    # pytest-valgrind holds CPython's own reports against tests, so only their number is checked.
    variables = {"PYTHONPATH": str(rival.install("-O0 -g", "debug")), "PYTHONMALLOC": "malloc"}
    options = ("-p", "no:sanitize", "--valgrind", f"--valgrind-log={log}")
    by_hand = (
        rival.pytest(*options, shows=r"\[100%\]", status=None, **variables),
        subject.pytest(*options[:2], shows=rf"\b{tests} passed", **variables),
    )
    prefix = ("valgrind", "--show-leak-kinds=definite", f"--log-file={log}")
    ours, theirs, floor = bench.medians(
        subject.pytest("--sanitize=valgrind", shows=rf"\b{tests} passed"),
        *(replace(each, arguments=(*prefix, *each.arguments)) for each in by_hand),
    )
    yield Row(f"{tests} tests under Valgrind", ours, "pytest-valgrind", theirs, 0.35)
    yield Row("Floor: plain pytest under Valgrind, with no leak check", floor, "the same", theirs)


def leaks(bench: Bench) -> Iterator[Row]:
    """a clean suite with leak checks"""
    tests = bench.size(3000)
    subject, shows = generated(bench, tests), rf"\b{tests} passed"
    ours, theirs = bench.medians(subject.pytest("--sanitize=asan,lsan", shows=shows), subject.pytest(ASAN, shows=shows))
    yield Row(f"{tests:,} clean tests under `asan,lsan`", ours, "`asan`", theirs, 1.3)


def inject(bench: Bench) -> Iterator[Row]:
    """the suite of wrapt 2.1.2, with each allocation failing in turn"""
    tests = "tests/core" if bench.scale >= 1 else "tests/core/test_callable_object_proxy.py"
    subject = published(bench, "wrapt", "2.1.2", (), tests)
    injected = subject.pytest(ASAN, "--sanitize-inject=alloc", shows=r"\d+ tried: ", status=1)
    ours, theirs = bench.medians(injected, subject.pytest(ASAN, shows=r"\b\d+ passed"))
    yield Row(f"wrapt 2.1.2, `{tests}`, with injection", ours, "`asan`", theirs, 5)


def inert(bench: Bench) -> Iterator[Row]:
    """pytest without --sanitize"""
    for tests in (2, bench.size(3000)):
        subject, shows = generated(bench, tests), rf"\b{tests} passed"
        site = str(subject.install("-O2", "plain"))
        commands = [subject.pytest(*off, shows=shows, PYTHONPATH=site) for off in ((), ("-p", "no:sanitize"))]
        ours, theirs = bench.medians(*commands, rounds=(7 if tests == 2 else 2) * bench.rounds)
        yield Row(f"{tests:,} tests without `--sanitize`", ours, "`-p no:sanitize`", theirs, 1.03)


def many_tests(bench: Bench) -> Iterator[Row]:
    """time and the controller's memory at ten times the tests"""
    few = bench.size(5000)
    small, large = generated(bench, few), generated(bench, 10 * few)
    shows = rf"\b{10 * few} passed"
    options = (ASAN, *(f"--sanitize-report={bench.directory / 'many'}.{kind}" for kind in ("json", "xml", "html")))
    command = large.pytest(*options, shows=shows)
    ours, theirs = bench.once_each(command, small.pytest(*options, shows=rf"\b{few} passed"))
    yield Row(f"{10 * few:,} clean tests, with JSON, JUnit and HTML reports", ours, f"{few:,}", theirs, 10)
    memory = bench.peak_megabytes(command), bench.peak_megabytes(large.by_hand(shows=shows))
    yield Row(f"The controller's peak memory, {10 * few:,} tests", memory[0], BY_HAND, memory[1], 1.5, "MB")


def many_findings(bench: Bench) -> Iterator[Row]:
    """time at ten times the findings"""
    few = bench.size(500)
    options = (ASAN, "--sanitize-reruns=0", f"--sanitize-report={bench.directory / 'findings.json'}")
    commands = [
        generated(bench, count, count).pytest(*options, shows=rf"\b{count:,} defects", status=1)
        for count in (10 * few, few)
    ]
    ours, theirs = bench.once_each(*commands)
    yield Row(f"{10 * few:,} crashes, each a defect of its own", ours, f"{few:,}", theirs, 11)


def long_history(bench: Bench) -> Iterator[Row]:
    """time at ten times the history"""
    tests, subject = bench.size(5000), generated(bench, 2)
    results = tuple(TestResult("", f"tests/test_old.py::test[{n}]", Outcome.PASSED, runs=1) for n in range(tests))
    runs, listings = [], []
    for sessions in (200, 20):
        path = bench.directory / f"history-{sessions}.sqlite"
        path.unlink(missing_ok=True)
        for session in range(sessions):
            History(path).record(Report((Run("", ("asan",), code=str(session)),), results))
        runs.append(subject.pytest(ASAN, f"--sanitize-history={path}", ONE_TEST, shows=r"\b1 passed"))
        listing = (subject.bin / "pytest-sanitize", "history", f"--history={path}")
        listings.append(Command(listing, subject.root, "never failed"))
    for work, commands in (("One test", runs), ("`pytest-sanitize history`", listings)):
        ours, theirs = bench.medians(*commands)
        yield Row(f"{work}, after {200 * tests:,} recorded runs", ours, f"after {20 * tests:,}", theirs, 10)


COMPARISONS = {
    comparison.__name__.replace("_", "-"): comparison
    for comparison in (
        clean,
        multidict,
        pillow,
        one,
        crashes,
        repeat,
        valgrind,
        leaks,
        refs,
        inject,
        coverage,
        changed,
        rebuild,
        python_edit,
        native,
        bounds,
        inert,
        many_tests,
        many_findings,
        long_history,
        parse,
    )
}
