"""--sanitize-inject=alloc, on the planted defects of error_paths.c and on a CMake project."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
from support.manual import CHECKOUT
from support.projects import PLAIN, Checkout, compiler
from support.suites import PYTEST, Suite

from pytest_sanitize.analysis.baseline import Baseline
from pytest_sanitize.model import Finding, Frame, Injection, Location, Report, Role, Run, Stack
from pytest_sanitize.report import json_file
from pytest_sanitize.report.formats import html, junit, markdown, sarif
from pytest_sanitize.run.checks.injection.story import reason_to_leave_out

SOURCE = (CHECKOUT / "tests/support/error_paths.c").read_text()
INJECT = "--sanitize-inject=alloc"
TESTS = """
import ctypes

def test_slow_unchecked():
    time.sleep(0.6)
    bugs.unchecked(0)

@pytest.mark.parametrize("name", ["unchecked", "unchecked_object", "twice", "leaky", "one_line", "stray", "wrapped"])
def test_call(name):
    getattr(bugs, name)(0)

def test_swallows_errors():
    try:
        bugs.silent(0)
    except Exception:
        pass

def test_slot():
    -bugs.get_number(0)

def test_copes():
    assert bugs.copes(lambda: [str(number) for number in range(20)])

def test_callback_raises():
    with pytest.raises(ZeroDivisionError):
        bugs.copes(lambda: 1 / 0)

def test_earlier_calls():
    bugs.second_call(0), bugs.first_call(False)

def test_later_call():
    bugs.second_call(0)

def test_foreign():
    bugs.foreign(ctypes.cast(ctypes.CDLL("./careless.so").careless, ctypes.c_void_p).value)
