"""`pytest-sanitize parse` on a long CI log."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Bench, Command, Row

MEGABYTE = 1_000_000
ORDINARY = (
    "2026-01-05T10:{0:02}:07.1234567Z [{0:3}%] Building CXX object src/CMakeFiles/core.dir/error_table_{1}.cpp.o\n"
    "2026-01-05T10:{0:02}:08.7654321Z tests/test_codec.py::test_round_trip[{1}] PASSED{2:>40}\n"
    "2026-01-05T10:{0:02}:09.0000001Z src/codec.c:{1}:9: warning: unused variable 'status' [-Wunused-variable]\n"
)
REPORT = """\
=={0}==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x602000000018 at pc 0x55d0 bp 0x7ffc sp 0x7ff0
WRITE of size 1 at 0x602000000018 thread T0
    #0 0x55d0 in copy_key src/codec.c:88
    #1 0x55e0 in main src/main.c:12

SUMMARY: AddressSanitizer: heap-buffer-overflow src/codec.c:88 in copy_key
"""
# Each line is tried against one pattern, which is the least that a reader of lines could do.
PLAIN_READER = (
    "import re, sys; pattern = re.compile('ERROR: |runtime error: |panic: '); "
    "print(sum(bool(pattern.search(line)) for line in open(sys.argv[1])), 'reports')"
)
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    "print('peak', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def parse(bench: Bench) -> Iterator[Row]:
    """reading a long log"""
    tools, small = bench.environment(), bench.size(100)
    with tempfile.TemporaryDirectory(dir=bench.directory) as scratch:
        commands = []
        for megabytes in (10 * small, small):
            log = _write_log(Path(scratch, f"{megabytes}.log"), megabytes)
            reading = (tools / "pytest-sanitize", "parse", log)
            commands.append(Command(reading, bench.directory, rf"1 defect in {megabytes:,} reports", 1))
        largest = commands[0].arguments[-1]
        plain = Command((tools / "python", "-c", PLAIN_READER, largest), bench.directory, rf"\b{10 * small} reports")
        ours, tenth, theirs = bench.medians(*commands, plain, rounds=1)
        peaks = [_peak_megabytes(tools / "python", command) for command in commands]
    yield Row(f"`parse` on a log of {10 * small:,} MB", ours, "a Python loop with one pattern", theirs)
    yield Row(f"`parse` on a log of {10 * small:,} MB", ours, f"{small:,} MB", tenth, 10)
    yield Row("Its peak memory", peaks[0], f"{small:,} MB", peaks[1], unit="MB")


def _write_log(path: Path, megabytes: int) -> Path:
    """One report in each megabyte of build and test output."""
    lines = "".join(ORDINARY.format(number % 60, number, f"[{number % 100:3}%]") for number in range(4000))
    chunk = lines[: MEGABYTE - len(REPORT)].rpartition("\n")[0] + "\n"
    with path.open("w") as log:
        for number in range(megabytes):
            log.write(chunk + REPORT.format(number + 100))
    return path


def _peak_megabytes(python: Path, command: Command) -> float:
    output = subprocess.run([python, "-c", PEAK, *command.arguments], capture_output=True, text=True).stdout
    return int(re.findall(r"peak (\d+)", output)[-1]) / 1024
