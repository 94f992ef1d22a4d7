"""Times the plugin beside each alternative, one after the other, and prints a Markdown table."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

from comparisons import COMPARISONS
from harness import HEADER, Bench, Unmeasured


def main() -> int:
    jobs = {name: comparison.__doc__ for name, comparison in COMPARISONS.items()}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="names:\n" + "\n".join(f"  {name:15}{job}" for name, job in jobs.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="the comparisons to run (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every size, say by 0.02 for a trial")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each command; the median counts")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keep environments and builds here for reuse")
    options = parser.parse_args()
    if unknown := set(options.names) - set(jobs):
        parser.error(f"no comparison is called {', '.join(sorted(unknown))}; choose from {', '.join(jobs)}")
    if options.scale <= 0 or options.rounds < 1:
        parser.error("--scale and --rounds must be positive")
    names = [name for name in jobs if name in options.names or not options.names]
    print(f"Python {platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores\n\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((options.keep or Path(scratch)).absolute(), options.scale, options.rounds)
        bench.directory.mkdir(parents=True, exist_ok=True)
        unmeasured = [name for name in names if not measure(name, bench)]
    return 1 if unmeasured else 0


def measure(name: str, bench: Bench) -> bool:
    try:
        for row in COMPARISONS[name](bench):
            print(row, flush=True)
    except Unmeasured as error:
        print(f"{name} could not be measured:\n{error}", file=sys.stderr)
        return False
    return True


if __name__ == "__main__":
    sys.exit(main())
