"""Builds a C or C++ library with CMake, Meson or Autotools, and installs it into the cache for the project to use."""

import mmap
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.backends import cmake, meson, records
from pytest_sanitize.instrument.backends.inputs import BuildInputs
from pytest_sanitize.instrument.compilers import file_uses, journal
from pytest_sanitize.instrument.compilers.flags import compile_flags
from pytest_sanitize.instrument.compilers.wrapper import CompilerWrapper
from pytest_sanitize.instrument.elf import binaries
from pytest_sanitize.instrument.elf.languages import escaped_tools
from pytest_sanitize.instrument.process import BuildLog
from pytest_sanitize.instrument.products import BinaryKind, BuildRequest, Product, ProjectBinary, Toolchain
from pytest_sanitize.instrument.sources import discovery, files
from pytest_sanitize.instrument.sources.mirror import Mirror, vendored_binaries
from pytest_sanitize.model import BuildMode

_Step = tuple[str, list[str]]  # What a command does, as in "configuring", and its words.


def build_library(project: discovery.Project, request: BuildRequest, toolchain: Toolchain) -> Product:
    """Installs the library under a prefix of its own, unless the cache has one that is of the same sources."""
    try:
        return _Library(project, request, toolchain).product()
    except OSError as error:
        cause = f"cannot build {project.root.name}: {error.filename}: {error.strerror}"
        raise SanitizeError(cause, "make room on that disk, or set XDG_CACHE_HOME to another directory") from None


def is_linked(library: Product, users: Sequence[ProjectBinary]) -> bool:
    """Whether one of the binaries needs the library's shared objects, or holds code from its sources or headers."""
    assert library.prefix and library.root
    own = {path.name for path in library.prefix.glob("lib/*.so*")}
    if any(own.intersection(info.needed) for user in users if (info := binaries.remembered_info(user.path))):
        return True
    has_code = bool(own) or any(library.prefix.glob("lib/*.a"))
    marks = [f"{library.root}/", f"{library.root}\0"] if has_code else [f"{library.prefix}/include"]

    def names_it(path: Path) -> bool:  # In its debug information.
        with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(os.fsencode(mark)) >= 0 for mark in marks)

    return any(names_it(user.path) for user in users)


class _Library:
    """A library's sources, the cache entry where they are built, and the one that they are installed into.

    Each state of the sources has its own prefix, so that an edit changes nothing under a run that is using the last.
    """

    def __init__(self, project: discovery.Project, request: BuildRequest, toolchain: Toolchain) -> None:
        self.root, self.name, self.released = project.root, project.root.name, project.dependency
        self.request, self.toolchain = request, toolchain
        # A static library ends up in the project's shared objects.
        self.compiler = CompilerWrapper(toolchain, request.tools, ["-fPIC", *request.flags], request.prefixes)
        options = request.flags, request.configure_options, request.library_digests
        self.recipe = cache.digest(
            toolchain.family, toolchain.version, compile_flags(toolchain, request.tools), options
        )
        key = cache.digest(self.recipe, self.compiler.key(), self.root, sys.executable)
        self.workspace = cache.use_entry(f"workspace-{key}")
        self.mirror = Mirror(self.root, self.workspace / "tree", alone=self.released)
        self.listing = files.list_sources(self.root, request.outputs)
        self.state = "cached"

    def product(self) -> Product:
        waiting = f"waiting for another run that is building {self.name}"
        with cache.locked_entry(self.workspace.name, lambda: self.request.progress(waiting)):
            file_states = files.FileStates(self.root, self.workspace / "hashes.json")
            states = [(name, file_states.of(name) or "") for name in (*self.listing.files, *self.listing.compiled)]
            file_states.save()
            variables = records.variables_state(records.watched_variables(self.root, self.listing.files))
            key = f"library-{self.workspace.name.partition('-')[2]}-{cache.digest(states, variables)}"
            outside = cache.load(cache.entry_path(key) / "outside.json") or {}
            stale = any(cache.signature(path) != signature for path, (signature, _) in outside.items())
            entry = cache.filled_entry(key, self._install, stale or self.request.mode is BuildMode.ALWAYS)
            for older in entry.parent.glob(key.rpartition("-")[0] + "-*") if self.state == "built" else ():
                cache.discard(older.name)
        hashes = sorted(content for _, content in cache.load(entry / "outside.json").values())
        contents = [(name, files.portable_state(state)) for name, state in states]
        return Product(
            name=self.name,
            root=self.root,
            binaries=_shared_libraries(entry / "prefix"),
            digest=cache.digest(self.recipe, variables, contents, hashes),
            mirrors=(self.mirror.path, entry / "prefix"),
            dependency=self.released,
            state=self.state,
            prefix=entry / "prefix",
        )

    def _install(self, entry: Path) -> None:
        """Builds in a fresh copy of the sources, where the compiler wrapper restores the objects that are unchanged."""
        request, mirror, prefix = self.request, self.mirror, entry / "prefix"
        request.progress(f"building the library {self.name} for {request.toolset} with {self.toolchain.label}")
        log, wrappers = BuildLog(self.workspace / "build.log", request.progress), self.workspace / "wrappers"
        # With DESTDIR, what a library would install elsewhere, such as bindings or files for /etc, stays in the cache.
        stage = self.workspace / "stage"
        for leftover in (log.path, wrappers / "journal", stage):
            cache.remove(leftover)
        if request.mode is BuildMode.ALWAYS:
            cache.remove(wrappers / "objects")
        states = mirror.create(self.listing, vendored_binaries(self.listing, self.released))
        file_uses.start_afresh(wrappers)
        salt = cache.digest([name for name in self.listing.files if name.endswith(files.HEADERS)])
        env = self.compiler.install(wrappers, (mirror.top, mirror.real_top), salt)
        env.update(PATH=cmake.search_path(env["PATH"]), DESTDIR=str(stage), GIT_CEILING_DIRECTORIES=str(self.workspace))
        remedy = "fix the error above; --sanitize-configure passes options to the library's build system"
        for what, command in _steps(mirror.path, prefix, env, request):
            log.run(f"{what} {self.name}", command, mirror.path, env, remedy)
        inputs = BuildInputs(mirror, states, journal.read_journal(wrappers), file_uses.read_uses(wrappers))
        read = inputs.outside(lambda name: False)
        cache.store(entry / "outside.json", {path: [cache.signature(path), files.file_hash(path)] for path in read})
        if (staged := stage / prefix.relative_to("/")).is_dir():
            shutil.copytree(staged, prefix, symlinks=True, dirs_exist_ok=True)
        cache.remove(stage)
        self._check(prefix, log.path)
        self.state = "built"

    def _check(self, prefix: Path, log: Path) -> None:
        """Raises unless something was installed, and its shared objects are instrumented."""
        if not any(prefix.glob("lib/lib*")) and not any(prefix.glob("include/*")):
            raise SanitizeError(
                f"{self.name} installs no library and no header\n  full log: {log}",
                "switch its installation on with --sanitize-configure; --sanitize-native runs a project's own tests",
            )
        tools = self.request.toolset
        if plain := [it.name for it in _shared_libraries(prefix) if escaped_tools(it.path, it.tools, tools.compiled)]:
            raise SanitizeError(
                f"the build made {plain[0]} without {tools}: it did not use the compiler that it was given\n"
                f"  full log: {log}",
                "have the build call $CC and $CXX, or use --sanitize=valgrind",
            )


