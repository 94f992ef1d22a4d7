"""One build in a project's workspace: update the mirror, run the back end, check the result, and record it."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument import binaries, cache, pep517, records
from pytest_sanitize.instrument.flags import compiled_tools
from pytest_sanitize.instrument.journal import CompilerCall, hidden_failure, read_journal, undefined_inline_functions
from pytest_sanitize.instrument.mirror import Mirror, vendored_binaries
from pytest_sanitize.instrument.packages import Job
from pytest_sanitize.instrument.process import Progress, error_excerpt
from pytest_sanitize.instrument.products import BinaryKind, BuildMode
from pytest_sanitize.instrument.records import Record
from pytest_sanitize.instrument.site_copy import shipped_files, unshipped_files
from pytest_sanitize.instrument.sources import HEADERS, UNITS, Hashes, TestFiles, content_hash, is_source
from pytest_sanitize.instrument.wrapper import build_environment

_RUN_OUTPUT = (".log", ".xml", ".html", ".sarif", ".sqlite", ".db", ".out", ".tmp", ".lcov")


def build(job: Job, hashes: Hashes, progress: Progress) -> tuple[Path, Record]:
    """The new cache entry and its record. The caller holds the workspace's lock."""
    progress(f"building {job.name} for {','.join(job.request.tools)} with {job.toolchain.label}")
    mirror = Mirror(job.project.root, job.workspace / "tree", alone=job.project.dependency)
    started = time.time_ns()
    previous, states = _synchronize(job, mirror, hashes)
    with cache.locked_entry("product-" + cache.digest(job.workspace, started, os.getpid())) as entry:
        try:
            inlined = previous.inlined if previous else []
            wheel, calls = _compile(job, mirror, previous, bool(inlined), entry, progress)
            if not inlined and (
                inlined := undefined_inline_functions(calls, mirror.top, [*binaries.candidates(entry)])
            ):
                progress(f"building {job.name} again with -O2: {inlined[0]} is `inline` without `static`")
                previous, states = _synchronize(job, mirror, hashes)
                wheel, calls = _compile(job, mirror, previous, True, entry, progress)
            record = _record(job, mirror, entry, states, previous, calls, wheel, started, inlined)
            record.save(entry)
        except BaseException as error:
            cache.remove(entry)
            if isinstance(error, SanitizeError):
                raise SanitizeError(error.cause.replace(str(mirror.top), str(mirror.real_top)), error.remedy) from None
            raise
    cache.store(job.workspace / "mirror.json", {"entry": entry.name, "states": states})
    for folder in ("wheel", "tmp"):
        cache.remove(job.workspace / folder)
    if previous is None:
        for kept in (job.workspace / "wrappers" / "objects").iterdir():
            if kept.stat().st_mtime_ns < started:
                kept.unlink()
    return entry, record


def _synchronize(job: Job, mirror: Mirror, hashes: Hashes) -> tuple[Record | None, dict[str, str]]:
    """Bring the mirror up to date. The record is that of the build whose generated files were kept, if any were."""
    marker = job.workspace / "mirror.json"
    last = cache.load(marker)
    marker.unlink(missing_ok=True)  # Until the build succeeds, nothing in the mirror can be trusted.
    prebuilt = vendored_binaries(job.listing, released=job.project.dependency)
    previous = (
        last and job.request.mode is not BuildMode.ALWAYS and records.load_record(cache.entry_path(last["entry"]))
    )
    if previous and previous.mirror == str(mirror.path) and mirror.path.is_dir():
        current = {name: hashes.of(name) for name in (*job.listing.files, *prebuilt)}
        if _generated_files_hold(job, previous, current):
            return previous, mirror.update(job.listing, last["states"], current)
    return None, mirror.create(job.listing, prebuilt)


def _generated_files_hold(job: Job, previous: Record, current: Mapping[str, str | None]) -> bool:
    """Build systems notice an edited source. A changed setting or generator often leaves their old output in place."""
    changed = [name for name, state in previous.inputs.items() if current.get(name) != state]
    outside = [path for path, signature in previous.outside.items() if cache.signature(path) != signature]
    return (
        previous.names == records.names_state(job.listing, TestFiles(job.request.test_files))
        and previous.variables == records.variables_state(previous.watched)
        and all(current.get(name) for name in changed)
        and all(
            name.endswith((*UNITS, *HEADERS, ".pyx")) or (name.endswith(".py") and name in previous.shipped)
            for name in (*changed, *outside)
        )
    )


def _compile(
    job: Job, mirror: Mirror, previous: Record | None, optimised: bool, entry: Path, progress: Progress
) -> tuple[pep517.Wheel, list[CompilerCall]]:
    wrappers, log = job.workspace / "wrappers", job.workspace / "build.log"
    for leftover in (log, wrappers / "journal", job.workspace / "wheel", job.workspace / "tmp"):
        cache.remove(leftover)
    if job.request.mode is BuildMode.ALWAYS:
        cache.remove(wrappers / "objects")
    (job.workspace / "tmp").mkdir()
    # A new header can hide another of its name, and no kept object would know.
    salt = cache.digest([name for name in job.listing.files if name.endswith(HEADERS)])
    flags = (*(("-O2", "-fno-builtin") if optimised else ()), *job.request.flags)
    variables = build_environment(
        job.toolchain, job.request.tools, flags, wrappers, {mirror.top: mirror.real_top}, salt
    )
    variables.update(TMPDIR=str(job.workspace / "tmp"), GIT_CEILING_DIRECTORIES=str(job.workspace))
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):  # In a git hook these name the user's own.
        variables.pop(name, None)
    if previous is None:
        variables["CYTHON_FORCE_REGEN"] = "1"
    asked_for = previous.asked_for if previous else None
    wheel = pep517.build_wheel(
        job.name, mirror.path, job.workspace / "wheel", job.request, variables, asked_for, log, progress
    )
    calls = read_journal(wrappers)
    if failure := hidden_failure(calls, mirror.top, mirror.path):
        what = os.path.relpath(failure.sources[0], mirror.path) if failure.sources else Path(failure.output).name
        raise SanitizeError(
            f"{what} failed to build, and the build of {job.name} went on without it:\n"
            f"{error_excerpt(failure.errors.decode(errors='replace'))}\n  full log: {log}",
            "mend the error above; without that extension the tests would check none of its code",
        )
    cache.empty(entry)
    pep517.unpack(wheel.path, entry)
    return wheel, calls


