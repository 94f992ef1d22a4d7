"""Counts the defects of dead_defects.c that ASan still finds at each level of optimization, and prints a table.

Usage: python benchmarks/optimization.py COMPILER...
"""

import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("dead_defects.c")
OPTIONS = {"ASAN_OPTIONS": "symbolize=0:detect_leaks=0:detect_stack_use_after_return=1"}
_GCC_PASSES = ("dce", "dse", "tree-dce", "tree-dse", "tree-ccp", "tree-fre", "tree-forwprop", "tree-copy-prop")
_GCC_ANALYSES = ("ipa-pure-const", "ipa-reference-addressable", "ipa-modref")
LEVELS = {
    "`-O0`": ["-O0"],
    "`-Og`": ["-Og"],
    "`-Og -fno-builtin`": ["-Og", "-fno-builtin"],
    "The same, without gcc's passes that delete code": [
        *("-Og", "-fno-builtin"),
        *(f"-fno-{name}" for name in (*_GCC_PASSES, *_GCC_ANALYSES)),
    ],
    "`-O1`": ["-O1"],
}


def found(compiler: str, flags: list[str], program: Path) -> str:
    if subprocess.run(
        [compiler, "-w", "-fsanitize=address", *flags, SOURCE, "-o", program], capture_output=True
    ).returncode:
        return "does not compile"
    total = int(subprocess.check_output([program], env=OPTIONS))
    runs = (subprocess.run([program, str(n + 1)], env=OPTIONS, capture_output=True) for n in range(total))
    return f"{sum(b'ERROR: AddressSanitizer' in run.stderr for run in runs)} of {total}"


def main(compilers: list[str]) -> None:
    print(f"| Flags | {' | '.join(compilers)} |\n|{' --- |' * (1 + len(compilers))}")
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in LEVELS.items():
            print(f"| {name} | {' | '.join(found(each, flags, Path(scratch, 'defects')) for each in compilers)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or ["cc"])
