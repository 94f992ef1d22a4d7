import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.reports import (
    HOSTILE,
    INTERPRETER,
    OVERFLOW,
    USE_AFTER_FREE,
    failing,
    job,
    own,
    passing,
    sample,
    with_text_everywhere,
)

from pytest_sanitize.model import Binary, FailureCount, Finding, Frame, Location, Report, Role, Run, Stack, Verdict
from pytest_sanitize.report import terminal
from pytest_sanitize.report.kinds import explanation, unknown_kind_notes
from pytest_sanitize.report.lines import plain, show
from pytest_sanitize.wording import percent

EXPECTED = Path(__file__).with_name("expected")


def shown(finding, verbose=False):
    """A finding's text, without the line of advice that every one has."""
    rows = plain(terminal.finding_lines(finding, verbose)).splitlines()
    return "\n".join(row for row in rows if not row.startswith("advice")).rstrip()


def summary(report, verbose=False):
    return plain(terminal.summary_lines(report, verbose))


def test_a_failure_and_the_summary_read_as_the_expected_file():
    report = sample(clean=1208)
    verdict = terminal.verdict_lines(report.tests[0], USE_AFTER_FREE.reproduce)
    lines = [*terminal.finding_lines(USE_AFTER_FREE), (), *verdict, (), *terminal.summary_lines(report)]
    assert plain(lines) + "\n" == (EXPECTED / "failure.txt").read_text()


@pytest.mark.parametrize("detail", ["cfunction_call", "==41==ERROR", explanation("heap-use-after-free")[0]])
def test_only_verbose_shows_foreign_frames_the_raw_report_and_the_explanation(detail):
    assert detail in shown(USE_AFTER_FREE, verbose=True)
    assert detail not in shown(USE_AFTER_FREE)


@pytest.mark.parametrize(
    ("kind", "message", "headline"),
    [
        ("signed-integer-overflow", "signed integer overflow: 1 + 2", "signed-integer-overflow: 1 + 2 (UBSan)"),
        ("stack-overflow", "stack-overflow", "stack-overflow (UBSan)"),
        ("abort", "abort was called twice", "abort: abort was called twice (UBSan)"),
    ],
)
def test_a_headline_says_its_kind_once(kind, message, headline):
    assert shown(Finding("ubsan", kind, message)) == headline


def test_a_file_in_the_cache_has_its_short_name_and_its_whole_path_once():
    callers = (Frame("load", "/cache/1/zip-2.0/api.c", 9, own=True, alias="zip-2.0/api.c"),)
    frames = (Frame("read", "/cache/1/zip-2.0/io.c", 5, own=True, alias="zip-2.0/io.c"), *callers)
    location = Location("/cache/1/zip-2.0/io.c", 5, "read", alias="zip-2.0/io.c")
    assert shown(Finding("asan", "segv", "", (Stack(Role.ERROR, frames),), location=location)).splitlines()[2:] == [
        "zip-2.0/io.c:5 in read",
        "  called from  zip-2.0/api.c:9 in load",
        "file           /cache/1/zip-2.0/io.c:5",
    ]


def test_leaks_through_one_wrapper_are_listed_with_their_callers():
    def leak(line):
        stack = Stack(Role.ERROR, (own("xmalloc", "mem.c", 4), own("load", "a.c", line)))
        return Finding("lsan", "memory-leak", "", (stack,), location=Location("mem.c", 4), fingerprint=str(line))

    rows = summary(Report(findings=(leak(7), leak(9)))).splitlines()[1:]
    assert rows == [f"memory-leak  mem.c:4 from a.c:{line}   1 time" for line in (7, 9)]


def test_a_race_shows_both_accesses_and_where_the_threads_began():
    stacks = (
        Stack(Role.ERROR, (own("bump", "a.c", 5), own("work", "a.c", 9)), "thread T2"),
        Stack(Role.PREVIOUS, (own("peek", "a.c", 2, "return n;"), own("poll", "a.c", 12)), "thread T1"),
        Stack(Role.THREAD, (Frame("pthread_create"), own("start", "a.c", 20)), "thread T1"),
    )
    assert shown(Finding("tsan", "data-race", "", stacks, location=Location("a.c", 5, "bump"))).splitlines()[2:] == [
        "a.c:5 in bump",
        "  called from  a.c:9 in work",
        "races with     thread T1:",
        "               a.c:2 in peek     return n;",
        "               a.c:12 in poll",
        "thread T1 created at",
        "               a.c:20 in start",
    ]