"""


def line(name):
    (number,) = (number for number, text in enumerate(SOURCE.splitlines(), 1) if text.endswith(f"/* {name} */"))
    return number


def stories(report):
    """The kind, the failed line and the finding's own line."""
    return {(it["kind"], it["injected"]["line"], it["location"]["line"]) for it in report["findings"]}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    shared = tmp_path_factory.mktemp("injection")
    root = Checkout.of(shared, {**PLAIN, "src/fast.c": SOURCE}, "the prøject").root
    careless = "#include <stdlib.h>\nvoid careless(void) { char *block = malloc(1); *block = 0; free(block); }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", root / "careless.so"], input=careless.encode(), check=True
    )
    env = {"XDG_CACHE_HOME": str(shared / "the caché"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    suite = Suite(root, None, env).write("[pytest]\nfilterwarnings = error\ntestpaths = test_it.py\n", "pytest.ini")
    return suite.write(TESTS)


@pytest.fixture(scope="module")
def run(suite):
    return suite.run("asan,lsan", INJECT, "--sanitize-show-left-out")


def test_each_defect_of_an_error_path_is_found_with_both_of_its_lines(run):
    assert stories(run.report) == {
        ("segv", line("unchecked"), line("unchecked use")),
        ("segv", line("unchecked_object"), line("unchecked_object use")),
        ("double-free", line("twice"), line("twice use")),
        ("memory-leak", line("leaky"), line("leaky") - 2),
        ("memory-leak", line("one_line"), line("one_line")),
        ("stray-exception", line("stray_in_slot"), line("stray_in_slot")),
        ("missing-exception", line("silent"), line("silent")),
        ("stray-exception", line("stray"), line("stray")),
        ("segv", line("wrapper"), line("wrapped use")),
        ("segv", line("import"), line("import use")),
    }, run
    assert run.status == 1
    story = f"at src/fast.c:{line('unchecked')} fails, then src/fast.c:{line('unchecked use')} dereferences NULL"
    assert story in run.output


def test_a_site_is_tried_once_with_its_cheapest_test(run):
    assert run.outcomes["test_slow_unchecked"] == "passed"
    assert [each["count"] for each in run.findings("test_call[unchecked]")] == [1]


def test_injected_runs_count_toward_no_rate(run):
    test = run.test("test_call[unchecked]")
    assert (test["outcome"], test["verdict"], test["runs"], test["failures"]) == ("failed", "passed", 1, 0)


def test_the_summary_counts_the_sites_and_names_those_that_could_not_be_tried(run):
    # Where CPython itself allocates differs a little between its versions.
    by_version = {(3, 10): (18, 17, 6, 1), (3, 15): (17, 16, 5, 1)}
    sites, tried, handled, left_out = by_version.get(sys.version_info[:2], (18, 17, 5, 2))
    counts = {"sites": sites, "tried": tried, "failed": 10, "left_out": left_out, "only": None}
    assert run.report["runs"][0]["injection"] == counts, run
    outcomes = f"{handled} handled, 10 failed, {left_out} left out"
    assert f"{sites} allocation sites reached, {tried} tried: {outcomes}" in run.output
    assert f"when it runs alone: src/fast.c:{line('second_call')}\n" in run.output


def test_a_crash_in_the_dependency_that_allocated_is_left_out(run):
    assert f"test_foreign: segv after a failed allocation at src/fast.c:{line('foreign')}" in run.output


def test_a_crash_within_cythons_own_helpers_is_left_out():
    line, helper = (
        Frame("pack", "a.pyx", 7, "a.so", offset=70, own=True),
        Frame("__Pyx_Any", "a.c", 900, "a.so", offset=5),
    )
    later = replace(line, line=9, offset=90)

    def reason(allocating, crashing):
        return reason_to_leave_out(
            Finding("asan", "segv", "", (Stack(Role.ERROR, crashing),)), allocating, False, False
        )

    assert "Cython" in reason((helper, line), (helper, later))
    assert reason((line,), (helper, later)) is None
    assert reason((helper, line), (later,)) is None


def test_every_format_marks_a_finding_as_injected(run, tmp_path):
    jsonschema.validate(run.report, json.loads((CHECKOUT / "pytest_sanitize/report/report.schema.json").read_text()))
    (path := tmp_path / "report.json").write_text(json.dumps(run.report))
    for writer in (html, junit, markdown, sarif):
        text = writer.render(json_file.load(path))
        assert "if the allocation at" in text
        assert "--sanitize-inject-at=" in text
        assert "injected" in text


def test_the_again_command_repeats_one_failure_with_its_fingerprint_under_clang_too(suite, run):
    (finding,) = run.findings("test_call[wrapped]")
    again = suite.run("asan,lsan", *shlex.split(finding["reproduce"])[2:], CC=compiler("clang"))
    assert [each["fingerprint"] for each in again.findings()] == [finding["fingerprint"]], again
    assert again.report["runs"][0]["injection"]["sites"] == 1


def test_a_baseline_excuses_injected_findings_and_xdist_tries_each_site_once(suite, run):
    baseline = {"baseline": 1, "findings": [{"fingerprint": each["fingerprint"]} for each in run.findings()]}
    suite.write(json.dumps(baseline), "baseline.json")
    chosen = ("-k", "unchecked", "--sanitize-baseline=baseline.json")
    result = suite.run("none", INJECT, "-p", "xdist", "-n2", *chosen)
    assert result.status == 0, result
    assert [(each["known"], each["count"]) for each in result.findings()] == [(True, 1)] * 3


def test_only_a_run_that_tried_every_site_shows_that_an_injected_entry_of_a_baseline_is_gone():
    whole = Run("whole", ("asan",), injection=Injection(2, 2))
    finding = Finding("asan", "segv", "", fingerprint="1", injected=Location("a.c", 1))
    baseline = Baseline.of(Report((whole,), (), (finding,)), Baseline())
    runs = (whole, replace(whole, injection=None), replace(whole, injection=Injection(1, 1, only="a.c:9")))
    assert [len(baseline.unseen((), each.searches)) for each in runs] == [1, 0, 0]


def test_without_a_sanitizer_a_hang_is_found_and_a_line_that_is_not_reached_is_no_pass(suite):
    suite.write("def test_spins(): bugs.spins(0)", "test_hang.py")
    options = ("test_hang.py", "--sanitize-timeout-scale=0.2")
    result = suite.run("none", f"--sanitize-inject-at=src/fast.c:{line('spins')}", *options)
    assert stories(result.report) == {("timeout", line("spins"), line("spins") + 1)}, result
    result = suite.run("none", "--sanitize-inject-at=src/fast.c:1", *options)
    assert result.status == 4
    assert "no test reached an allocation at src/fast.c:1" in result.output


def test_an_import_that_hangs_and_answers_no_signal_is_found(suite):
    suite.write("def test_imported(): pass", "test_stop.py")
    options = (f"--sanitize-inject-at=src/fast.c:{line('import')}", "--sanitize-timeout-scale=0.2", "test_stop.py")
    result = suite.run("none", *options, STOP_IN_IMPORT="1")
    assert [(each["kind"], each["injected"]["line"]) for each in result.findings()] == [("timeout", line("import"))]
    assert result.status == 1, result


def test_with_refs_a_reference_that_the_error_path_keeps_is_found(suite):
    suite.write("KEPT = object()\ndef test_holds_on(): bugs.holds_on(KEPT)", "test_refs.py")
    result = suite.run("refs", f"--sanitize-inject-at=src/fast.c:{line('holds_on')}", "test_refs.py")
    assert stories(result.report) == {("reference-leak", line("holds_on"), line("holds_on use"))}, result


def test_a_known_finding_of_the_test_does_not_hide_what_the_error_path_leaks(suite):
    known = "def test_known():\n    with pytest.raises(SystemError): bugs.no_exception(0)\n    bugs.leaky(0)"
    (finding,) = suite.write(known, "test_known.py").run("none", "test_known.py").findings()
    suite.write(json.dumps({"baseline": 1, "findings": [{"fingerprint": finding["fingerprint"]}]}), "known.json")
    options = (f"--sanitize-inject-at=src/fast.c:{line('leaky')}", "--sanitize-baseline=known.json", "test_known.py")
    result = suite.run("asan,lsan", *options)
    assert [each["kind"] for each in result.findings() if not each["known"]] == ["memory-leak"], result


def test_what_a_test_does_alone_anyway_is_not_laid_to_the_failure(suite):
    suite.write(
        """
        def test_fails():
            bugs.first_call(False)
            assert False

        def test_passes_after_it():
            bugs.first_call(True)
        """,
        "test_alone.py",
    )
    result = suite.run("asan", INJECT, "test_alone.py")
    assert stories(result.report) == {("segv", line("import"), line("import use"))}, result


def test_a_broken_rule_of_the_api_is_a_finding_without_injection(suite):
    suite.write(
        """
        try:
            bugs.no_exception(0)
        except SystemError:
            pass

        def test_missing():
            bugs.no_exception(0)

        def test_harmless_errors_are_let_go():
            import gc
            for message in ("harmless", 1, None) * 10:
                with pytest.raises(SystemError):
                    raise SystemError(*filter(None, [message]))
            gc.collect()
            assert sum(type(each) is SystemError for each in gc.get_objects()) <= 1

        def test_stray_and_caught():
            list(map(SystemError, ["harmless"] * 20))  # After a loop, CPython would not check the call's result.
            with pytest.raises(Exception):
                bugs.with_exception(0)

        def test_of_other_code():
            with pytest.raises(SystemError):
                bugs.copes(list)
                raise SystemError("<built-in function other> returned NULL without setting an exception")
        """,
        "test_rules.py",
    )
    result = suite.run("none", "test_rules.py")
    assert result.places("test_missing") == [("missing-exception", line("no_exception"))], result
    assert result.places("test_stray_and_caught") == [("stray-exception", line("with_exception"))]
    assert result.outcomes["test_of_other_code"] == result.outcomes["test_harmless_errors_are_let_go"] == "passed"
    assert result.findings("test_missing")[0]["count"] == 2  # Once at import.
    assert not any(each["injected"] for each in result.findings())


def test_debug_stops_at_the_injected_crash(suite):
    options = ["--sanitize=none", f"--sanitize-inject-at=src/fast.c:{line('unchecked')}", "--batch"]
    command = [sys.executable, "-m", "pytest_sanitize", "debug", *options, "test_it.py::test_call[unchecked]"]
    env = suite.environment(PYTEST_ADDOPTS=shlex.join([*PYTEST[3:], "--sanitize-build-isolation=off"]))
    done = subprocess.run(command, cwd=suite.root, env=env, capture_output=True, text=True)
    assert "stopped at SIGSEGV" in done.stdout, done
    assert "block = 0x0" in done.stdout
    assert "ld.so" not in done.stdout


LIBRARY = """\
#include <stdlib.h>
int *careful(void) { return (int *)calloc(1, sizeof(int)); }
int careless(void) {
    int *block = (int *)calloc(1, sizeof(int));
    int value = *block;
    free(block);
    return value;
}
int leaky(void) {
    char *first = new char;
    char *second = new char[2];
    delete first, delete[] second;
    return 0;
}
int promises(void) noexcept {
    delete new int;
    return 0;
}
"""
NATIVE_TEST = """\
#include <assert.h>
#include <stdlib.h>
int *careful(void), careless(void), leaky(void), promises(void) noexcept;
int main(int count, char **words) {
    int *own = (int *)malloc(4), *first = careful();
    *own = *first;
    try { leaky(); } catch (...) { return free(own), free(first), 1; }
    free(own), free(first);
    return careless() + promises();
}
"""


def test_a_native_test_shows_the_defects_of_its_library_and_none_of_its_own(sandbox):
    cmake = "add_executable(it lib.cpp test_lib.cpp)\nadd_test(NAME it COMMAND it)"
    root = sandbox.project("injected", cmake, {"lib.cpp": LIBRARY, "test_lib.cpp": NATIVE_TEST}, "CXX")
    result = sandbox.pytest(root, "asan", INJECT)
    assert stories(result.report) == {("segv", 4, 5), ("memory-leak", 11, 10), ("uncaught-exception", 16, 16)}, (
        result.output
    )
    assert {Path(each["injected"]["file"]).name for each in result.report["findings"]} == {"lib.cpp"}
