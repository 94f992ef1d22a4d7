"""Tells which languages a binary is written in, and which tools the code of each was compiled for."""

from collections.abc import Collection, Iterable
from pathlib import Path

from pytest_sanitize.frozen import frozen
from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.elf import binaries, reader, units
from pytest_sanitize.model import BinaryLanguage, Language, ToolName
from pytest_sanitize.system.serialization import from_data, to_data
from pytest_sanitize.tools.registry import ToolSet, describe


@frozen
class Part:
    """The compilation units of a binary that have the same language and tools."""

    language: str  # A `Language`, or what `units` calls other code.
    tools: tuple[ToolName, ...]
    unsure: tuple[ToolName, ...]  # Some of the units have these too, but no recorded flags tell which.
    names: tuple[str, ...]
    flags: tuple[str, ...]  # Those that any of the units has.

    def lacks(self, wanted: Iterable[ToolName]) -> list[ToolName]:
        """The wanted tools that it lacks, although its language has them."""
        missing = (name for name in wanted if name not in (*self.tools, *self.unsure))
        return [name for name in missing if self.language not in describe(name).not_for]


def parts_of(path: Path) -> list[Part] | None:
    """The parts of a binary. None if they cannot be read."""
    key = ("parts", binaries.identity(path), *map(cache.signature, (__file__, units.__file__, reader.__file__)))
    data = cache.remembered(key, lambda: None if (parts := _read(path)) is None else list(map(to_data, parts)))
    return None if data is None else [from_data(Part, each) for each in data]


def languages_of(path: Path, tools: ToolSet) -> tuple[BinaryLanguage, ...]:
    """Each language of a binary, with those of the tools that all its code has."""
    parts = (parts_of(path) or ()) if tools.compiled else ()
    having: dict[str, tuple[str, ...]] = {}
    for part in (each for each in parts if each.language not in units.OF_NO_LANGUAGE):
        having[part.language] = tuple(str(it) for it in having.get(part.language, tools.compiled) if it in part.tools)
    return tuple(BinaryLanguage(name, having[name]) for name in sorted(having))


def not_applicable(path: Path, wanted: Iterable[str]) -> list[str]:
    """The wanted tools that none of a binary's languages has, such as UBSan for Rust."""
    partial = [name for name in wanted if describe(name).not_for]
    written_in = {part.language for part in parts_of(path) or ()} & set(Language) if partial else set()
    return [name for name in partial if written_in and written_in <= describe(name).not_for]


def escaped_tools(path: Path, has: Collection[str], wanted: Iterable[str]) -> list[str]:
    """The wanted tools that a binary lacks, although it could have been built with them."""
    missing = [name for name in wanted if name not in has]
    return [name for name in missing if name not in not_applicable(path, missing)]


def _shown(unit: units.Unit) -> str:
    """A unit's name for people. Rust's object files are named by a crate and a hash, or by a hash alone."""
    name = Path(unit.name).name
    return name if unit.language != Language.RUST or name.endswith(".rs") else name.rpartition("-cgu")[0].split(".")[0]


def _read(path: Path) -> list[Part] | None:
    info = binaries.remembered_info(path)
    static_runtime = info and info.runtimes and not any(map(reader.runtime_of, info.needed))
    if info is None or (found := units.read_units(path, bool(static_runtime))) is None:
        return None
    has = {unit: reader.tools_in_flags(unit.flags or ()).union(unit.tools) for unit in found}
    unsure: dict[units.Unit, set[ToolName]] = {unit: set() for unit in found}
    # A tool that is in the binary, and in no unit's flags, is owed to the units whose flags would not show it.
    for name in set(ToolSet(info.tools).compiled).difference(*has.values()):
        if describe(name).language_checks:
            suspects = [unit for unit in found if unit.language == Language.CXX]
        else:
            suspects = [unit for unit in found if unit.language in units.C_FAMILY and unit.flags is None]
        for unit in suspects:
            (has if len(suspects) == 1 else unsure)[unit].add(name)
    groups: dict[tuple[str, tuple[ToolName, ...], tuple[ToolName, ...]], list[units.Unit]] = {}
    for unit in found:
        groups.setdefault((str(unit.language), ToolSet(has[unit]).names, ToolSet(unsure[unit]).names), []).append(unit)
    return [
        Part(
            *key,
            names=tuple(sorted({_shown(unit) for unit in group} - {""})),
            flags=tuple(sorted({flag for unit in group for flag in unit.flags or () if flag[:2] not in ("-I", "-D")})),
        )
        for key, group in groups.items()
    ]
