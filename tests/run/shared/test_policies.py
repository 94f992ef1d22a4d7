"""Markers, ignored kinds, suppressions, baselines and shards."""

import subprocess
import sys

import pytest
from support.projects import compiler
from support.suites import line_of

MARKED = """
@pytest.mark.sanitize_skip("asan", reason="too slow")
def test_skipped(): bugs.overflow()
@pytest.mark.sanitize_skip("tsan")
def test_skipped_elsewhere(): pass
@pytest.mark.sanitize_xfail(kind="heap-buffer-overflow")
def test_expected(): bugs.overflow()
@pytest.mark.sanitize_xfail("segv")
def test_other_kind(): bugs.overflow()
@pytest.mark.sanitize_xfail(tool="ubsan")
def test_other_tool(): bugs.overflow()
@pytest.mark.sanitize_xfail
def test_expected_but_asserts(): bugs.add(1); assert 0
@pytest.mark.sanitize_xfail
def test_lenient(): pass
@pytest.mark.sanitize_xfail(strict=True)
def test_strict(): pass
"""
TWO_DEFECTS = "def test_add(): bugs.add(1)\ndef test_crash(): bugs.overflow()\n"


def test_markers(suite):
    result = suite.write(MARKED).run("asan,ubsan")
    failed = ["test_other_kind", "test_other_tool", "test_expected_but_asserts", "test_strict"]
    others = {"test_skipped": "skipped", "test_expected": "xfailed", "test_lenient": "xpassed"}
    assert result.not_passed == dict.fromkeys(failed, "failed") | others, result
    assert suite.run("asan,ubsan", "test_it.py::test_expected").status == 0


def test_a_test_that_an_ignored_kind_killed_does_not_pass(suite):
    result = suite.write(TWO_DEFECTS).run(
        "asan,ubsan", "--sanitize-ignore=signed-integer-overflow,heap-buffer-overflow,sgev"
    )
    assert (result.status, result.not_passed) == (0, {"test_crash": "xfailed"})
    assert "ignoring signed-integer-overflow, heap-buffer-overflow" in result.output
    assert "sgev is no known kind, so ignoring it may do nothing; the nearest is segv" in result.output


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_both_compilers_rearm_and_take_suppressions_as_windows_saves_them(suite, family):
    suite.write(TWO_DEFECTS + "def test_add_again(): bugs.add(1)")
    suite.write("def test_a(): bugs.add(1)\ndef test_b(): bugs.add(2)", "test_more.py")
    result = suite.run("asan,ubsan", CC=compiler(family))
    assert set(result.outcomes.values()) == {"failed"}
    assert sorted(result.places()) == [
        ("heap-buffer-overflow", line_of("overflow")),
        ("signed-integer-overflow", line_of("add")),
    ]
    (suite.root / "known.supp").write_text("# known\r\nsigned-integer-overflow:add\r\n", "utf-16")
    result = suite.run("asan,ubsan", "--sanitize-suppressions=ubsan:known.supp", CC=compiler(family))
    assert result.places() == [("heap-buffer-overflow", line_of("overflow"))], result


def test_the_users_own_options_count(suite):
    suite.write("def test_big(): bytearray(50 << 20)")
    result = suite.run("asan", ASAN_OPTIONS="max_allocation_size_mb=40:allocator_may_return_null=0:log_path=stderr")
    assert [finding["kind"] for finding in result.findings()] == ["allocation-size-too-big"], result


def test_a_baseline_passes_known_findings_only(suite):
    suite.write(TWO_DEFECTS).run("asan,ubsan")
    command = [sys.executable, "-m", "pytest_sanitize", "baseline", "../report.json", "--output=known.toml"]
    subprocess.run(command, cwd=suite.root, check=True)
    result = suite.run("asan,ubsan", "--sanitize-baseline=known.toml")
    assert (result.status, result.not_passed) == (0, {"test_crash": "xfailed"}), result
    result = suite.write("def test_new(): bugs.segv()").run("asan,ubsan", "--sanitize-baseline=known.toml")
    assert result.status == 1
    assert result.output.count("no longer occurs") == 2


def test_shards_are_disjoint_and_complete_in_any_order(suite):
    suite.write("@pytest.mark.parametrize('name', set('abcde'))\ndef test_it(name): pass")
    parts = [suite.run("none", f"--sanitize-shard={part}/2", PYTHONHASHSEED=str(part)) for part in (1, 2)]
    assert sorted(name for part in parts for name in part.outcomes) == [f"test_it[{name}]" for name in "abcde"]
    assert suite.run("none", "--sanitize-shard=6/6").status == 0


@pytest.mark.parametrize(
    ("tools", "options", "words"),
    [
        ("asna", [], "did you mean asan"),
        ("asan,tsan", [], "matrix"),
        ("msan", [], "CPython included"),
        ("asan", ["--sanitize-repeat=0"], "a count from 1"),
        ("asan", ["--sanitize-repeat=-3"], "a count from 1"),
        ("asan", ["--sanitize-repeat=soon"], "a count from 1"),
        ("asan", ["--sanitize-repeat=2", "--sanitize-reruns=2"], "only one"),
        ("asan", ["--sanitize-timeout=long"], "90s"),
        ("asan", ["--sanitize-shard=3/2"], "K/N"),
        ("asan", ["--sanitize-report=/proc/report.json"], "/proc"),
        ("asan", ["--sanitize-suppressions=asan:missing"], "does not exist"),
        ("asan", ["--sanitize-suppressions=asan:test_it.py"], "TYPE:PATTERN"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(suite, tools, options, words):
    result = suite.write("def test_one(): open('ran', 'w').close()").run(tools, *options)
    assert (result.status, (suite.root / "ran").exists()) == (4, False), result
    assert words in result.output
    assert "remedy: " in result.output
    assert "Traceback" not in result.output
