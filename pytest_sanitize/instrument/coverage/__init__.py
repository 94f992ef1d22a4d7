"""Gives the flags that make a build record which of its basic blocks run, and compiles the runtime that they need."""

import os
import subprocess
from pathlib import Path

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.products import Toolchain

CALLBACK = "__sanitizer_cov_trace_pc"  # The compilers call this at the start of each basic block.
FOLDER_VARIABLE = "PYTEST_SANITIZE_COVERAGE"
FOLDER = ".coverage"  # Within the log directory of each controller.
# These repeat sanitizer_coverage.c, which says what its two files hold.
BLOCKS_SUFFIX, BYTES_PER_BLOCK = ".blocks", 4
REGIONS_SUFFIX, BYTES_PER_REGION = ".regions", 16

# With this name, elf/units.py takes the file for a part of the toolchain, and not for code that escaped the tools.
_SOURCE = Path(__file__).with_name("sanitizer_coverage.c")
# Macro information makes the debug information list every header, also one that only defines macros.
_FLAGS = {
    "gcc": ("-fsanitize-coverage=trace-pc", "-g3"),
    # If clang's driver saw these options, it would link a sanitizer's runtime that was not asked for.
    "clang": (
        *("-Xclang", "-fsanitize-coverage-type=2", "-Xclang", "-fsanitize-coverage-trace-pc"),
        *("-Xclang", "-fsanitize-coverage-no-prune", "-fdebug-macro"),
    ),
}


def flags(toolchain: Toolchain) -> tuple[str, ...]:
    """Flags for every call of the compiler. The relocations that the linker keeps show where the blocks begin."""

    def build(entry: Path) -> None:
        compile_it = [*toolchain.cc, "-c", "-O2", "-fPIC", "-fno-builtin", "-fvisibility=hidden", os.fspath(_SOURCE)]
        for command in (compile_it, ["ar", "rcs", "runtime.a", f"{_SOURCE.stem}.o"]):
            done = subprocess.run(command, cwd=entry, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise SanitizeError(
                    f"cannot build the plugin's coverage runtime:\n{done.stderr[-2000:]}",
                    "install binutils and the C library's headers (apt-get install binutils libc6-dev)",
                )

    entry = cache.filled_entry(f"coverage-{cache.digest(toolchain.cc, toolchain.version, _SOURCE.read_bytes())}", build)
    return (*_FLAGS[toolchain.family], "-Xlinker", "--emit-relocs", "-Xlinker", str(entry / "runtime.a"))