def test_a_timeout_shows_every_thread_even_those_outside_the_project():
    stacks = (
        Stack(Role.ERROR, (own("spin", "a.c", 5),)),
        Stack(Role.THREAD, (Frame("futex_wait", module="libc.so.6"),), "thread 2"),
        Stack(Role.PYTHON, (Frame("wait", "/lib/threading.py", 320),), "thread 2"),
        Stack(Role.PYTHON, (own("test_spin", "test_a.py", 3),), "thread 1"),
    )
    text = shown(Finding("process", "timeout", "", stacks, location=Location("a.c", 5, "spin")))
    assert all(name in text for name in ("spin", "futex_wait", "threading.py:320", "test_a.py:3"))


def test_idle_threads_asides_and_parameter_lists_are_folded_away():
    stacks = (
        Stack(Role.ERROR, (own("bump", "a.c", 5), own("(anonymous namespace)::Pool::run(int, char**)", "a.c", 9))),
        Stack(Role.THREAD, (Frame("futex_wait"),), "thread T3"),
        Stack(Role.THREAD, (own("nap", "a.c", 30),), "as if synchronized via sleep"),
    )
    finding = Finding("tsan", "data-race", "", stacks, location=Location("a.c", 5, "bump"))
    assert shown(finding).splitlines()[3:] == ["  called from  a.c:9 in Pool::run"]
    assert "as if synchronized via sleep\n" in shown(finding, verbose=True)


def test_the_summary_tells_races_at_one_line_apart_and_gives_each_its_share():
    race = replace(OVERFLOW, stacks=(Stack(Role.PREVIOUS, (own("peek", "b.c", 2),)),))
    ways = (FailureCount("segv", 15, "other"), FailureCount("race", 1, race.fingerprint))
    text = summary(Report((job(),), (replace(failing(race.tests[0], race, 16, 30), ways=ways),), (race,)))
    assert "src/hash.c:17 and b.c:2   1 test  flaky, 16 of 30 (1 in this way)" in text


def test_a_location_from_the_freed_stack_is_not_passed_off_as_the_use():
    stacks = (Stack(Role.ERROR, (Frame("__asan_memcpy"), INTERPRETER)), Stack(Role.FREED, (own("drop", "a.c", 7),)))
    text = shown(replace(USE_AFTER_FREE, stacks=stacks, location=Location("a.c", 7, "drop")))
    assert text.splitlines()[-2:] == [
        "happened at    methodobject.c:553 in cfunction_call",
        "freed at       a.c:7 in drop",
    ]


def test_deep_recursion_is_folded():
    direct = (own("walk", "a.c", 3),) * 200
    mutual = (own("odd", "a.c", 8), own("even", "a.c", 14)) * 100
    text = shown(Finding("asan", "stack-overflow", "", (Stack(Role.ERROR, direct + mutual),)))
    assert "a.c:3 in walk (200 times)" in text
    assert "194 more frames" in text
    assert len(text.splitlines()) == 10


def test_notes_the_process_and_the_phase_are_shown():
    text = shown(replace(OVERFLOW, notes=("the ABIs differ",), process="python -c x", when="teardown", known=True))
    assert all(part in text for part in ("the ABIs differ", "python -c x", "during teardown", "baseline"))


def test_a_repeated_defect_points_to_its_first_test():
    assert plain(terminal.brief_lines(OVERFLOW, "t.py::a")).splitlines()[1:] == [
        "src/hash.c:17 in mix",
        "the same defect as in t.py::a",
    ]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (failing("t"), ""),
        (
            failing("t", None, 3, 10),
            "flaky: 3 of 10 runs failed; its rate is 2.8% to 60% (95% interval, not counting the first run)",
        ),
        (
            replace(failing("t", None, 1, 10), verdict=Verdict.ORDER_DEPENDENT, after=("a", "b")),
            "order-dependent: passes alone, fails after a, b",
        ),
        (
            replace(failing("t", None, 12, 12), ways=(FailureCount("segv", 10), FailureCount("assert 0", 2))),
            "broken: failed 12 of 12 runs\n        10 x segv\n         2 x assert 0",
        ),
        (replace(passing("t"), notes=("failed before",)), "note:   failed before"),
    ],
)
def test_verdicts(result, expected):
    assert plain(terminal.verdict_lines(result, "")) == expected


