"""Brings an unpacked wheel up to date with files whose edits rebuild nothing, such as modules that were only copied."""

import operator
import os
import shutil
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from posixpath import basename, dirname, join

from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.backends.records import BuildJob, BuildRecord
from pytest_sanitize.instrument.sources.files import SourceListing, file_hash, is_large


def shipped_files(site: Path, states: Mapping[str, str]) -> dict[str, list[str]]:
    """For each source that the wheel holds unchanged: its state, then its names in the wheel."""
    by_name: dict[str, list[str]] = {}
    for name in states:
        by_name.setdefault(basename(name), []).append(name)
    shipped: dict[str, list[str]] = {}
    for path in sorted(site.rglob("*")):
        target = str(path.relative_to(site))
        if path.name not in by_name or not path.is_file() or ".dist-info/" in target:
            continue
        size = path.stat().st_size
        state = f"{size}:" if is_large(target, size) else file_hash(path)  # Of a signature, only the size is kept.
        if equal := [name for name in by_name[path.name] if state and states[name].startswith(state)]:
            # Many an `__init__.py` is empty, so the longest shared tail decides.
            name = max(equal, key=lambda name: (_shared_tail(name, target), -len(name)))
            shipped.setdefault(name, [states[name]]).append(target)
    return shipped


def _shared_tail(one: str, other: str) -> int:
    """How many parts two paths have in common at their ends."""
    return len(list(takewhile(bool, map(operator.eq, reversed(one.split("/")), reversed(other.split("/"))))))


def _package_folders(shipped: Mapping[str, list[str]]) -> dict[str, str]:
    """The checkout's folders that the wheel has files from, and their names in the wheel."""
    return {dirname(name): dirname(entry[1]) for name, entry in shipped.items() if dirname(name) and dirname(entry[1])}


def _counterpart(name: str, folders: Mapping[str, str]) -> str | None:
    """The name that a file of the checkout would have in the wheel, if it lies in one of the package's folders."""
    folder = dirname(name)
    while folder and folder not in folders:
        folder = dirname(folder)
    return join(folders[folder], name[len(folder) + 1 :]) if folder else None


def unshipped_files(shipped: Mapping[str, list[str]], listing: SourceListing) -> list[str]:
    """The files that lie in the package's folders, and that the wheel leaves out."""
    folders = _package_folders(shipped)
    return [name for name in listing.files if name not in shipped and _counterpart(name, folders)]


def current_entry(entry: Path, record: BuildRecord, job: BuildJob) -> Path:
    """The build's entry, or a copy of it with the checkout's later changes. A run may be using the entry itself."""
    listing, file_states = job.listing, job.file_states
    changes: dict[str, tuple[str, str | None]] = {}  # For a name in the wheel: its source, and that file's new state.
    for name, (state, *targets) in record.shipped.items():
        if name not in record.inputs and (now := file_states.of(name)) != state:
            changes.update((target, (name, now)) for target in targets)
    folders, known = _package_folders(record.shipped), {*record.shipped, *record.unshipped}
    for name in listing.files:
        if name not in known and (target := _counterpart(name, folders)) and f"site/{target}" not in record.sizes:
            changes[target] = name, file_states.of(name)
    if not changes:
        return entry

    def fill(copy: Path) -> None:
        for name in record.sizes:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            if name.removeprefix("site/") not in changes:
                _link_or_copy(entry / name, copy / name)
        for target, (name, now) in changes.items():
            if now:
                (copy / "site" / target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(listing.root / name, copy / "site" / target)

    copy = cache.filled_entry(f"{entry.name}-{cache.digest(sorted(changes.items()))}", fill)
    for older in entry.parent.glob(f"{entry.name}-*"):
        cache.discard(older.name)
    return copy


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
