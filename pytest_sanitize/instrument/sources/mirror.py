"""Copies a checkout into the cache and keeps that mirror up to date, so that no build changes the user's tree."""

import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pytest_sanitize.instrument import cache
from pytest_sanitize.instrument.process import output_of
from pytest_sanitize.instrument.sources import files, scripts
from pytest_sanitize.system.textfile import read_text

_VENDORED = {"vendor", "vendored", "third_party", "third-party", "3rdparty", "external", "extern", "deps", "prebuilt"}
_OBJECTS = (".o", ".lo", ".gch")
_YEAR_1981 = 347_155_200 * 10**9  # A wheel cannot hold a much older file.


class Mirror:
    """The copy of the project at `root`.

    The copy is `path`. It lies in `top`, which stands for `real_top`, an ancestor of `root`. The folders between the
    two hold links to the project's neighbours, so that `../include` resolves. A project that is `alone`, as one from an
    archive is, has no neighbours.
    """

    def __init__(self, root: Path, directory: Path, alone: bool) -> None:
        self.root = root
        above = [] if alone else list(root.parents)[:-1]
        repository = next((index for index, folder in enumerate(above) if os.path.exists(folder / ".git")), 0)
        self.ancestors = above[: max(2, repository + 1)]
        self.real_top = self.ancestors[-1] if self.ancestors else root
        self._directory = directory
        self.top = directory / (self.real_top.name or "project")
        self.path = self._copy_of(root)
        self.for_make = scripts.folders_for_make(root, self.ancestors)  # Neighbours that are copied, and not linked.
        self.neighbour_copies: dict[str, Path] = {}  # Copies of the files in those folders, and their originals.

    def create(self, listing: files.SourceListing, prebuilt: Iterable[str]) -> dict[str, str]:
        """Copies everything afresh, and returns the state of each file as it was copied."""
        cache.remove(self._directory)
        self.path.mkdir(parents=True)
        for outside in self.for_make:
            self._copy_neighbours(outside)
        self._make_folders(listing)
        for folder in listing.repositories:
            _share_git_history(self.root / folder, self.path / folder)
        states = {name: self._copy(name, None) for name in (*listing.files, *prebuilt)}
        return {name: state for name, state in states.items() if state}

    def update(self, listing: files.SourceListing, copied: dict[str, str], current: dict[str, str]) -> dict[str, str]:
        """Copies the files whose state is no longer as in `copied`. Generated sources stay, and objects go."""
        self._make_folders(listing)
        for name in copied.keys() - current.keys():
            (self.path / name).unlink(missing_ok=True)
        states = {name: state for name, state in copied.items() if name in current}
        changed = [name for name, state in current.items() if state != copied.get(name)]
        now = time.time_ns()
        # Newer than anything that was generated, and in the order that they have in the checkout.
        for index, name in enumerate(sorted(changed, key=lambda name: (self.root / name).stat().st_mtime_ns)):
            if state := self._copy(name, now + index):
                states[name] = state
        self._remove_outputs(states)
        return states

    def _copy_of(self, real: Path) -> Path:
        return self.top / real.relative_to(self.real_top)

    def _make_folders(self, listing: files.SourceListing) -> None:
        for ancestor in self.ancestors:
            self._link_neighbours(ancestor)
        for folder in listing.folders:
            (self.path / folder).mkdir(exist_ok=True)
        for name, target in listing.links.items():
            if (self.path / name).parent.is_dir() and not os.path.lexists(self.path / name):
                (self.path / name).symlink_to(target)

    def _copy_neighbours(self, folder: Path) -> None:
        """Copies a folder where make runs. Through a link, make would reuse and overwrite the user's objects."""
        listing, copy = files.list_sources(folder), self._copy_of(folder)
        libraries = [name for name in listing.compiled if not name.endswith(_OBJECTS)]

        def outside_project(names: Iterable[str]) -> list[str]:
            return [name for name in names if not (folder / name).is_relative_to(self.root)]

        for name in outside_project(listing.folders):
            (copy / name).mkdir(parents=True, exist_ok=True)
        for name in outside_project([*listing.files, *libraries]):
            source, target = folder / name, copy / name
            with suppress(FileNotFoundError, PermissionError):
                if name in libraries or not files.is_large(name, source.stat().st_size):
                    shutil.copy2(source, target)
                    target.chmod(target.stat().st_mode | 0o200)
                    self.neighbour_copies[str(target)] = source
                else:
                    target.symlink_to(source)
                if name in libraries:  # So that make builds it again, if it can.
                    os.utime(target, ns=(_YEAR_1981, _YEAR_1981))
        for name in outside_project(listing.links):
            if (copy / name).parent.is_dir():
                (copy / name).symlink_to(listing.links[name])

    def _link_neighbours(self, ancestor: Path) -> None:
        """Links to all that lies in an ancestor. The access time of a link is 0 until a build follows it."""
        copy = self._copy_of(ancestor)
        with suppress(PermissionError):
            for name in os.listdir(ancestor):
                if name == ".git":
                    _share_git_history(ancestor, copy)
                elif not os.path.lexists(copy / name) and not any(map(ancestor.is_relative_to, self.for_make)):
                    (copy / name).symlink_to(ancestor / name)
                if (copy / name).is_symlink():  # Also an older one: the cache's eviction follows every link.
                    os.utime(copy / name, ns=(0, time.time_ns()), follow_symlinks=False)

    def neighbours_visited(self) -> list[Path]:
        """The files and folders around the project whose links the build followed, as their access times tell."""
        links = (
            path for folder in map(self._copy_of, self.ancestors) for path in folder.iterdir() if path.is_symlink()
        )
        return [self.real_top / link.relative_to(self.top) for link in links if link.lstat().st_atime_ns]

    def _copy(self, name: str, modified: int | None) -> str | None:
        """Copies one file, or links to a large one, and returns its state. `modified` sets the copy's time."""
        source, target = self.root / name, self.path / name
        target.unlink(missing_ok=True)
        try:
            status = source.stat()
            data = None if files.is_large(name, status.st_size) else source.read_bytes()
        except OSError:  # Gone since it was listed, or not ours to read. If the build needs it, the build says so.
            return None
        if data is None:
            target.symlink_to(source)
            return cache.signature(source)
        # TOML readers refuse a byte order mark.
        target.write_bytes(read_text(source).encode() if name in ("pyproject.toml", "setup.cfg") else data)
        target.chmod(status.st_mode & 0o111 | 0o644)
        # An access time before the modification time is updated by the next read, also under `relatime`.
        os.utime(target, ns=(0, modified or min(max(status.st_mtime_ns, _YEAR_1981), time.time_ns())))
        return files.content_hash(data)

    def _remove_outputs(self, copied: Mapping[str, str]) -> None:
        """Deletes objects, except CMake's and Meson's: setuptools and many Makefiles miss an edited header."""
        for top, folders, names in os.walk(self.path):
            prefix = "" if top == str(self.path) else os.path.relpath(top, self.path) + "/"
            if "CMakeCache.txt" in names or "meson-private" in folders or prefix == ".git/":
                folders.clear()
                continue
            for name in folders:
                staged = files.SETUPTOOLS_OUTPUT.search(prefix + name) and name.startswith(("lib", "bdist"))
                if staged or name == "__pycache__":
                    cache.remove(Path(top, name))
            for name in names:
                if files.COMPILER_OUTPUT.search(name) and prefix + name not in copied:
                    os.unlink(os.path.join(top, name))

    def files_read(self, names: Iterable[str]) -> set[str] | None:
        """Which of the copies were opened since they were made, or None on a file system that does not tell."""
        trial = self._directory / "access-time"
        trial.write_bytes(b"?")
        os.utime(trial, ns=(0, time.time_ns()))
        trial.read_bytes()
        if not trial.stat().st_atime_ns:
            return None
        read = set()
        for name in names:
            with suppress(FileNotFoundError):
                if not os.lstat(self.path / name).st_atime_ns:
                    continue
            read.add(name)
        return read