@pytest.mark.parametrize(("rate", "text"), [(0, "0%"), (3.7e-6, "0.00037%"), (0.5428, "54%"), (0.9975, "99.75%")])
def test_a_rate_is_never_rounded_to_certainty(rate, text):
    assert percent(rate) == text


def test_only_an_ignored_kind_that_is_not_listed_gets_a_warning_with_the_nearest():
    notes = unknown_kind_notes(["segv", "memory-leaks", "strcat-param-overlap", "use-after-free", "param-overlap"])
    assert [note.split()[-1] for note in notes] == ["memory-leak", "heap-use-after-free", "memcpy-param-overlap"]


def test_the_summary_has_what_no_failure_shows():
    tests = (failing("t::racy", None, 2, 10), passing("t::a", runs=500), replace(passing("t::b"), notes=("fixed",)))
    findings = (replace(OVERFLOW, tests=(), when="shutdown", known=True),)
    run = job(binaries=(), complete=False, notes=("3 threads",), problems=("no proof",))
    assert summary(Report((run,), tests, findings)).splitlines() == [
        "1 defect (1 known); 1 test failed with no finding; 2 tests clean",
        "signed-integer-overflow  src/hash.c:17   at shutdown  known",
        "t::racy  flaky: 2 of 10 runs failed; its rate is 0.28% to 48% (95% interval, not counting the first run)",
        "t::b  fixed",
        "1 test never failed in 500 runs: its failure rate is below 0.74% (95% interval)",
        "3 threads",
        "the run is incomplete: it stopped before all its tests had run",
        "no proof",
    ]


def test_long_lists_are_cut_unless_verbose():
    report = Report((job(),), tuple(failing(f"t::n{number}", None, 2, 10) for number in range(30)))
    assert "and 10 more" in summary(report)
    assert "t::n29" in summary(report, verbose=True)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text(st.sampled_from(list(":#[ \t\n\r\x1b\x9b\x85\u2028\xa0a")), min_size=1))
@example(HOSTILE)
@example("::stop-commands::x")
def test_no_text_becomes_a_control_character_or_a_github_command(text):
    report = with_text_everywhere(text)
    (finding,) = report.findings
    lines = [*terminal.finding_lines(finding), *terminal.finding_lines(finding, True), *terminal.summary_lines(report)]
    lines += [*terminal.brief_lines(finding, text), *terminal.verdict_lines(report.tests[1], text)]
    for row in plain(lines).split("\n"):
        assert row.replace("\xa0", " ").isprintable()
        assert not row.lstrip().startswith("::")
        assert "##[" not in row


@pytest.mark.parametrize(("variable", "coloured"), [("FORCE_COLOR", True), ("PY_COLORS", True), ("NO_COLOR", False)])
def test_colour_follows_the_variables_that_pytest_obeys(monkeypatch, variable, coloured):
    monkeypatch.setenv(variable, "1")
    stream = io.StringIO()
    show(terminal.finding_lines(OVERFLOW, True) + terminal.summary_lines(sample()), stream)
    assert ("\x1b[1;31msigned-integer-overflow\x1b[0m" in stream.getvalue()) is coloured


def test_what_every_run_imports_pulls_in_no_heavy_library():
    code = "import sys; from pytest_sanitize.report import files, json_file, terminal; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jinja2", "pygments", "junit_xml", "pytest"}.intersection(modules)


def test_the_summary_names_a_module_that_no_test_loaded():
    binaries = (Binary("pkg/_a.abi3.so", ("asan",), True), Binary("pkg/_b.abi3.so", ("asan",), False))
    run = Run("asan", ("asan",), binaries=(*binaries, Binary("bin/tool", ("asan",), False)))
    summary = plain(terminal.summary_lines(Report((run,)), False))
    assert "never loaded, and so not checked: pkg/_b.abi3.so" in summary.splitlines()