def _shared_libraries(prefix: Path) -> tuple[ProjectBinary, ...]:
    return tuple(binary for binary in binaries.scan(prefix / "lib") if binary.kind is BinaryKind.LIBRARY)


def _steps(source: Path, prefix: Path, env: dict[str, str], request: BuildRequest) -> list[_Step]:
    """The commands that install a library.

    Of several build systems, a release's `configure` comes first: distributions mostly use it, so the files get the
    names that the system's copy has. One that must first be generated comes last, since that needs more tools.
    """
    build = source / "_sanitize"

    def with_options(*ours: str) -> BuildRequest:
        return replace(request, configure_options=(*ours, *request.configure_options), preset=None)

    if discovery.has_configure_script(source) or not discovery.is_native_project(source):
        return _autotools_steps(source, prefix, request.configure_options)
    if (source / cmake.RECIPE).is_file():
        # A Debug build would often add a letter to the library's name. The wrapper undoes Release's flags.
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DBUILD_TESTING=OFF"]
        request = with_options(*options, f"-DCMAKE_INSTALL_PREFIX={prefix}", "-DCMAKE_INSTALL_LIBDIR=lib")
        return [
            ("configuring", cmake.configure_command(source, build, env, request)),
            ("building", [cmake.program("cmake"), "--build", str(build), "--target", "install"]),
        ]
    request = with_options(f"--prefix={prefix}", "--libdir=lib", "-Ddefault_library=both")
    return [
        ("configuring", meson.configure_command(source, build, env, request)),
        ("building", [cmake.program("meson"), "install", "-C", str(build)]),
    ]


def _autotools_steps(source: Path, prefix: Path, options: Sequence[str]) -> list[_Step]:
    """These run among the sources, which every `configure` supports."""
    if not re.fullmatch(r"[\w@%+=:,./-]+", str(prefix)):
        raise SanitizeError(
            f"Autotools cannot install into {cache.cache_root()}, whose path the shell would take apart",
            "set XDG_CACHE_HOME to a directory with no space or quote in its path",
        )
    steps: list[_Step] = []
    if not discovery.has_configure_script(source):
        if not shutil.which("autoreconf"):
            cause = f"{source.name} has no configure script, and autoreconf is not installed"
            raise SanitizeError(cause, "install autoconf, automake and libtool, or name a release's archive")
        steps.append(("generating the configure script of", ["autoreconf", "--force", "--install"]))
    return [
        *steps,
        ("configuring", ["./configure", f"--prefix={prefix}", f"--libdir={prefix}/lib", *options]),
        ("building", ["make", f"-j{len(os.sched_getaffinity(0))}"]),
        ("installing", ["make", "install"]),
    ]
