import json
import os
import subprocess

import pytest
from support.projects import compiler, python_link_flags

ONE_TEST = "add_executable(check check.c)\nadd_test(NAME check COMMAND check)\n"
CLEAN = "int main(void) { return 0; }\n"


def test_an_edit_is_built_even_with_an_old_modification_time(sandbox):
    project = sandbox.project("caché dir", ONE_TEST, {"check.c": CLEAN})
    assert sandbox.pytest(project, "asan").status == 0
    (project / "check.c").write_text(CLEAN.replace("0", "1"))
    os.utime(project / "check.c", (1e9, 1e9))
    assert sandbox.pytest(project, "asan").outcomes == {"check": "failed"}


@pytest.mark.parametrize(
    ("name", "cmake", "message"),
    [("unconfigured", 'message(FATAL_ERROR "no libwidget")', "no libwidget"), ("unbuilt", ONE_TEST, "check.c:1")],
)
def test_a_failed_configure_or_build_ends_with_the_tools_message(sandbox, name, cmake, message):
    result = sandbox.pytest(sandbox.project(name, cmake, {"check.c": "int main( {"}), "asan")
    assert result.status == 4
    assert message in result.output
    assert "Traceback" not in result.output


def test_a_preset_options_and_arguments_reach_the_test(sandbox):
    cmake = """
        add_executable(probe probe.c)
        add_test(NAME words COMMAND probe print ${FIRST} ${SECOND})
        set_tests_properties(words PROPERTIES PASS_REGULAR_EXPRESSION "^preset.option.argument")
    """
    preset = {
        "name": "ci",
        "binaryDir": "out",
        "cacheVariables": {"FIRST": "preset", "CMAKE_C_COMPILER": "/usr/bin/cc"},
    }
    presets = json.dumps({"version": 3, "configurePresets": [preset]})
    project = sandbox.project("preset", cmake, {"CMakePresets.json": presets})
    options = ["--sanitize-preset=ci", "--sanitize-configure=-DSECOND=option", "--sanitize-native-arg=argument"]
    result = sandbox.pytest(project, "asan", *options)
    assert (result.status, result.outcomes) == (0, {"words": "passed"}), result.output
    assert not (project / "out").exists()


def test_tests_that_are_switched_off_get_a_hint_and_are_found_in_a_subdirectory(sandbox):
    top = "cmake_minimum_required(VERSION 3.18)\nproject(a C)\noption(WITH_TESTS tests)\n"
    files = {
        "CMakeLists.txt": f"{top}if(WITH_TESTS)\nadd_subdirectory(unit)\nendif()\n",
        "unit/CMakeLists.txt": f"enable_testing()\n{ONE_TEST}",
        "unit/check.c": CLEAN,
    }
    project = sandbox.project("optional", "", files)
    without = sandbox.pytest(project, "asan")
    assert without.status == 5 and "remedy: try --sanitize-configure=-DWITH_TESTS=ON" in without.output
    assert sandbox.pytest(project, "asan", "--sanitize-configure=-DWITH_TESTS=ON").ids == ["unit/CMakeLists.txt::check"]


def test_a_project_that_declares_no_tests_has_those_of_its_framework_executables(sandbox):
    cmake = """
        add_executable(tool probe.c)
        add_executable(unit unit.cpp)
        target_link_libraries(unit gtest_main gtest)
    """
    project = sandbox.project("undeclared", cmake, {"unit.cpp": "#include <gtest/gtest.h>\nTEST(A, b) {}\n"}, "C CXX")
    result = sandbox.pytest(project, "none")
    assert (result.status, result.ids) == (0, ["CMakeLists.txt::unit::A.b"]), result.output


def test_an_existing_build_directory_is_used_as_it_is_and_must_be_instrumented(sandbox):
    project = sandbox.project("prebuilt", ONE_TEST, {"check.c": CLEAN})
    subprocess.run(["cmake", "-B", "build"], cwd=project, check=True, capture_output=True)
    subprocess.run(["cmake", "--build", "build"], cwd=project, check=True, capture_output=True)
    plain = sandbox.pytest(project, "valgrind", "--sanitize-native=build")
    assert (plain.status, plain.ids) == (0, ["CMakeLists.txt::check"]), plain.output
    assert sandbox.pytest(project, "asan", "--sanitize-native=build").status == 4


@pytest.mark.parametrize("path", ["absent", "notes.txt", "."])
def test_a_path_that_is_no_native_project_is_refused(sandbox, tmp_path, path):
    (tmp_path / "notes.txt").write_text("text")
    result = sandbox.pytest(tmp_path, "asan", f"--sanitize-native={path}")
    assert result.status == 4
    assert "remedy: give --sanitize-native" in result.output


def test_msan_finds_an_uninitialised_value_with_clang(sandbox):
    source = "#include <stdlib.h>\nint main(void) {\n    int *number = malloc(4);\n    if (*number) return 2;\n}\n"
    result = sandbox.pytest(sandbox.project("memory", ONE_TEST, {"check.c": source}), "msan")
    (finding,) = result.findings("::check")
    assert (finding["tool"], finding["location"]["line"]) == ("msan", 4)


def test_lsan_alone_gives_the_line_of_a_leak_through_libc(sandbox):
    project = sandbox.project("leaky", "add_executable(probe probe.c)\nadd_test(NAME leak COMMAND probe leak)")
    assert [finding["location"]["line"] for finding in sandbox.pytest(project, "lsan").findings("::leak")] == [16]


def test_a_script_hides_nothing_of_the_program_that_it_starts(sandbox):
    cmake = f"""
        add_executable(probe probe.c)
        add_executable(jump jump.c)
        add_executable(embeds embeds.c)
        target_link_libraries(embeds {" ".join(python_link_flags())})
        add_test(NAME own_options COMMAND sh -c "ASAN_OPTIONS=detect_leaks=0 $<TARGET_FILE:probe> exit 0")
        add_test(NAME null_call COMMAND sh -c "$<TARGET_FILE:jump> || true")
        add_test(NAME embeds_python COMMAND sh -c "$<TARGET_FILE:embeds>")
    """
    files = {
        "jump.c": "int (*function)(void);\nint main(void) { return function(); }",
        "embeds.c": "void Py_Initialize(void);\nint main(void) { Py_Initialize(); return 3; }",
    }
    result = sandbox.pytest(sandbox.project("scripts", cmake, files), "asan", "--sanitize-leaks=off")
    assert result.outcomes == {"own_options": "passed", "null_call": "failed", "embeds_python": "failed"}, result.output
    assert (result.kinds("null_call"), "status 3" in result.test("embeds_python")["message"]) == (["segv"], True)


def test_a_fuzz_target_keeps_its_main(sandbox):
    cmake = """
        add_executable(fuzz fuzz.c)
        target_link_options(fuzz PRIVATE -fsanitize=fuzzer,address)
        add_test(NAME corpus COMMAND fuzz ${CMAKE_SOURCE_DIR}/fuzz.c)
    """
    source = "int LLVMFuzzerTestOneInput(const char *data, unsigned long size) {\n    return data[size] * 0;\n}"
    result = sandbox.pytest(sandbox.project("fuzzed", cmake, {"fuzz.c": source}), "asan", CC=compiler("clang"))
    assert result.kinds("::corpus") == ["heap-buffer-overflow"], result.output
