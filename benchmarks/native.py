"""Times 1,000 quick GoogleTest cases under pytest, against the executable alone plus 1,000 empty Python tests.

Usage: python benchmarks/native.py [TOOL]. Exits 1 if the ratio is above 3.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES, ROUNDS, LIMIT = 1000, 3, 3.0
SOURCE = f"""
#include <gtest/gtest.h>
class Quick : public testing::TestWithParam<int> {{}};
TEST_P(Quick, sizes) {{ EXPECT_EQ(std::string(GetParam(), 'x').size(), size_t(GetParam())); }}
INSTANTIATE_TEST_SUITE_P(All, Quick, testing::Range(0, {CASES}));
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


def best_seconds(command: list[str], directory: Path, expected: str) -> float:
    """The first run builds, and is not timed."""
    times = []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        times.append(time.perf_counter() - started)
        if done.returncode or expected not in done.stdout:
            sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return min(times[1:])


def main(tool: str = "asan") -> int:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ.update(XDG_CACHE_HOME=str(root / "cache"), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        files = {
            "native/CMakeLists.txt": CMAKE,
            "native/quick.cpp": SOURCE,
            "python/test_empty.py": "".join(f"def test_{number}(): pass\n" for number in range(CASES)),
        }
        for relative, text in files.items():
            (root / relative).parent.mkdir(exist_ok=True)
            (root / relative).write_text(text, encoding="utf-8")
        pytest, passed = [sys.executable, "-m", "pytest", "-q"], f"{CASES} passed"
        sanitized = [*pytest, "-p", "sanitize", f"--sanitize={tool}"]
        ours = {
            "add_test": best_seconds(sanitized, root / "native", passed),
            "gtest_discover_tests": best_seconds(
                [*sanitized, "--sanitize-configure=-DDISCOVER=1"], root / "native", passed
            ),
        }
        executable = str(next(root.glob("cache/**/tree/quick")))
        direct = best_seconds([*(["valgrind", "-q"] if tool == "valgrind" else []), executable], root, f"{CASES} tests")
        empty = best_seconds(pytest, root / "python", passed)
    print(f"{tool}: the executable alone {direct:.2f} s, {CASES} empty Python tests {empty:.2f} s")
    for way, seconds in ours.items():
        print(f"{tool}: declared with {way} {seconds:.2f} s, {seconds / (direct + empty):.1f} times their sum")
    return int(max(ours.values()) > LIMIT * (direct + empty))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