def vendored_binaries(listing: files.SourceListing, released: bool) -> list[str]:
    """The objects and libraries that are the project's input. Others are from an earlier build, and must go.

    A `released` project came from an archive, which holds no earlier build.
    """
    if released or not listing.compiled:
        return listing.compiled
    tracked = set((output_of("git", "ls-files", "-z", cwd=listing.root) or "").split("\0"))
    linked = [name for name in listing.compiled if not name.endswith(_OBJECTS)]
    # A library beside a Makefile was made by it.
    return [
        name
        for name in linked
        if (name in tracked or not _VENDORED.isdisjoint(name.split("/")))
        and not (listing.root / name).with_name("Makefile").exists()
    ]


def _share_git_history(real: Path, copy: Path) -> None:
    """Makes `copy` a work tree of the repository, for version plugins, with an index of its own for git to write."""
    with suppress(OSError):
        git = real / ".git"
        if git.is_file():
            git = real / os.fsdecode(git.read_bytes()).partition("gitdir:")[2].strip()
        shared = git / os.fsdecode((git / "commondir").read_bytes()).strip() if (git / "commondir").exists() else git
        (copy / ".git").mkdir()
        (copy / ".git" / "commondir").write_bytes(os.fsencode(shared.resolve()) + b"\n")
        for path in (git / "HEAD", git / "index", *git.glob("sharedindex.*")):
            shutil.copyfile(path, copy / ".git" / path.name)
