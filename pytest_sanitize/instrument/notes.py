"""Writes the summary's warnings about what the tools cannot check in the project's binaries."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.elf import binaries, languages, libraries, reader, units
from pytest_sanitize.instrument.products import BinaryKind, Product
from pytest_sanitize.instrument.sources.files import NATIVE_SOURCES, list_sources
from pytest_sanitize.tools import sanitizers, user_options
from pytest_sanitize.tools.registry import ToolSet
from pytest_sanitize.wording import listed

_SHOWN = 3
_WEAKENING = r"-fno-sanitize=\S+|-fsanitize-(ignore|black)list=\S+"
_UNKNOWN, _WEAKENED = "unknown", "weakened"  # Keys of a survey, beside the languages.


def product_notes(products: Sequence[Product], tools: ToolSet) -> Iterator[str]:
    """All the warnings about what was built or found."""
    for product in products:
        yield from product.notes
        yield from _stale_notes(product)
    yield from binary_notes({binary.path: binary.name for product in products for binary in product.binaries}, tools)
    if tools.wraps_process and not any(product.binaries for product in products):
        yield (
            "no binary of the project was found, so errors in any installed package count; "
            "to choose one: --sanitize-build=never --sanitize-source=NAME"
        )


def binary_notes(names: Mapping[Path, str], tools: ToolSet) -> Iterator[str]:
    """The warnings that can be read from the binaries themselves. `names` are what messages call them."""
    infos = {path: info for path in names if (info := binaries.remembered_info(path))}
    wanted = set(tools.compiled)
    if plain := [names[path] for path, info in infos.items() if languages.escaped_tools(path, info.tools, wanted)]:
        yield f"not instrumented with {ToolSet(wanted)}: {listed(plain, _SHOWN)}"
    if bare := [names[path] for path, info in infos.items() if not info.debug]:
        yield f"no debug information, so findings there have no line: {listed(bare, _SHOWN)}"
    yield from libraries.unchecked_note({path: info.needed for path, info in infos.items()}, names, tools, "linked")
    instrumented = {path: names[path] for path in infos if wanted and names[path] not in plain}
    yield from _language_notes(instrumented, tools)
    yield from _survey_notes({name: _survey(path, tools) for path, name in instrumented.items()}, tools)
    if own_heap := [names[path] for path in infos if tools.watches_heap and _has_own_allocator(path)]:
        yield f"warning: an allocator of its own hides overflows, uses after free and leaks: {listed(own_heap, _SHOWN)}"
    hook_notes = (note for path, info in infos.items() for note in _hook_notes(names[path], info, tools))
    yield from list(hook_notes)[: 2 * _SHOWN]
    openmp = [names[path] for path, info in infos.items() if re.search(r"\blib[gi]?omp", " ".join(info.needed))]
    if openmp and tools.finds_races and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        yield f"warning: OpenMP runs on one thread, so its races are not looked for: {listed(openmp, _SHOWN)}"


def _has_own_allocator(path: Path) -> bool:
    """Whether jemalloc or mimalloc is linked in under names of its own, as for Rust's `#[global_allocator]`."""

    def search() -> bool:
        return any(symbol.defined for symbol in reader.find_symbols(path, rb"_rjem_malloc|mi_malloc_aligned"))

    return bool(cache.remembered(("allocator", binaries.identity(path)), search))


