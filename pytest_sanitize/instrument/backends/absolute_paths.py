"""Finds the files that a build used by an absolute path, and so not in the mirror, where access times would tell."""

import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pytest_sanitize.instrument.compilers.file_uses import FileUses

RECIPES = ("Makefile", "makefile", ".mk", "CMakeLists.txt", ".cmake", "meson.build", ".sh")
_QUOTED = re.compile(r"""(?<=["'])/[^"'\n]+""")
# A path may be joined to an option of one letter. ninja and the shell escape a space.
_BARE = re.compile(r"""(?:(?<![\w./)}])|(?<=(?<!\S)-[A-Za-z]))/(?:[$\\] |[^\s"'`:;,|&<>()])+""")
_NO_FILES = re.compile(r"/(proc|sys|dev(?!/shm/))/")
_TOOLS = re.compile(r"^(/usr)?/s?bin/|/(site|dist)-packages/|/share/cmake[^/]*/")


def files_used(uses: FileUses, recipes: Iterable[Path]) -> set[str]:
    """The files that Python read, and those that its commands and the `recipes` name, spelt as they were there.

    The build's own output is left out, and so are its tools.
    """
    texts = [*uses.passed, *(os.fsdecode(path.read_bytes()) for path in recipes if path.is_file())]
    named = {path for text in texts for path in _paths_in(text)} | set(filter(os.path.isabs, uses.passed))
    pythons = (os.path.realpath(sysconfig.get_path(name)) + "/" for name in ("stdlib", "scripts"))
    python, written = (os.path.realpath(sys.executable), *pythons), set(map(os.path.realpath, uses.written))
    found = set()
    for path in {*map(_source_of, uses.read), *uses.copied, *named}:
        if not _NO_FILES.match(path) and not _TOOLS.search(path) and os.path.isfile(path):
            real = os.path.realpath(path)
            if real not in written and not real.startswith(python):
                found.add(path)
    return found


def _paths_in(text: str) -> Iterator[str]:
    yield from _QUOTED.findall(text)
    yield from (re.sub(r"[$\\] ", " ", path) for path in _BARE.findall(text))


def _source_of(path: str) -> str:
    """An import that finds current bytecode never opens the source."""
    with suppress(ValueError):
        return importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    return path
