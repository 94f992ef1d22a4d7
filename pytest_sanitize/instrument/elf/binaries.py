"""Finds the binaries in a directory, the names that import them, and the libraries that they load."""

import os
import re
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.elf import reader
from pytest_sanitize.instrument.products import BinaryKind, ProjectBinary
from pytest_sanitize.system.serialization import from_data, to_data

_SHARED_OBJECT = re.compile(r"\.so(\.\d+)*$")
_BUILD_OR_COPY = re.compile(r"(/entries/product-\w+)(?:-\w+)?/")
_NEVER_OURS = {"CMakeFiles", "meson-private", "__pycache__", "node_modules", "site-packages", "pytest-sanitize"}
_NEVER_OURS |= {".git", ".tox", ".nox", ".cache"}


def is_shared_object(name: str) -> bool:
    return ".so" in name and _SHARED_OBJECT.search(name) is not None


def find_library(name: str, first: Sequence[Path] = ()) -> Path | None:
    """The shared library of this name in the folders `first`, in `LD_LIBRARY_PATH`, or in the system's folders."""
    usual = (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/local/lib64", "/usr/local/lib", "/usr/lib")
    folders = [*map(str, first), *os.environ.get("LD_LIBRARY_PATH", "").split(":"), *usual]
    return next((Path(it, name).resolve() for it in folders if it and reader.is_elf(Path(it, name))), None)


def identity(path: Path) -> tuple[str, str | None]:
    """The key under which facts about a binary are remembered.

    The copy of a build that has later Python files holds hard links to the build's binaries, and shares their keys.
    Making a link moves a file's change time, so that is left out.
    """
    signature, (original, in_build) = cache.signature(path), _BUILD_OR_COPY.subn(r"\1/", str(path))
    return original, signature.rpartition(":")[0] if signature and in_build else signature


def remembered_info(path: Path) -> reader.ElfInfo | None:
    """`reader.inspect`, without the cost of importing pyelftools for a file that was seen before."""
    key = ("elf", identity(path), cache.signature(reader.__file__))
    data = cache.remembered(key, lambda: to_data(reader.inspect(path)) or {})
    return from_data(reader.ElfInfo, data) if data else None


def module_name(path: Path, import_root: Path | None = None) -> str | None:
    """The name that imports a file from `import_root`, by default above its outermost package, if this Python can."""
    stem, dot, suffix = path.name.partition(".")
    if dot + suffix not in EXTENSION_SUFFIXES:
        return None
    if import_root is None:
        import_root = next((above for above in path.parents if not (above / "__init__.py").exists()), path.parent)
    parts = [*path.parent.relative_to(import_root).parts, stem]
    return ".".join(parts[:-1] if stem == "__init__" else parts) or path.parent.name


def describe(path: Path, name: str | None = None, import_root: Path | None = None) -> ProjectBinary | None:
    """Describes a file as a binary of the project. None if it is no binary, or a module for another Python."""
    info = remembered_info(path)
    if info is None:
        return None
    module = module_name(path, import_root) if info.kind is BinaryKind.MODULE else None
    if info.kind is BinaryKind.MODULE and module is None and ".cpython-" in path.name:
        return None
    return ProjectBinary(path.resolve(), name or path.name, info.kind, info.tools, module)


def candidates(directory: Path) -> Iterator[Path]:
    """The ELF files below a directory, outside environments and build systems' own probes."""
    for top, folders, names in os.walk(directory):
        if top != str(directory) and ("pyvenv.cfg" in names or "conda-meta" in folders):
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - _NEVER_OURS)
        for name in sorted(names):
            path = os.path.join(top, name)
            plausible = is_shared_object(name) or (not name.endswith((".py", ".o")) and os.access(path, os.X_OK))
            if plausible and not os.path.islink(path) and os.path.isfile(path) and reader.is_elf(path):
                yield Path(path)


def scan(directory: Path, import_root: Path | None = None) -> tuple[ProjectBinary, ...]:
    """Every module, library and executable below a directory. See `module_name` for `import_root`."""
    found = (describe(path, str(path.relative_to(directory)), import_root) for path in candidates(directory))
    return tuple(filter(None, found))
