"""Quick GoogleTest cases under pytest, beside their executable alone plus as many empty Python tests."""

from __future__ import annotations

from collections.abc import Iterator

from harness import Bench, Command, Row

SOURCE = """
#include <gtest/gtest.h>
class Quick : public testing::TestWithParam<int> {};
TEST_P(Quick, sizes) { EXPECT_EQ(std::string(GetParam(), 'x').size(), size_t(GetParam())); }
INSTANTIATE_TEST_SUITE_P(All, Quick, testing::Range(0, CASES));
"""
CMAKE = """
cmake_minimum_required(VERSION 3.18)
project(quick CXX)
enable_testing()
find_package(GTest REQUIRED)
include(GoogleTest)
add_executable(quick quick.cpp)
target_link_libraries(quick GTest::gtest_main)
if(DISCOVER)
  gtest_discover_tests(quick)
else()
  add_test(NAME quick COMMAND quick)
endif()
"""


def native(bench: Bench) -> Iterator[Row]:
    """native test cases under pytest"""
    cases = bench.size(1000)
    root = bench.directory / f"native-{cases}"
    files = {
        "cpp/CMakeLists.txt": CMAKE,
        "cpp/quick.cpp": SOURCE.replace("CASES", str(cases)),
        "python/test_empty.py": "".join(f"def test_{number}(): pass\n" for number in range(cases)),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    pytest, shows = (bench.environment() / "pytest", "-q"), rf"\b{cases} passed"
    own_cache = {"XDG_CACHE_HOME": str(root / "cache")}
    ways = {"one `add_test`": (), "by `gtest_discover_tests`": ("--sanitize-configure=-DDISCOVER=1",)}
    commands = [
        Command((*pytest, "--sanitize=asan", *options), root / "cpp", shows, variables=own_cache)
        for options in ways.values()
    ]
    bench.run(commands[0])
    direct = Command((next(root.glob("cache/**/tree/quick")),), root, rf"PASSED +\] {cases} tests")
    *ours, alone, empty = bench.medians(*commands, direct, Command(pytest, root / "python", shows))
    for way, seconds in zip(ways, ours, strict=True):
        beside = f"the executable, plus {cases:,} empty tests"
        yield Row(f"{cases:,} GoogleTest cases, {way}", seconds, beside, alone + empty, 3)
