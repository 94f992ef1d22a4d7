"""One GoogleTest executable, declared in many ways. MODE makes it misbehave."""

import pytest

SOURCE = r"""
    #include <gtest/gtest.h>
    #include <sys/wait.h>
    #include <unistd.h>

    static bool mode(const char *name) { return getenv("MODE") && !strcmp(getenv("MODE"), name); }
    static int *volatile shared;
    static int runs;
    static void mark(const char *file) {
        FILE *marks = fopen(file, "a");
        fputc('.', marks);
        fclose(marks);
    }

    class Many : public testing::TestWithParam<int> {};
    TEST_P(Many, pass) {}
    INSTANTIATE_TEST_SUITE_P(Quick, Many, testing::Range(0, 200));
    TEST(Alone, first) { EXPECT_EQ(runs++, 0); }
    TEST(Alone, second) { EXPECT_EQ(runs++, 0); }
    static void start_once() { static int starts; if (starts++) abort(); }
    TEST(Once, first) { start_once(); }
    TEST(Once, second) { start_once(); }
    TEST(Order, frees) { delete (shared = new int); }
    TEST(Order, uses) { if (shared) *shared = 1; }
    TEST(Lose, keeps) { shared = new int; }
    TEST(Lose, forgets) { shared = nullptr; }
    TEST(Trouble, exits) { exit(0); }
    TEST(Trouble, hangs) { pause(); }
    TEST(Trouble, innocent) { mark("repeats"); }
    TEST(Trouble, leaves_a_process) { if (!fork()) { pause(); } }
    TEST(Trouble, child_crashes) { if (!fork()) *(volatile int *)8 = 1; else wait(nullptr); }
    struct Unready : testing::Test { static void SetUpTestSuite() { FAIL() << "no database"; } };
    TEST_F(Unready, any) {}

    int main(int count, char **words) {
        if (mode("counted")) mark("starts");
        if (mode("garbage")) return puts("\x01\xff not a list") < 0;
        if (mode("hang")) pause();
        if (mode("crash")) abort();
        if (mode("leak")) for (int copy = 0; copy < 4; copy++) puts(strdup("lost"));
        testing::InitGoogleTest(&count, words);
        return RUN_ALL_TESTS();
    }
"""
CMAKE = """
    find_package(GTest REQUIRED)
    include(GoogleTest)
    add_executable(suite suite.cpp)
    target_link_libraries(suite GTest::gtest)
    gtest_discover_tests(suite TEST_FILTER Quick*:Alone*:Once* PROPERTIES ENVIRONMENT MODE=counted)
    foreach(mode garbage hang crash leak)
      add_test(NAME ${mode} COMMAND suite --gtest_filter=Quick/Many.pass/?)
      set_tests_properties(${mode} PROPERTIES ENVIRONMENT MODE=${mode} TIMEOUT 2)
    endforeach()
    foreach(name Order Lose Trouble Unready)
      add_test(NAME ${name} COMMAND suite --gtest_filter=${name}.*)
    endforeach()
    set_tests_properties(Trouble PROPERTIES TIMEOUT 2)
    add_test(NAME wrapped COMMAND ${CMAKE_SOURCE_DIR}/forward.sh $<TARGET_FILE:suite> --gtest_filter=Order.*)
    add_test(NAME sealed COMMAND ${CMAKE_SOURCE_DIR}/sealed.sh $<TARGET_FILE:suite>)
"""
FILES = {
    "suite.cpp": SOURCE,
    "forward.sh": '#!/bin/sh\n"$@"\n',
    "sealed.sh": '#!/bin/sh\n"$1" --gtest_filter=Alone.first\n',
}


@pytest.fixture(scope="module")
def project(sandbox):
    return sandbox.project("batches", CMAKE, FILES, "CXX")


@pytest.fixture(scope="module")
def result(sandbox, project):
    return sandbox.pytest(project, "asan")


@pytest.fixture(scope="module")
def build(sandbox, result):
    return next(sandbox.directory.glob("cache/**/tree/suite")).parent


def test_discovered_tests_share_a_few_processes(result, build):
    assert sum("::suite::Quick/" in name for name in result.ids) == 200
    assert len((build / "starts").read_text()) <= 25


def test_discovered_tests_may_count_on_a_process_of_their_own(result):
    assert {result.outcomes[name] for name in ("Alone.first", "Alone.second", "Once.first", "Once.second")} == {
        "passed"
    }


@pytest.mark.parametrize("target", ["Order", "wrapped"])
def test_a_crash_that_needs_an_earlier_case_is_kept(result, target):
    (finding,) = result.findings(f"{target}::Order.uses")
    assert finding["kind"] == "heap-use-after-free"
    assert "after Order.frees in one process" in " ".join(finding["notes"])
    assert result.test(f"{target}::Order.frees")["outcome"] == "passed"


def test_a_case_that_crashes_only_after_another_is_order_dependent(sandbox, project):
    result = sandbox.pytest(project, "asan", "--sanitize-reruns=2", "--sanitize-flaky=pass", "-k", "wrapped")
    test = result.test("wrapped::Order.uses")
    assert (test["outcome"], test["verdict"]) == ("failed", "order-dependent")
    assert test["after"] == [result.test("wrapped::Order.frees")["nodeid"]]


def test_a_leak_that_needs_two_cases_goes_to_the_one_that_allocated(result):
    assert (result.kinds("Lose.keeps"), result.kinds("Lose.forgets")) == (["memory-leak"], [])


def test_a_leak_outside_every_case_blames_none(result):
    assert {test["outcome"] for test in result.report["tests"] if "::leak::" in test["nodeid"]} == {"passed"}
    assert [found["kind"] for found in result.report["findings"] if not found["tests"]] == ["memory-leak"]


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ("exits", ["unexpected-exit"]),
        ("hangs", ["timeout"]),
        ("innocent", []),
        ("leaves_a_process", ["leaked-process"]),
        ("child_crashes", ["segv"]),
    ],
)
def test_trouble_stays_with_its_case(result, case, kinds):
    assert result.kinds(f"Trouble.{case}") == kinds


def test_a_failed_suite_set_up_fails_its_cases(result):
    assert result.outcomes["Unready.any"] == "failed"
    assert "no database" in result.test("Unready.any")["message"]


@pytest.mark.parametrize(
    ("target", "cause"), [("garbage", "not a list"), ("hang", "did not answer in 2 s"), ("crash", "it crashed")]
)
def test_a_lister_that_fails_is_an_error_of_its_target(result, target, cause):
    test = result.test(f"CMakeLists.txt::{target}")
    assert test["outcome"] == "error"
    assert cause in test["message"] + str(result.findings(f"CMakeLists.txt::{target}"))


def test_a_wrapper_that_passes_no_arguments_on_is_one_test(result):
    assert result.outcomes["sealed"] == "passed"


def test_repeats_really_run(sandbox, project, build):
    (build / "repeats").unlink()
    repeated = sandbox.pytest(project, "asan", "--sanitize-repeat=4", "CMakeLists.txt::Trouble::Trouble.innocent")
    assert repeated.test("innocent")["runs"] == 4
    assert (build / "repeats").read_text() == "...."


def test_an_executable_is_collected_with_the_users_arguments(sandbox, build, tmp_path):
    options = [f"--sanitize-native={build / 'suite'}", "--sanitize-native-arg=--gtest_filter=Alone.*"]
    alone = sandbox.pytest(tmp_path, "asan", f"--rootdir={tmp_path}", *options)
    assert alone.outcomes == {"Alone.first": "passed", "Alone.second": "failed"}, alone.output
