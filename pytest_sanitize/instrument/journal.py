"""What the compiler was asked during a build: the files that it read, and the failures that the build hid."""

from __future__ import annotations

import marshal
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_sanitize.instrument.elf import exports_and_imports

_MODULE = re.compile(rb"PyInit_|PyModuleDef|PYBIND11_MODULE|NB_MODULE|BOOST_PYTHON_MODULE")
_MAIN = re.compile(rb"\bmain\s*\(")
_BARE_INLINE = re.compile(rb"^(?![^\n(]*\b(?:static|extern)\b)[\w \t*]*\binline\b[\w\s*]*?(\w+)\s*\([^;{]*\{", re.M)
_PROBE = re.compile(r"(?<![a-z])((flag)?checks?|probes?|(conf)?tests?|have|has|try|detect|features?)(?![a-z])", re.I)
_PROBE_BYTES = 8192


@dataclass(frozen=True)
class CompilerCall:
    status: int
    sources: list[str]
    output: str
    shared: bool
    errors: bytes
    read: list[str]


def read_journal(wrappers: Path) -> list[CompilerCall]:
    calls = []
    with suppress(FileNotFoundError, EOFError, ValueError), (wrappers / "journal").open("rb") as stream:
        while True:
            calls.append(CompilerCall(*marshal.load(stream)))
    return calls


def hidden_failure(calls: list[CompilerCall], top: Path, project: Path) -> CompilerCall | None:
    """In a build that succeeded, a failure that was neither a probe nor tried again: an optional extension's."""
    succeeded = [call for call in calls if call.status == 0]
    mended = {call.output for call in succeeded} | {source for call in succeeded for source in call.sources}
    for call in calls:
        if call.status and mended.isdisjoint(call.sources or [call.output]) and _is_product(call, top, project):
            return call
    return None


def undefined_inline_functions(calls: list[CompilerCall], top: Path, built: list[Path]) -> list[str]:
    """C's bare `inline` defines no function. A project that never built at -O0 may not know that it lacks one."""
    read = {path for call in calls if any(source.endswith(".c") for source in call.sources) for path in call.read}
    texts = (Path(path).read_bytes() for path in read if path.startswith(f"{top}/") and os.path.isfile(path))
    names = {name.decode() for text in texts if b"inline" in text for name in _BARE_INLINE.findall(text)}
    if not names:
        return []
    tables = [exports_and_imports(path, names) for path in built]
    return sorted({name for _, needed in tables for name in needed}.difference(*(defined for defined, _ in tables)))


def _is_product(call: CompilerCall, top: Path, project: Path) -> bool:
    if call.shared and re.search(r"\.(cpython-[^.]+|abi3)\.so$", call.output):
        return True
    for source in map(Path, call.sources):
        # A probe's source is written for the occasion, and is either gone by now or outside the project.
        if source.is_relative_to(top) and os.path.isfile(source):
            text = source.read_bytes()
            probing = _MAIN.search(text) or _PROBE.search(os.path.relpath(source, project))
            if _MODULE.search(text) or len(text) > _PROBE_BYTES or not probing:
                return True
    return False
