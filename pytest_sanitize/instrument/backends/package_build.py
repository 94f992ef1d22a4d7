"""Runs the build of a Python package for which the cache has no match, then checks and records the result.

The back end runs in the *mirror*, a copy of the checkout. That lies in the package's *workspace*, a cache entry that
lasts from one build to the next. Each finished build gets a cache entry of its own.
"""

import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.backends import pep517, records, site_copy
from pytest_sanitize.instrument.backends.inputs import BuildInputs
from pytest_sanitize.instrument.backends.records import BuildJob, BuildRecord
from pytest_sanitize.instrument.compilers import fallback_flags, file_uses, journal, wrapper
from pytest_sanitize.instrument.elf import binaries, languages
from pytest_sanitize.instrument.process import BuildLog, error_excerpt
from pytest_sanitize.instrument.products import BinaryKind, ProjectBinary
from pytest_sanitize.instrument.sources.files import HEADERS, UNITS, file_hash, portable_state
from pytest_sanitize.instrument.sources.mirror import Mirror, vendored_binaries
from pytest_sanitize.model import BuildMode, Language
from pytest_sanitize.system import debug_log, textfile
from pytest_sanitize.tools.registry import ToolSet

# What setuptools and Cython print when an extension fails in a step that is no call of our compiler wrapper.
_SKIPPED_EXTENSION = re.compile(r'building extension "(\S+)" failed|^Error compiling Cython file', re.M)
_log = debug_log.get_logger(__name__)


def build(job: BuildJob) -> tuple[Path, BuildRecord]:
    """Builds the package into a new cache entry, and returns that and its record. The caller locks the workspace."""
    job.request.progress(f"building {job.name} for {job.request.toolset} with {job.toolchain.label}")
    mirror = Mirror(job.project.root, job.workspace / "tree", alone=job.project.dependency)
    with cache.locked_entry("product-" + cache.digest(job.workspace, time.time_ns(), os.getpid())) as entry:
        try:
            return entry, _Build(job, mirror, entry).run()
        except BaseException as error:
            cache.remove(entry)
            if isinstance(error, SanitizeError):
                raise SanitizeError(error.cause.replace(str(mirror.top), str(mirror.real_top)), error.remedy) from None
            raise