def _record(
    job: Job,
    mirror: Mirror,
    entry: Path,
    states: Mapping[str, str],
    previous: Record | None,
    calls: list[CompilerCall],
    wheel: pep517.Wheel,
    started: int,
    inlined: list[str],
) -> Record:
    opened = mirror.files_read(states)  # First, since what follows reads some of them.
    read = {os.path.realpath(path) for path in {path for call in calls for path in call.read}}
    inside = {os.path.relpath(path, mirror.path) for path in read if path.startswith(f"{mirror.path}/")}
    shipped = shipped_files(entry / "site", states)
    found = _checked_binaries(job, entry, shipped)
    tests = TestFiles(job.request.test_files)
    stems = {Path(name).name.partition(".")[0] + ".py" for name in found}  # Cython and mypyc compile these.
    inputs = {
        name: state
        for name, state in states.items()
        if name in inside
        or (previous and name in previous.inputs)
        or Path(name).name in stems
        or (name not in tests and ".egg-info/" not in name and _was_read(name, state, opened))
    }
    outside = _outside_files(mirror, read, previous, started)
    generated = _keep_generated(mirror, {*inside, *(previous.generated if previous else ())}, states, entry)
    watched = records.watched_variables(job.project.root, inputs)
    variables = records.variables_state(watched)
    # The state of a large file is its signature, of which only the size is the same in another checkout.
    contents = sorted((name, state.partition(":")[0]) for name, state in inputs.items())
    return Record(
        digest=cache.digest(job.recipe, variables, contents, sorted(map(_hash_of, outside))),
        names=records.names_state(job.listing, tests),
        inputs=inputs,
        outside=outside,
        watched=watched,
        variables=variables,
        shipped=shipped,
        unshipped=unshipped_files(shipped, job.listing),
        sizes=records.file_sizes(entry),
        binaries=found,
        generated=generated,
        asked_for=list(wheel.asked_for),
        mirror=str(mirror.path),
        inlined=inlined,
    )


def _was_read(name: str, state: str, opened: set[str] | None) -> bool:
    if opened is None or ":" in state:  # A large file is a link, whose own access time tells nothing.
        return is_source(name) or not name.endswith(_RUN_OUTPUT)
    return name in opened


def _hash_of(path: str) -> str:
    with suppress(OSError):
        return content_hash(Path(path).read_bytes())
    return ""


def _outside_files(mirror: Mirror, read: set[str], previous: Record | None, started: int) -> dict[str, str | None]:
    ours = f"{cache.cache_root()}/"
    paths = {path for path in read if not path.startswith(ours) and os.path.isfile(path)}
    paths.update(previous.outside if previous else ())
    paths.update(_named_by_scripts(mirror))
    signatures = {path: cache.signature(path) for path in sorted(paths)}
    # One that was edited during the build may have been read before or after.
    return {path: "unsure" if now and int(now.split(":")[2]) > started else now for path, now in signatures.items()}


def _named_by_scripts(mirror: Mirror) -> Iterable[str]:
    """Build files and Cython sources beside the project, which no compiler opens."""
    for script in ("setup.py", "CMakeLists.txt", "pyproject.toml"):
        with suppress(OSError):
            for name in re.findall(r"(?<![\w.])\.\.(?:/[\w.+-]+)*", (mirror.root / script).read_text(errors="replace")):
                path = (mirror.root / name).resolve()
                for candidate in (path, path / "CMakeLists.txt"):
                    if candidate.is_file() and not candidate.is_relative_to(mirror.root):
                        yield str(candidate)


def _keep_generated(mirror: Mirror, names: Iterable[str], states: Mapping[str, str], entry: Path) -> list[str]:
    """Reports are mapped through Cython's output, and the next build overwrites the mirror's."""
    (entry / "generated").mkdir()
    kept = []
    for name in sorted(names):
        source, target = mirror.path / name, entry / "generated" / name
        if name.endswith((*UNITS, *HEADERS)) and source.is_file() and _hash_of(str(source)) != states.get(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            kept.append(name)
    return kept


def _checked_binaries(job: Job, entry: Path, shipped: Mapping[str, list[str]]) -> list[str]:
    wanted = set(compiled_tools(job.request.tools))
    vendored = {target for _, *targets in shipped.values() for target in targets}
    found = []
    for folder in ("site", "bin", "data"):
        for binary in binaries.scan(entry / folder, entry / folder):
            if binary.kind is BinaryKind.MODULE and not wanted <= set(binary.tools):
                raise SanitizeError(
                    f"the build made {binary.name} without {','.join(job.request.tools)}: it did not use the compiler "
                    f"that it was given\n  full log: {job.workspace / 'build.log'}",
                    "have the build call $CC and $CXX, or instrument it yourself and pass --sanitize-build=never; "
                    "code in other languages can run under --sanitize=valgrind",
                )
            if binary.kind is BinaryKind.MODULE or binary.name not in vendored:
                found.append(f"{folder}/{binary.name}")
    return found
