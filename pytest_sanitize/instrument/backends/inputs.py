"""Works out which files a finished build read, because an edit of any of them must rebuild it."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.backends import absolute_paths
from pytest_sanitize.instrument.compilers.file_uses import FileUses
from pytest_sanitize.instrument.compilers.journal import CompilerCall
from pytest_sanitize.instrument.sources import files, scripts
from pytest_sanitize.instrument.sources.mirror import Mirror
from pytest_sanitize.tools.registry import ALL_TOOLS

_RUN_OUTPUT = (".log", ".xml", ".html", ".sarif", ".sqlite", ".db", ".out", ".tmp", ".lcov")
_INSTRUMENTED = re.compile(b"|".join([b"-fsanitize=", *(each.symbol for each in ALL_TOOLS.sanitizers.values())]))
_THIN_MEMBERS = re.compile(rb"// {46}(\d+) *`\n")  # The header of an archive's table of names, with the table's size.
# Above each statement, Cython quotes its line and those around it.
_QUOTATION = re.compile(r'^ */\* "(.+)":(\d+)\n((?: \*(?: .*)?\n)+)', re.M)
_IN_SITE = re.compile(r"^[^/]+\.data/(pure|plat)lib/")  # What a wheel has here is installed with its packages.
_ARROW = "# <<<<<<<<<<<<<<"


class BuildInputs:
    """The files that a build read. Access times tell, so make this before anything else reads the mirror."""

    def __init__(
        self, mirror: Mirror, states: Mapping[str, str], calls: Sequence[CompilerCall], uses: FileUses
    ) -> None:
        self._mirror, self._states, self._calls, self._uses = mirror, states, calls, uses
        self._opened = mirror.files_read(states)
        self._visited = mirror.neighbours_visited()
        self._read = {os.path.realpath(path) for path in {path for call in calls for path in call.read}}
        self.compiled = self._names(self._read)
        self._packed = {name: uses.packed[f"{mirror.path}/{name}"] for name in self._names(uses.packed)}
        self._used = self._names(os.path.realpath(path) for path in uses.read | uses.written if path.endswith(".py"))

    def _names(self, paths: Iterable[str]) -> set[str]:
        """The names of those paths that lie in the mirror."""
        prefix = f"{self._mirror.path}/"
        return {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}

    def inside(
        self, is_test: Callable[[str], bool], binaries: Collection[str], shipped: Mapping[str, list[str]]
    ) -> set[str]:
        """The names of the inputs in the checkout. A `.py` file that was only copied into the wheel is none."""
        stems = _compiled_modules(binaries)
        # `site_copy` can renew a file only where `shipped` names its every copy, and nothing else.
        used = self._used | {
            name
            for name, members in self._packed.items()
            if sorted(_IN_SITE.sub("", member) for member in members) != sorted(shipped.get(name, [])[1:])
        }
        named = set(re.findall(r"[\w./-]+/[\w.-]+", scripts.top_scripts(self._mirror.root)))
        return {
            name
            for name in self._states
            if name in self.compiled
            or Path(name).name in stems
            or ((not is_test(name) or name in named) and (name in used or self._was_read(name)))
        }

    def consulted(self, binaries: Collection[str]) -> set[str]:
        """The wheel's `.py` files that a script of the build also imported or read, other than to compile them."""
        stems = _compiled_modules(binaries)
        return {name for name in self._used & self._packed.keys() if Path(name).name not in stems}

    def _was_read(self, name: str) -> bool:
        if ".egg-info/" in name:
            return False
        # A large file, whose state is its signature, is a link, and that has no access time of its own.
        if self._opened is None or ":" in self._states[name]:
            return files.is_source(name) or not name.endswith(_RUN_OUTPUT)
        return name in self._opened

    def outside(self, is_test: Callable[[str], bool]) -> set[str]:
        """The paths of the inputs outside the checkout."""
        mirror, ours = self._mirror, f"{cache.cache_root()}/"
        read = self._read | self._reached(is_test)
        paths = {path for path in read if not path.startswith(ours) and os.path.isfile(path)}
        paths.update(map(str, scripts.files_named_outside(mirror.root)))
        copies = mirror.neighbour_copies
        paths.update(str(copies[copy]) for copy in copies if files.is_source(copy) or copy in read)
        # Another program may have read these: a Fortran compiler, a generator, or a script that copies sources.
        for place in map(Path.resolve, self._visited):
            names = filter(files.is_source, files.list_sources(place).files)
            sources = (place / name for name in names if not is_test(name))
            paths.update(str(path) for path in (place, *sources) if path.is_file() and not str(path).startswith(ours))
        return paths

    def _reached(self, is_test: Callable[[str], bool]) -> set[str]:
        """The real paths of the files that programs other than the compilers are known to have used."""
        mirror, prefix = self._mirror, f"{self._mirror.path}/"
        scripts = (name for name in self._states if name.endswith(absolute_paths.RECIPES) and self._was_read(name))
        recipes = {*(mirror.path / name for name in scripts), *(Path(call.cwd, "build.ninja") for call in self._calls)}
        paths = absolute_paths.files_used(self._uses, recipes)
        # The mirror's links lead to large files, which `inside` follows, and to folders of data.
        names = {path: os.path.normpath(path).removeprefix(prefix) for path in paths}
        is_known = (path for path, name in names.items() if name in self._states or (name[0] != "/" and is_test(name)))
        return set(map(os.path.realpath, paths.difference(is_known)))

    def plain_libraries(self) -> set[str]:
        """Objects and archives of the user's that were linked in as they were, with no sanitizer."""
        mirror, made = self._mirror, {os.path.realpath(call.output) for call in self._calls}
        linked = {Path(path).resolve() for call in self._calls if call.shared for path in call.read}
        found = set()
        for path in linked:
            real = mirror.real_top / path.relative_to(mirror.top) if path.is_relative_to(mirror.top) else path
            others = [sys.prefix, sys.base_prefix, str(cache.cache_root())] if real == path else []
            own = real.is_relative_to(mirror.real_top) and not any(map(path.is_relative_to, others))
            if own and path.suffix in (".o", ".lo", ".a") and str(path) not in made:
                with suppress(OSError):
                    if not _holds_instrumented_code(path):
                        found.add(os.path.relpath(real, mirror.root))
        return found

    def cython_sources(self) -> set[str]:
        """The Cython files whose C output is in the checkout and was compiled. Raises if one was edited since."""
        origins = set()
        for name in sorted(self.compiled & self._states.keys()):
            path = self._mirror.path / name
            if not name.endswith(files.UNITS) or files.file_hash(path) != self._states[name]:
                continue
            for origin, line, same in self._quotations(name):
                if not same:
                    raise SanitizeError(
                        f"{origin}:{line} was edited after Cython wrote {name}, and the build does not run Cython",
                        f"generate {name} again, as the project does (often `make cython`), or the old code is tested",
                    )
                origins.add(origin)
        return origins

    def _quotations(self, name: str) -> Iterator[tuple[str, int, bool]]:
        """For each line that a generated file quotes: its file and number, and whether it still reads the same."""
        text = self._text(name)
        if "Generated by Cython" not in text[:200]:
            return
        sources: dict[str, list[str]] = {}
        for file, number, quoted in dict.fromkeys(_QUOTATION.findall(text)):
            places = (os.path.normpath(folder / file) for folder in Path(name).parents)
            origin = next((place for place in places if place in self._states), None)
            lines = quoted.splitlines()
            marked = next((index for index, line in enumerate(lines) if line.endswith(_ARROW)), None)
            if origin is None or marked is None:
                continue
            if origin not in sources:
                sources[origin] = self._text(origin).split("\n")
            for at, line in enumerate(lines, int(number) - marked):
                now = "".join(sources[origin][at - 1 : at])
                yield origin, at, _letters(line[2:].removesuffix(_ARROW)) == _letters(now)

    def _text(self, name: str) -> str:
        return (self._mirror.path / name).read_text(encoding="ascii", errors="ignore")


def _compiled_modules(binaries: Collection[str]) -> set[str]:
    """The base names of the `.py` files from which Cython or mypyc would make these binaries."""
    return {Path(name).name.partition(".")[0] + ".py" for name in binaries}


def _holds_instrumented_code(path: Path) -> bool:
    """Whether an object or an archive does. A thin archive, as Meson makes them, holds only the paths of objects."""
    content = path.read_bytes()
    if not content.startswith(b"!<thin>\n"):
        return _INSTRUMENTED.search(content) is not None
    table = _THIN_MEMBERS.search(content)
    names = content[table.end() :][: int(table[1])].split(b"/\n")[:-1] if table else []
    return not names or any(_holds_instrumented_code(path.parent / os.fsdecode(name)) for name in names)


def _letters(line: str) -> str:
    """A line without what Cython changes in quoting it: spacing, and what would end a C comment."""
    return re.sub(r"\s|\[inserted by cython[^]]*\]", "", line)
