"""Writes the compiler wrappers, and gives the environment in which every call of a compiler runs `driver`."""

import marshal
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.compilers import fortran, rust
from pytest_sanitize.instrument.compilers.flags import compile_flags, link_flags
from pytest_sanitize.instrument.compilers.toolchain import CXX_NAMES, LAUNCHERS
from pytest_sanitize.instrument.process import clean_environment
from pytest_sanitize.instrument.products import Toolchain
from pytest_sanitize.model import ToolName
from pytest_sanitize.system import debug_log
from pytest_sanitize.tools.registry import ALL_TOOLS, ToolSet

_log = debug_log.get_logger(__name__)
DRIVER = Path(__file__).with_name("driver.py")
PYTHON_HOOKS = "python-hooks"  # The folder that the wrapper puts on PYTHONPATH.
_STARTUP_HOOK = Path(__file__).with_name("startup_hook.py")
_CYTHON_HOOK = Path(__file__).with_name("cython_hook.py")
_FILE_HOOK = Path(__file__).with_name("file_hook.py")
_RUST_DRIVER = Path(__file__).with_name("rust_driver.py")
_START = "import sys; sys.path.append({!a}); import {} as driver; sys.exit(driver.main(*sys.argv[1:3], sys.argv[3:]))"
# The variables by which builds find a library, and its folders for each. `bin` has scripts such as `xml2-config`.
_SEARCH_PATHS = {
    "CPATH": ["include"],
    "LIBRARY_PATH": ["lib"],
    "LD_RUN_PATH": ["lib"],  # For configure probes, which get none of our flags.
    "PKG_CONFIG_PATH": ["lib/pkgconfig", "share/pkgconfig"],
    "CMAKE_PREFIX_PATH": [""],
    "PATH": ["bin"],
}
# A copy has a new inode and change time. To tell a version plugin whether the tree is dirty, git would read every file,
# and so make it an input. setuptools-scm removes the variables that could hold these settings.
_GIT = '#!/bin/sh\nPATH={}\nexec git -c core.checkStat=minimal -c core.trustctime=false "$@"\n'
_STRIP = """#!/bin/sh
# Strips nothing, so that reports have lines.
while [ $# -gt 0 ]; do
    case $1 in
        -o) output=$2; shift ;;
        -R | -K | -N) shift ;;
        -*) ;;
        *) input=$1 ;;
    esac
    shift
done
[ -z "$output" ] || [ "$output" = "$input" ] || cp -- "$input" "$output"
"""


