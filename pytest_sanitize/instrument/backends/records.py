"""Records what a package's build was made from, and tells whether a checkout still matches that."""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from pathlib import Path

from pytest_sanitize.frozen import frozen
from pytest_sanitize.instrument import cache, interpreter
from pytest_sanitize.instrument.compilers import flags, wrapper
from pytest_sanitize.instrument.products import BuildRequest, Toolchain
from pytest_sanitize.instrument.sources import discovery, files

_TOOLCHAIN_VARIABLES = re.compile(
    r"(C|CXX|CPP|LD|F)FLAGS$|(FC|RUSTFLAGS|LD(CXX)?SHARED)$"
    r"|(CPATH|C_INCLUDE_PATH|CPLUS_INCLUDE_PATH|LIBRARY_PATH|PKG_CONFIG_PATH)$"
    r"|(CMAKE|SKBUILD|MESON|CYTHON|SETUPTOOLS)_(?!BUILD_PARALLEL)"
)
_BUILD_SCRIPT = re.compile(r"(setup|build|backend)[^/]*\.py$|\.(toml|cmake)$|CMakeLists\.txt$")
_ALWAYS_CHANGING = frozenset({"PATH", "PWD", "OLDPWD", "TMPDIR", "TERM", "SHLVL", "PYTHONPATH", "PYTEST_CURRENT_TEST"})


class BuildJob:
    """A Python package to build, with its current files, the compiler, and the cache entry where it is built."""

    def __init__(
        self, project: discovery.Project, listing: files.SourceListing, request: BuildRequest, toolchain: Toolchain
    ) -> None:
        self.name = discovery.project_name(project.root)
        self.project, self.listing, self.request, self.toolchain = project, listing, request, toolchain
        # A digest of how it is built, which is the same on another machine with the same compiler.
        self.recipe = cache.digest(
            (toolchain.family, toolchain.version, sys.version, sys.abiflags),
            (flags.compile_flags(toolchain, request.tools), request.flags, request.config_settings),
            *request.library_digests,
        )
        compiler = wrapper.CompilerWrapper(toolchain, request.tools, request.flags, request.prefixes).key()
        # Without isolation, the installed distributions are the build's tools.
        installed = request.isolated or sorted(map(str, Path(sysconfig.get_path("purelib")).glob("*-info")))
        key = cache.digest(self.recipe, compiler, project.root, interpreter.interpreter_key(), installed)
        self.workspace = cache.use_entry(f"workspace-{key}")
        self.file_states = files.FileStates(project.root, self.workspace / "hashes.json")

    def is_test(self, name: str) -> bool:
        return files.is_test_file(name, self.request.test_files)


@frozen
class BuildRecord:
    """A finished build. Names of sources are relative to the checkout, and those of products to its cache entry."""

    digest: str
    names: str  # A digest of the names of all sources: a new one may be picked up by a glob.
    inputs: dict[str, str]  # The sources that the build read, and their states.
    consulted: list[str]  # The package's Python files among them that a build script imported or read.
    outside: dict[str, str | None]  # Files from outside the checkout that it read, and their signatures.
    watched: list[str]  # Environment variables that the build scripts name.
    variables: str  # A digest of their values.
    shipped: dict[str, list[str]]  # For sources that the wheel holds unchanged: the state, then the names in `site`.
    unshipped: list[str]  # Their neighbours that the wheel leaves out.
    sizes: dict[str, int]  # Of every file of the entry.
    binaries: list[str]
    generated: list[str]  # Sources that the build wrote and compiled.
    asked_for: list[str]  # Requirements that the back end added to the project's own.
    mirror: str
    fallbacks: list[str]  # The fallback flags that it needed. Each completes "built ...".
    plain: list[str]  # Objects and libraries that were linked in with no sanitizer.

    def difference(self, job: BuildJob, excused: Callable[[str], bool] = lambda name: False) -> str | None:
        """The first reason why this build is not of the job's sources, apart from edits of `excused` files, or None."""
        if self.names != names_state(job, self.inputs):
            return "a source file was added or removed"
        if self.variables != variables_state(self.watched):
            return f"a compiler's variable changed, or one of {self.watched}"
        inside = (name for name, state in self.inputs.items() if job.file_states.of(name) != state)
        outside = (path for path, signature in self.outside.items() if cache.signature(path) != signature)
        return next((f"{name} changed" for name in chain(inside, outside) if not excused(name)), None)

    def save(self, entry: Path) -> None:
        cache.store(entry / "record.json", vars(self))


def load_record(entry: Path) -> BuildRecord | None:
    try:
        return BuildRecord(**cache.load(entry / "record.json"))
    except TypeError:
        return None


def names_state(job: BuildJob, inputs: Iterable[str]) -> str:
    """A digest of the names that a glob in a build script may match.

    Those are all sources, and files with the folder and suffix of an input. The top folder is left out of the second
    rule, because tests write into it.
    """
    listing, sorts = job.listing, {_folder_and_suffix(name) for name in inputs if "/" in name}
    matching = (name for name in listing.files if files.is_source(name) or _folder_and_suffix(name) in sorts)
    return cache.digest([name for name in matching if not job.is_test(name)], listing.links)


def _folder_and_suffix(name: str) -> tuple[str, str]:
    folder, _, base = name.rpartition("/")
    return folder, base.rpartition(".")[2]


def watched_variables(root: Path, inputs: Iterable[str]) -> list[str]:
    """The variables that the build scripts name. Switches such as `MSGPACK_PUREPYTHON` change what is built."""
    text = "\n".join(discovery.script_text(root / name) for name in inputs if _BUILD_SCRIPT.search(name))
    names = {*re.findall(r"""["']([A-Z][A-Z0-9_]{2,})["']""", text), *re.findall(r"ENV\{(\w+)\}", text)}
    packages = re.findall(r"find_package\s*\(\s*(\w+)", text, re.IGNORECASE)
    names.update(name + end for package in packages for name in (package, package.upper()) for end in ("_ROOT", "_DIR"))
    return sorted(names - _ALWAYS_CHANGING)


def variables_state(watched: Collection[str]) -> str:
    """A digest of the values of these variables, and of those that compilers and build systems read."""
    chosen = (name for name in os.environ if name in watched or _TOOLCHAIN_VARIABLES.match(name))
    return cache.digest([(name, os.environ[name]) for name in sorted(chosen)])