class _Build:
    """The steps of one build, which are repeated for as long as new fallback flags help."""

    def __init__(self, job: BuildJob, mirror: Mirror, entry: Path) -> None:
        self.job, self.mirror, self.entry = job, mirror, entry
        self.wrappers, self.log = job.workspace / "wrappers", job.workspace / "build.log"
        self.marker = job.workspace / "mirror.json"  # Says which build the mirror is of, if that one succeeded.
        self.started = time.time_ns()
        self.previous: BuildRecord | None = None  # The build whose generated files were kept, if any were.
        self.states: dict[str, str] = {}  # Of the mirror's files, as they were copied.
        self.fallbacks: list[fallback_flags.Fallback] = []

    def run(self) -> BuildRecord:
        while isinstance(outcome := self._attempt(), fallback_flags.Fallback):
            self.job.request.progress(f"building {self.job.name} again {outcome}")
            self.fallbacks.append(outcome)
        outcome.save(self.entry)
        if not self.fallbacks:  # Otherwise the next build starts afresh, to see whether they are still needed.
            cache.store(self.marker, {"entry": self.entry.name, "states": self.states, "time": time.time_ns()})
        for folder in ("wheel", "tmp"):
            cache.remove(self.job.workspace / folder)
        # A build from a fresh mirror has touched every cached object that is still of use.
        for cached in () if self.previous else (self.wrappers / "objects").iterdir():
            if cached.stat().st_mtime_ns < self.started:
                cached.unlink()
        return outcome

    def _attempt(self) -> BuildRecord | fallback_flags.Fallback:
        """Builds once. Returns the record, or the flags with which to try again."""
        mirror, flags = self.mirror, [flag for each in self.fallbacks for flag in each.flags]
        self._update_mirror()
        error = None
        try:
            wheel, asked_for = self._compile(flags)
        except SanitizeError as raised:
            error = raised
        calls = journal.read_journal(self.wrappers)
        inputs = BuildInputs(mirror, self.states, calls, file_uses.read_uses(self.wrappers))
        _log.debug(
            "of %d compiler calls, these failed: %s", len(calls), [call.command for call in calls if call.status]
        )
        failure = journal.product_failure(calls, mirror.top, mirror.path)
        if fallback := failure and fallback_flags.for_failure(failure, flags):
            return fallback
        if error:
            raise error
        if failure:
            what = os.path.relpath(failure.sources[0], mirror.path) if failure.sources else Path(failure.output).name
            raise self._went_on_without(what, failure.errors.decode(errors="replace"))
        if skipped := _SKIPPED_EXTENSION.search(output := textfile.read_text(self.log)):
            raise self._went_on_without(skipped[1] or "a Cython module", output[skipped.start() :])
        cache.empty(self.entry)
        pep517.unpack(wheel, self.entry)
        unpacked = list(binaries.candidates(self.entry))
        return fallback_flags.for_binaries(calls, mirror.top, unpacked, flags) or self._record(inputs, asked_for)

    def _update_mirror(self) -> None:
        job, mirror, last = self.job, self.mirror, cache.load(self.marker)
        self.marker.unlink(missing_ok=True)  # Until the build succeeds, nothing in the mirror can be trusted.
        prebuilt = vendored_binaries(job.listing, released=job.project.dependency)
        # An update covers the project alone, so a mirror that holds copies of its neighbours for make is made anew.
        reusable = last and job.request.mode is not BuildMode.ALWAYS and mirror.path.is_dir() and not mirror.for_make
        previous = records.load_record(cache.entry_path(last["entry"])) if reusable else None
        if previous and previous.mirror == str(mirror.path) and _can_keep_generated(job, previous, last["time"]):
            current = {name: state for name in (*job.listing.files, *prebuilt) if (state := job.file_states.of(name))}
            self.previous, self.states = previous, mirror.update(job.listing, last["states"], current)
        else:
            self.previous, self.states = None, mirror.create(job.listing, prebuilt)
        _log.debug("the mirror %s was %s", mirror.path, "updated" if self.previous else "copied afresh")

    def _compile(self, flags: list[str]) -> tuple[Path, list[str]]:
        job, mirror, request, temporary = self.job, self.mirror, self.job.request, self.job.workspace / "tmp"
        for leftover in (self.log, self.wrappers / "journal", job.workspace / "wheel", temporary):
            cache.remove(leftover)
        if request.mode is BuildMode.ALWAYS:
            cache.remove(self.wrappers / "objects")
        temporary.mkdir()
        file_uses.start_afresh(self.wrappers)
        # A new header can hide another of its name, and no kept object would know.
        salt = cache.digest([name for name in (*job.listing.files, *mirror.neighbour_copies) if name.endswith(HEADERS)])
        compiler = wrapper.CompilerWrapper(job.toolchain, request.tools, [*flags, *request.flags], request.prefixes)
        variables = compiler.install(self.wrappers, (mirror.top, mirror.real_top), salt)
        variables.update(TMPDIR=str(temporary), GIT_CEILING_DIRECTORIES=str(job.workspace))
        for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):  # In a git hook these name the user's own.
            variables.pop(name, None)
        if self.previous is None:
            variables["CYTHON_FORCE_REGEN"] = "1"
        # The build requirements that the back end added last time. Asking it again takes a run of the build script.
        asked_for = self.previous.asked_for if self.previous else None
        return pep517.build_wheel(job, mirror.path, variables, asked_for, BuildLog(self.log, request.progress))

    def _went_on_without(self, what: str, errors: str) -> SanitizeError:
        return SanitizeError(
            f"{what} failed to build, and the build of {self.job.name} went on without it:\n"
            f"{error_excerpt(errors)}\n  full log: {self.log}",
            "fix the error above; without that extension the tests would check none of its code",
        )

    def _record(self, read: BuildInputs, asked_for: list[str]) -> BuildRecord:
        job, entry, states, previous = self.job, self.entry, self.states, self.previous
        shipped = site_copy.shipped_files(entry / "site", states)
        found = _checked_binaries(job, entry, shipped)
        read_inside, read_outside, compiled = (
            read.inside(job.is_test, found, shipped),
            read.outside(job.is_test),
            set(read.compiled),
        )
        consulted = read.consulted(found)
        uninstrumented = read.plain_libraries() if job.request.toolset.with_runtime else set()
        if not job.project.dependency:
            read_inside |= read.cython_sources()
        if previous:  # A build system that had less to do also read less.
            read_inside.update(previous.inputs)
            read_outside.update(previous.outside)
            consulted.update(previous.consulted)
            compiled.update(previous.generated)
            uninstrumented.update(previous.plain)
        inputs = {name: state for name, state in states.items() if name in read_inside}
        generated = _keep_generated(self.mirror, compiled, states, entry)
        watched = records.watched_variables(job.project.root, inputs)
        variables = records.variables_state(watched)
        contents = sorted((name, portable_state(state)) for name, state in inputs.items())
        return BuildRecord(
            digest=cache.digest(job.recipe, variables, contents, sorted(map(file_hash, read_outside))),
            names=records.names_state(job, inputs),
            inputs=inputs,
            consulted=sorted(consulted),
            outside={path: self._signature(path) for path in sorted(read_outside)},
            watched=watched,
            variables=variables,
            shipped=shipped,
            unshipped=site_copy.unshipped_files(shipped, job.listing),
            sizes=cache.file_sizes(entry),
            binaries=found,
            generated=generated,
            asked_for=asked_for,
            mirror=str(self.mirror.path),
            fallbacks=list(map(str, self.fallbacks)),
            plain=sorted(uninstrumented),
        )

    def _signature(self, path: str) -> str | None:
        """A file's signature, or one that never matches if it was edited while the build may have read it."""
        signature = cache.signature(path)
        if signature is None:
            return None
        _size, _modified, changed = map(int, signature.split(":"))
        return "unsure" if changed > self.started else signature


