"""The examples in native_fixtures, run as their READMEs say."""

import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Example:
    name: str
    output: str
    report: dict

    def test(self, ending):
        (test,) = (test for test in self.report["tests"] if test["nodeid"].endswith(ending))
        return test

    def findings(self, ending):
        fingerprints = self.test(ending)["findings"]
        return [finding for finding in self.report["findings"] if finding["fingerprint"] in fingerprints]

    def line(self, finding):
        """The text of the line that a finding points at."""
        place = finding["location"]
        source = CHECKOUT / "native_fixtures" / self.name / place["file"]
        return source.read_text().splitlines()[place["line"] - 1].strip()

    @property
    def failed(self):
        return {test["nodeid"].rpartition("::")[2] for test in self.report["tests"] if test["outcome"] != "passed"}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    # Go's own cache would follow XDG_CACHE_HOME, and its runtime would be compiled anew.
    go_cache = subprocess.check_output(["go", "env", "GOCACHE"], text=True).strip()
    variables = {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")), "GOCACHE": go_cache}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "GITHUB_ACTIONS": ""}

    def run(tool, name, *options):
        scratch = tmp_path_factory.mktemp(name)
        command = [sys.executable, "-m", "pytest", "-p", "sanitize", f"--sanitize={tool}", f"native_fixtures/{name}"]
        command += [f"--sanitize-report={scratch / 'report.json'}", "-o", f"cache_dir={scratch}", *options]
        done = subprocess.run(command, cwd=CHECKOUT, env=os.environ | variables, capture_output=True, text=True)
        output = done.stdout + done.stderr
        print(output)
        assert done.returncode == 1
        return Example(name, output, json.loads((scratch / "report.json").read_text()))

    return run


def test_each_memory_error_fails_its_own_test_at_its_line(example):
    run = example("asan,ubsan", "memory_errors", "--sanitize-reruns=1", "--sanitize-build-isolation=off")
    expected = {
        "test_many_words[broken]": ("heap-use-after-free", "if (entry && strcmp(entry->word, word) == 0)"),
        "test_long_key[broken]": ("heap-buffer-overflow", "key[length] = '\\0';"),
        "test_long_word_has_a_bucket[broken]": ("signed-integer-overflow", "hash = hash * 31 ^ *word;"),
    }
    assert {test: (found["kind"], run.line(found)) for test in run.failed for found in run.findings(test)} == expected
    assert {run.test(test)["verdict"] for test in run.failed} == {"broken"}


def test_the_race_is_flaky_under_asan(example):
    # It fails about every other run, so 40 runs are never all alike in practice.
    run = example("asan", "stats_string_race", "--sanitize-repeat=40", "-k", "served")
    test = "test_status_is_served_during_a_task[broken]"
    assert run.failed == {test}
    assert (run.test(test)["verdict"], run.test(test)["runs"]) == ("flaky", 40)
    # Now and then the map goes during the look-up, and then that line is named too.
    assert {found["kind"] for found in run.findings(test)} == {"heap-use-after-free"}
    assert any("make_reply" in run.line(found) for found in run.findings(test))


def test_a_worker_that_dies_of_the_race_fails_the_test_although_its_parent_retries(example):
    run = example("asan", "stats_string_race", "--sanitize-repeat=60", "-x", "-k", "retries and broken")
    findings = run.findings("test_parent_retries_a_worker_that_died[broken]")
    assert {found["kind"] for found in findings} == {"heap-use-after-free"}
    assert all("python" in found["process"] for found in findings)
    assert "AssertionError" not in run.output


def test_the_race_is_broken_under_tsan_in_the_worker_and_in_a_child(example):
    run = example("tsan", "stats_string_race", "--sanitize-reruns=4")
    assert run.failed == {
        "test_status_is_served_during_a_task[broken]",
        "test_parent_retries_a_worker_that_died[broken]",
    }
    for test in run.failed:
        assert (run.test(test)["verdict"], run.test(test)["failures"]) == ("broken", 5)
        races = [found for found in run.findings(test) if found["kind"] == "data-race"]
        assert {found["location"]["file"] for found in races} == {"src/stats.cpp"}


def test_asan_names_the_line_that_corrupts_the_heap(example):
    run = example("asan", "heap_corruption", "--sanitize-reruns=1")
    assert run.failed == {"test_a_node_is_registered[broken]"}
    (finding,) = run.findings("test_a_node_is_registered[broken]")
    assert (finding["kind"], run.line(finding)) == ("heap-buffer-overflow", "node->name[length] = '\\0';")


def test_without_a_sanitizer_the_innocent_test_aborts_and_the_guilty_one_is_found(example):
    run = example("none", "heap_corruption")
    assert run.failed == {"test_tasks_are_scheduled[broken]"}
    victim = run.test("test_tasks_are_scheduled[broken]")
    assert victim["verdict"] == "order-dependent"
    assert victim["after"] == ["tests/test_scheduler.py::test_a_node_is_registered[broken]"]
    (finding,) = run.findings("test_tasks_are_scheduled[broken]")
    assert (finding["tool"], finding["kind"]) == ("glibc", "heap-corruption")
    assert "malloc(" in run.line(finding)


def test_a_fatal_error_of_go_fails_its_test_and_the_suite_goes_on(example):
    run = example("none", "go_runtime_fatal", "--sanitize-reruns=1", "--sanitize-timeout=60s")
    assert run.failed == {"test_a_noisy_frame_is_counted[broken]"} and len(run.report["tests"]) == 3
    (finding,) = run.findings("test_a_noisy_frame_is_counted[broken]")
    assert (finding["tool"], finding["kind"]) == ("go", "fatal-error")
    assert "stack overflow" in finding["message"] and "countFrom" in run.line(finding)


def test_the_orphan_is_blamed_on_its_test_and_its_port_is_freed(example):
    run = example("none", "orphan_port", "--sanitize-reruns=0")
    assert run.failed == {"test_a_training_run_ends[broken]"} and len(run.report["tests"]) == 2
    (finding,) = run.findings("test_a_training_run_ends[broken]")
    assert finding["kind"] == "leaked-process"
    port = re.search(r"trainer_broken (\d+)", finding["message"])[1]
    assert re.search(rf"(port |:){port}\b", finding["message"])
    with socket.socket() as successor:
        successor.bind(("127.0.0.1", int(port)))


def test_the_top_level_project_has_a_target_for_every_cmake_example(tmp_path):
    configure = ["cmake", "-S", CHECKOUT, "-B", tmp_path, "-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(configure, check=True)
    subprocess.run(["cmake", "--build", tmp_path, "--target", "wordtable", "wordtable_fixed"], check=True)
    commands = subprocess.check_output(["ninja", "-C", tmp_path, "-t", "commands"], text=True)
    examples = {path.parent.name for path in CHECKOUT.glob("native_fixtures/*/CMakeLists.txt")}
    assert examples and examples <= set(re.findall(r"native_fixtures/(\w+)/", commands))
