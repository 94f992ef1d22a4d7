"""Reads what `file_hook` noted about the files that a build's Python processes used."""

import os
from contextlib import suppress
from pathlib import Path

from pytest_sanitize.frozen import frozen


@frozen
class FileUses:
    """What became of files during a build. Paths are absolute, as the build spelt them."""

    read: set[str]  # By Python, or by any program in the form of a copy.
    written: set[str]
    copied: set[str]  # Opened only to be copied or packed, which left the access time alone.
    packed: dict[str, list[str]]  # For a `.py` file, its names and those of its copies in archives.
    passed: set[str]  # The words with a slash in the commands that Python started.


def start_afresh(wrappers: Path) -> None:
    """Forgets the last build, except for its copies that still exist: the next may read one and not make it again."""
    (wrappers / "files").unlink(missing_ok=True)
    (wrappers / "copies").mkdir(parents=True, exist_ok=True)
    for path in list((wrappers / "copies").iterdir()):
        link = path.with_suffix("")
        if not link.exists() or (status := link.stat()).st_nlink == 1 or link.name != str(status.st_ino):
            path.unlink()


def read_uses(wrappers: Path) -> FileUses:
    uses = FileUses(set(), set(), set(), {}, set())
    with suppress(FileNotFoundError):
        fields = iter(os.fsdecode((wrappers / "files").read_bytes()).split("\0"))
        for use, subject, detail in zip(fields, fields, fields, strict=False):
            if use == "packed":
                uses.packed.setdefault(subject, []).append(detail)
            else:
                getattr(uses, use).add(subject)
    for origin in wrappers.glob("copies/*.origin"):
        if origin.with_suffix("").stat().st_atime_ns:
            uses.read.add(os.readlink(origin))
    return uses