def test_the_summary_names_the_test_of_a_defect_with_no_line_and_calls_no_passed_test_failed():
    hang = Finding("process", "timeout", "still running", fingerprint="1", tests=("t.py::test_hangs",))
    retried = replace(passing("t.py::test_retried"), verdict=Verdict.FLAKY, runs=2, failures=1)
    report = Report((job(status=1),), (failing("t.py::test_hangs", hang), retried), (hang,))
    totals, row, *_ = plain(terminal.summary_lines(report, False)).splitlines()
    assert totals.startswith("1 defect in 1 test; 1 test flaky with no finding; 0 tests clean")
    assert row.split()[:2] == ["timeout", "t.py::test_hangs"]


@pytest.mark.parametrize("verbose", [False, True])
def test_the_advice_is_shown_once_in_either_form(verbose):
    assert plain(terminal.finding_lines(USE_AFTER_FREE, verbose)).count(explanation(USE_AFTER_FREE.kind)[1]) == 1


@pytest.mark.parametrize(
    ("change", "pointed"),
    [
        ({}, True),
        ({"kind": "segv"}, True),
        ({"kind": "heap-buffer-overflow"}, False),
        ({"process": ""}, False),
        ({"expected": True}, False),
        ({"tests": ("build/unit::Suite.Case",)}, False),
    ],
)
def test_only_a_child_that_a_python_test_may_have_killed_points_to_the_marker(change, pointed):
    finding = replace(Finding("process", "abort", "", tests=("t.py::a",), process="python (pid 5)"), **change)
    assert (f'sanitize_xfail(kind="{finding.kind}")' in shown(finding)) is pointed


def defect(kind, file, line, tests=1, **fields):
    names = tuple(f"t.py::{kind}{number}" for number in range(tests))
    return Finding("asan", kind, "", location=Location(file, line), fingerprint=f"{file}{line}", tests=names, **fields)


def test_the_worst_defect_comes_first_however_few_tests_hit_it():
    kinds = ["double-free", "segv", "data-race", "never-heard-of", "memory-leak", "pointer-overflow"]
    findings = [defect(kind, "a.c", -number, number) for number, kind in enumerate(kinds, 1)]
    findings += [defect("signed-integer-overflow", "a.c", 1, 207), defect("bad-free", "a.c", 2, known=True)]
    rows = summary(Report(findings=tuple(reversed(findings)))).splitlines()[1:]
    assert [row.split()[0] for row in rows] == [finding.kind for finding in findings]


def test_many_defects_are_listed_by_category_and_then_by_file():
    sums = [defect("signed-integer-overflow", "ab"[line % 2] + ".c", line, line) for line in range(5, 13)]
    others = [defect("double-free", "z.c", 1), defect("invalid-read", "b.c", 2), defect("segv", "a.c", 1, known=True)]
    assert [
        row.split("  ")[row.startswith(" ")] for row in summary(Report(findings=(*sums, *others))).splitlines()[1:]
    ] == [
        *("memory errors (2)", "b.c:2", "z.c:1"),
        *("arithmetic (8)", "a.c:6", "a.c:8", "a.c:10", "a.c:12", "b.c:5", "b.c:7", "b.c:9", "b.c:11"),
        *("defects that fail nothing (1)", "a.c:1"),
    ]


def test_a_missing_verdict_says_why_unless_another_test_gave_the_defect_one():
    slow = replace(failing("t.py::slow", OVERFLOW), why_no_verdict="too slow")
    assert plain(terminal.verdict_lines(slow, "")) == "no verdict: too slow"
    assert "no verdict for 1 defect: too slow" in summary(Report((job(),), (slow,), (OVERFLOW,)))
    assert "no verdict" not in summary(Report((job(),), (slow, failing("t.py::b", OVERFLOW, 3, 3)), (OVERFLOW,)))


def test_a_long_list_of_binaries_is_folded():
    binaries = tuple(Binary(f"m{number}.abi3.so", ("asan",), number < 30) for number in range(60))
    text = summary(Report((job(binaries=binaries),)))
    assert (text.count(".so"), text.count("and 26 more")) == (8, 2)