def _can_keep_generated(job: BuildJob, previous: BuildRecord, finished: int) -> bool:
    """Whether only sources were edited since the last build `finished`, so that an update of the mirror is enough.

    Build systems notice an edited source. A changed setting or generator often leaves their old output in place.
    """

    def build_system_notices(name: str) -> bool:
        path = job.project.root / name
        is_source = name.endswith((*UNITS, *HEADERS, ".pyx", ".rs")) or (
            name.endswith(".py") and name in previous.shipped and name not in previous.consulted
        )
        # They go by modification time. An update gives the mirror's copies a new one; a file outside needs its own.
        return is_source and path.exists() and (name in previous.inputs or path.stat().st_mtime_ns > finished)

    return previous.difference(job, excused=build_system_notices) is None


def _keep_generated(mirror: Mirror, names: Iterable[str], states: Mapping[str, str], entry: Path) -> list[str]:
    """Copies generated sources into the entry: reports need Cython's output, which the next build overwrites."""
    (entry / "generated").mkdir()
    kept = []
    for name in sorted(names):
        source, target = mirror.path / name, entry / "generated" / name
        if name.endswith((*UNITS, *HEADERS)) and source.is_file() and file_hash(source) != states.get(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            kept.append(name)
    return kept


def _checked_binaries(job: BuildJob, entry: Path, shipped: Mapping[str, list[str]]) -> list[str]:
    """The wheel's binaries, without libraries that came prebuilt. Raises if an extension module is not instrumented."""
    wanted = set(job.request.toolset.compiled)
    vendored = {target for _, *targets in shipped.values() for target in targets}
    found = []
    for folder in ("site", "bin", "data"):
        for binary in binaries.scan(entry / folder, entry / folder):
            if binary.kind is BinaryKind.MODULE and languages.escaped_tools(binary.path, binary.tools, wanted):
                if binary.name in vendored:
                    raise SanitizeError(
                        f"{job.name} ships the extension module {binary.name} prebuilt, without {job.request.toolset}",
                        "have the build compile it from source, or use --sanitize=valgrind",
                    )
                raise _not_instrumented(job, binary)
            if binary.kind is BinaryKind.MODULE or binary.name not in vendored:
                found.append(f"{folder}/{binary.name}")
    return found


def _not_instrumented(job: BuildJob, binary: ProjectBinary) -> SanitizeError:
    """The error for a module that the build made without a tool, with the cause that its languages point to."""
    missing = ToolSet(languages.escaped_tools(binary.path, binary.tools, job.request.toolset.compiled))
    parts = {part.language: part for part in languages.parts_of(binary.path) or () if part.lacks(missing.names)}
    # With our -O0 it went through the compiler wrapper, so it is Cython that did not add its checks.
    if Language.CYTHON in parts and "-O0" in parts[Language.CYTHON].flags and not missing.sanitizers:
        return SanitizeError(
            f"{binary.name} was compiled from C that Cython wrote earlier, so its indexing is not checked",
            "have the build run Cython; many do once their generated C files are deleted",
        )
    if Language.RUST in parts:
        return SanitizeError(
            f"the Rust in {binary.name} has none of the checks of {missing}",
            "have the build run cargo and keep RUSTC_WRAPPER; tsan needs Rust 1.90 and a cdylib",
        )
    return SanitizeError(
        f"the build made {binary.name} without {job.request.toolset}: it did not use the compiler "
        f"that it was given\n  full log: {job.workspace / 'build.log'}",
        "have the build call $CC and $CXX, or instrument it yourself and pass --sanitize-build=never; "
        "code in other languages can run under --sanitize=valgrind",
    )