def _survey(path: Path, tools: ToolSet) -> dict[str, list[str]]:
    """The names of a binary's uninstrumented units by language, and the flags that weaken the instrumented ones."""
    if (parts := languages.parts_of(path)) is None:
        return {_UNKNOWN: ["binutils' readelf is missing, or failed on it"]}
    asked = tools.sanitizers.values()
    weakening = re.compile("|".join(filter(None, [_WEAKENING, *(each.weakening_flags for each in asked)])))
    generated = [by_family for each in asked for by_family in each.generated_code_flags.values()]
    ours = {flag for by_family in generated for flags in by_family.values() for flag in flags}
    survey: dict[str, list[str]] = {}
    if not parts or any(name in part.unsure for part in parts for name in tools.compiled):
        survey[_UNKNOWN] = ["its compile flags were not recorded (-g -grecord-gcc-switches)"]
    for part in parts:
        if part.lacks(tools.compiled):
            survey.setdefault(part.language, []).extend(part.names)
        elif asked:
            survey.setdefault(_WEAKENED, []).extend(set(filter(weakening.fullmatch, part.flags)) - ours)
    return {key: values for key, values in survey.items() if values}


def _language_notes(names: Mapping[Path, str], tools: ToolSet) -> Iterator[str]:
    """Says which tools each language has in a mixed binary. C, C++ and Cython count as one if their tools agree."""
    mixed: dict[str, list[str]] = {}
    for path, name in names.items():
        found = languages.languages_of(path, tools)
        if len({(each.name in units.C_FAMILY or each.name, each.instrumented) for each in found}) > 1:
            parts = (f"{each.name} ({','.join(each.instrumented) or 'not instrumented'})" for each in found)
            mixed.setdefault(", ".join(parts), []).append(name)
    return (f"the languages of {listed(alike, _SHOWN)}: {parts}" for parts, alike in mixed.items())


def _survey_notes(surveys: Mapping[str, Mapping[str, list[str]]], tools: ToolSet) -> Iterator[str]:
    def binaries_with(*keys: str) -> str:
        return listed([name for name, survey in surveys.items() if not survey.keys().isdisjoint(keys)], _SHOWN)

    def values_of(key: str, limit: int) -> str:
        return listed(sorted({value for survey in surveys.values() for value in survey.get(key, ())}), limit)

    compiled, keys = ToolSet(tools.compiled), {key for survey in surveys.values() for key in survey}
    if plain := sorted(keys - {_UNKNOWN, _WEAKENED}):
        parts = "; ".join(f"{language} ({values_of(language, _SHOWN)})" for language in plain)
        yield f"warning: some code in {binaries_with(*plain)} is not instrumented with {compiled}: {parts}"
    if _WEAKENED in keys:
        flags = values_of(_WEAKENED, 8)
        yield f"warning: code in {binaries_with(_WEAKENED)} is compiled with {flags}, which can hide defects"
    if _UNKNOWN in keys:
        yield f"cannot tell whether all code in {binaries_with(_UNKNOWN)} is instrumented: {values_of(_UNKNOWN, 2)}"


def _hook_notes(name: str, info: reader.ElfInfo, tools: ToolSet) -> Iterator[str]:
    """Warns of options and suppressions that are compiled into an executable. A runtime ignores those of a library."""
    for tool in tools.with_included() if info.kind is BinaryKind.EXECUTABLE else ():
        if f"__{tool.name}_default_options" in info.hooks:
            options = sanitizers.parse_options(":".join(info.options), f"the defaults of {name}")
            yield from user_options.narrowing_notes(tool, options)
        for hook in (f"__{tool.name}_default_suppressions", f"__{tool.name}_is_turned_off"):
            if hook in info.hooks:
                yield f"{tool.label} leaves out what {hook} in {name} tells it to"


def _stale_notes(product: Product) -> Iterator[str]:
    """Warns if binaries that we did not build are older than their sources."""
    if product.state != "found" or product.root is None or not product.binaries:
        return
    built, edited = max(binary.path.stat().st_mtime_ns for binary in product.binaries), []
    for name in list_sources(product.root).files:
        with suppress(OSError):
            if name.endswith(NATIVE_SOURCES) and (product.root / name).stat().st_mtime_ns > built:
                edited.append(name)
    if edited:
        yield (
            f"warning: the binaries of {product.name} are older than {listed(edited, _SHOWN)}, "
            "so the tests may check old code; build them again"
        )