class CompilerWrapper:
    """Stands in for a toolchain's compilers during a build, and adds the flags for the tools to every call."""

    def __init__(
        self,
        toolchain: Toolchain,
        tools: Sequence[ToolName],
        user_flags: Sequence[str] = (),
        prefixes: Sequence[Path] = (),
    ) -> None:
        """`prefixes` are where libraries are installed that the build must find before the system's copies."""
        self.toolchain, self._prefixes = toolchain, prefixes
        # clang searches LIBRARY_PATH only after the system's folders.
        libraries = [flag for prefix in prefixes for flag in (f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib")]
        sanitizers = ToolSet(tools).sanitizers.values()
        self._settings: dict[str, Any] = {  # `driver.Settings` says what each is.
            "compilers": {"c": list(toolchain.cc), "c++": list(toolchain.cxx or ())},
            "compile": list(compile_flags(toolchain, tools)),
            "link_shared": [*link_flags(toolchain, tools, executable=False), *libraries],
            "link_executable": [*link_flags(toolchain, tools, executable=True), *libraries],
            "user": list(user_flags),
            "rtti": [flag for each in sanitizers for flag in each.rtti_flags],
            "generated": [
                (generator, flag)
                for each in sanitizers
                for generator, flags in each.generated_code_flags.items()
                for flag in flags.get(toolchain.family, ())
            ],
            "marks": [each.mark for each in ToolSet(tools).language_checks.values()],
            "switches": [each.switch for each in ALL_TOOLS.sanitizers.values()],
            "sanitizing": bool(sanitizers),
            "rust": rust.settings(toolchain, tools, user_flags),
        }
        self._gfortran = fortran.find_gfortran(toolchain)
        if self._gfortran:
            self._settings["compilers"]["fortran"] = list(self._gfortran.cc)
            self._settings["fortran"] = own = fortran.settings(self._gfortran, toolchain, tools)
            for kind in ("link_shared", "link_executable"):
                own[kind] += libraries

    def key(self) -> str:
        """A digest of all that decides what the wrapped compiler makes. Nothing is reused once it has changed."""
        compilers = [cache.signature(command[0]) for command in self._settings["compilers"].values() if command]
        programs = (DRIVER, _RUST_DRIVER, _CYTHON_HOOK, _FILE_HOOK)
        return cache.digest(self._settings, compilers, *map(Path.read_bytes, programs))

    def install(
        self, directory: Path, mirror: tuple[Path, Path] | None = None, salt: str | None = None, program: str = ""
    ) -> dict[str, str]:
        """Writes the wrapper's scripts into `directory`, and returns the whole environment for a build.

        `mirror` is a copy of sources and its original, which debug information names in place of the copy. With `salt`,
        objects are kept for later builds with the same salt, every call is entered in the journal, and Python notes the
        files that it opens. `program` is a module of this package to run in place of `driver`.
        """
        programs, family = directory / "bin", self.toolchain.family
        for folder in (programs, directory / "objects"):
            folder.mkdir(parents=True, exist_ok=True)
        settings = {**self._settings, "roots": (f"{mirror[0]}/",) if mirror else (), "salt": salt}
        settings["debug_paths"] = [f"-fdebug-prefix-map={mirror[0]}={mirror[1]}"] if mirror else []
        remapped = [f"--remap-path-prefix={mirror[0]}={mirror[1]}"] if mirror else []
        settings["rust"] = {**settings["rust"], "debug_paths": remapped}
        _log.debug("the compiler wrapper in %s has the settings %s", directory, settings)
        _update(directory / "settings", marshal.dumps(settings))
        _update(directory / "driver.py", DRIVER.read_bytes())
        cache.remove(directory / "__pycache__")
        start = _START.format(str(Path(__file__).parents[3] if program else directory), program or "driver")
        self._write_scripts(programs, start)
        if mirror and shutil.which("git"):
            _update(programs / "git", os.fsencode(_GIT.format(shlex.quote(os.pathsep.join(os.get_exec_path())))))

        environment = clean_environment()
        for variable, folders in _SEARCH_PATHS.items() if self._prefixes else ():
            ours = [str(prefix / folder) for prefix in self._prefixes for folder in folders]
            environment[variable] = os.pathsep.join(filter(None, [*ours, environment.get(variable)]))
        if hooks := [hook for hook, wanted in ((_CYTHON_HOOK, settings["marks"]), (_FILE_HOOK, salt)) if wanted]:
            folder = _write_hooks(directory / PYTHON_HOOKS, hooks)
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
        if settings["marks"]:
            environment["CYTHON_CACHE_DIR"] = str(directory / "cython")  # Checked output must not mix with plain.
        environment.update(rust.variables(programs / "rustc-wrapper", (mirror[0] if mirror else directory) / "_cargo"))
        named = {"CC": family, "CXX": CXX_NAMES[family], "STRIP": "strip"}
        for variable, name in (named | {"FC": "gfortran"} if self._gfortran else named).items():
            # Build systems split these variables into words, each in its own way. PATH has no such trouble.
            path = str(programs / name)
            environment[variable] = path if shlex.quote(path) == path else name
        environment["PATH"] = f"{programs}:{environment.get('PATH', os.defpath)}"
        # In front of the wrapper, a compiler cache cannot see our flags and would return plain objects.
        environment.update(CCACHE_DISABLE="1", SCCACHE_RECACHE="1")
        environment.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
        return environment

    def _write_scripts(self, programs: Path, code: str) -> None:
        """Writes a script under every name by which a build may call a compiler or `strip`."""
        toolchain, triplet = self.toolchain, f"{os.uname().machine}-linux-gnu"
        # The environment's own interpreter may be gone when another environment uses this build.
        python = [os.path.realpath(sys.executable), "-I", "-S", "-c"]
        start = shlex.join([*python, code, str(programs.parent)])
        for_rust = _START.format(str(Path(__file__).parents[3]), f"{__package__}.{_RUST_DRIVER.stem}")
        start_rust = shlex.join([*python, for_rust, str(programs.parent)])
        _update(programs / "rustc-wrapper", os.fsencode(f'#!/bin/sh\nexec {start_rust} rust "$@"\n'))
        for language, variable, real, usual in (
            ("c", "CC", toolchain.cc, {name: name for name in CXX_NAMES}),
            ("c++", "CXX", toolchain.cxx, CXX_NAMES),
        ):
            names = {*usual.values(), f"{triplet}-{usual['gcc']}", f"{usual[toolchain.family]}-{toolchain.major}"}
            pythons = (sysconfig.get_config_var(variable) or "").split()  # setuptools calls the one that built Python.
            names.update(os.path.basename(command[0]) for command in (real, pythons) if command)
            for name in names - {*LAUNCHERS, "env"}:
                _update(programs / name, os.fsencode(f'#!/bin/sh\nexec {start} {language} "$@"\n'))
        if gfortran := self._gfortran:
            names = {"gfortran", "f95", f"{triplet}-gfortran", f"gfortran-{gfortran.major}", Path(gfortran.cc[0]).name}
            for name in names:
                _update(programs / name, os.fsencode(f'#!/bin/sh\nexec {start} fortran "$@"\n'))
        for name in ("strip", "llvm-strip", f"llvm-strip-{toolchain.major}", f"{triplet}-strip"):
            _update(programs / name, _STRIP.encode())


def _write_hooks(folder: Path, hooks: Sequence[Path]) -> Path:
    folder.mkdir(exist_ok=True)
    _update(folder / "sitecustomize.py", _STARTUP_HOOK.read_bytes())
    for hook in hooks:
        _update(folder / f"_sanitize_{hook.name}", hook.read_bytes())
    return folder


def _update(path: Path, content: bytes) -> None:
    """Writes an executable file unless it is up to date: CMake and Meson configure again if the compiler is newer."""
    if not path.exists() or path.read_bytes() != content:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_bytes(content)
        draft.chmod(0o700)
        draft.replace(path)
