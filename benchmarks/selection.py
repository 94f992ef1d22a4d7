"""What coverage costs, and what choosing and balancing tests saves."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Bench, Command, Row
from subjects import generated, pillow_suite, published

ASAN = "--sanitize=asan"


def coverage(bench: Bench) -> Iterator[Row]:
    """--sanitize-coverage in a git checkout, where it also records what each test reaches"""
    tests = bench.size(3000)
    subjects = {
        f"{tests:,} clean tests": generated(bench, tests),
        "simplejson 4.3.0": published(bench, "simplejson", "4.3.0", ()),
    }
    for name, subject in subjects.items():
        _commit_all(bench, subject.root)
        measured = subject.pytest(ASAN, "--sanitize-coverage", shows="native coverage")
        ours, theirs = bench.medians(measured, subject.pytest(ASAN, shows="passed"))
        yield Row(f"{name}, with coverage", ours, "without", theirs, 1.2)


def changed(bench: Bench) -> Iterator[Row]:
    """--sanitize-changed and --sanitize-durations on Pillow 13.0.0, which needs the headers of libjpeg and zlib"""
    subject = pillow_suite(bench)
    _commit_all(bench, subject.root)
    report, options = bench.directory / "pillow.json", (ASAN, "--sanitize-reruns=0", "--sanitize-coverage")
    (whole,) = bench.once_each(subject.pytest(*options, f"--sanitize-report={report}", shows="passed", status=None))
    with (subject.root / "src/libImaging/SgiRleDecode.c").open("a") as codec:
        codec.write(f"int edited_{time.time_ns()}(void) {{ return 1; }}\n")  # A kept folder has earlier edits.
    part = bench.run(subject.pytest(*options, "--sanitize-changed=HEAD", shows="as unaffected", status=None))
    yield Row("Pillow after an edit to one codec, with the rebuild", part, "its whole suite", whole, 0.1)
    shards = [(f"--sanitize-shard={number}/4", f"--sanitize-durations={report}") for number in (1, 2, 3, 4)]
    times = [bench.run(subject.pytest(*options, *shard, shows="passed", status=None)) for shard in shards]
    yield Row("The slowest of Pillow's four balanced shards", max(times), "their mean", statistics.mean(times), 1.1)


def _commit_all(bench: Bench, root: Path) -> None:
    identity = ("-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.org")
    for arguments in (("init",), ("add", "--all"), (*identity, "commit", "--allow-empty", "--message=Measure")):
        bench.run(Command(("git", *arguments), root))
