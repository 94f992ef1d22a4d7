"""Notes the files that a build's Python processes open, and keeps mere copying from counting as a read.

Access times tell what a build read, whichever program did it. So the functions that only copy a `.py` file, or pack it
into an archive, open it without changing its access time. Each copy starts with an access time of 0, and gets a hard
link in `copies/`, where that time can still be seen after the build has deleted the copy. A read that this file knows
nothing of leaves its mark as ever. `file_uses` reads the results.

Every Python of the build runs this file, so it imports nothing of ours.
"""

from __future__ import annotations

import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Functions, by the ends of their names, since setuptools has its own distutils and wheel.
_COPYING = (".shutil.copyfile", "distutils.file_util._copy_file_contents")  # They take `src` and `dst`.
_PACKING = (  # They take `filename` and `arcname`.
    *(".zipfile.write", ".wheel.wheelfile.write"),
    *(".mesonpy._wheelfile.write", ".scikit_build_core.build._wheelfile.write"),
)
_STARTING = {"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}  # Which argument is the command.
_WRAPPERS = os.path.dirname(os.path.dirname(__file__))
_JOURNAL, _COPIES = f"{_WRAPPERS}/files", f"{_WRAPPERS}/copies"
_real_open = io.open
_noted: set[tuple[str, str]] = set()


def _note(use: str, subject: str, detail: str = "") -> None:
    """Adds to the journal, in one write, since processes run side by side."""
    journal = os.open(_JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(journal, os.fsencode(f"{use}\0{subject}\0{detail}\0"))
    finally:
        os.close(journal)


def _note_path(use: str, given: Any) -> None:
    try:
        path = os.fsdecode(given)
        path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    except (TypeError, OSError):  # A descriptor, or a working directory that is gone.
        return
    if path != _JOURNAL and "\0" not in path and (use, path) not in _noted:
        _noted.add((use, path))
        _note(use, path)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        use = "written" if flags & (os.O_WRONLY | os.O_RDWR) else "copied" if flags & os.O_NOATIME else "read"
        _note_path(use, path)
    elif event == "os.rename":
        _note_path("written", arguments[1])
    elif event == "sqlite3.connect":  # It opens the file in C.
        _note_path("read", arguments[0])
    elif event == "os.utime":  # That may erase the sign of a read.
        _note_if_read(arguments[0])
    elif event in _STARTING:
        command = arguments[_STARTING[event]]
        for word in command if isinstance(command, (list, tuple)) else [command]:
            if isinstance(word, (str, bytes, os.PathLike)) and "/" in (text := _from_folder(word, event, arguments)):
                _note("passed", text.replace("\0", ""))


def _from_folder(word: Any, event: str, arguments: tuple[Any, ...]) -> str:
    """A command's word, or the path of the file that it names in the folder where the command is to run."""
    folder = arguments[2] if event == "subprocess.Popen" else None
    path = os.path.join(os.fsdecode(folder or ""), os.fsdecode(word))
    return path if os.path.isfile(path) else os.fsdecode(word)


def _note_if_read(path: Any) -> None:
    if (origin := _origin(path)) and (status := os.stat(path)).st_nlink > 1 and status.st_atime_ns:
        _note("read", origin)


def _origin(path: Any) -> str | None:
    """The `.py` file that this one is, or is a copy of. None for any other, and for one with an unknown hard link."""
    try:
        status = os.stat(path)
        if status.st_nlink == 1:
            real = os.path.realpath(os.fsdecode(path))
            return real if real.endswith(".py") else None
        link = f"{_COPIES}/{status.st_ino}"
        return os.readlink(f"{link}.origin") if os.path.samestat(status, os.stat(link)) else None
    except (OSError, TypeError, ValueError):
        return None


def _open_unseen(path: Any) -> Any:
    try:
        return _real_open(os.open(path, os.O_RDONLY | os.O_NOATIME), "rb")
    except PermissionError:  # Only a file's owner may use that flag.
        return _real_open(path, "rb")


def _open_copy(path: Any, origin: str) -> Any:
    """Opens a file that is to be a copy of `origin`. If that cannot be watched, its origin counts as read."""
    if (overwritten := _origin(path)) and (overwritten != origin or os.stat(path).st_atime_ns):
        _note("read", overwritten)
    stream = _real_open(path, "wb")
    try:
        status = os.fstat(stream.fileno())
        os.utime(path, ns=(0, status.st_mtime_ns))
        if status.st_nlink == 1 or overwritten != origin:
            os.link(path, f"{_COPIES}/{status.st_ino}")
            os.symlink(origin, f"{_COPIES}/{status.st_ino}.origin")
    except OSError:
        _note("read", origin)
    return stream


def _is_for_back_end(frame: Any) -> bool:
    """Whether an installed package asked for a copy. The project's own scripts may mind the hard link, as gzip does."""
    while frame.f_back and frame.f_globals.get("__name__") == "shutil":
        frame = frame.f_back
    return "-packages/" in frame.f_code.co_filename or "/distutils/" in frame.f_code.co_filename


class _Open:
    """Stands in for `open`. Unlike a function, and like the real one, it does not become a method in a class."""

    __module__, __wrapped__ = "io", _real_open

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, *args: Any, **options: Any) -> Any:
        if args[1:2] in (("rb",), ("wb",)) and (caller := sys._getframe().f_back):
            while caller.f_back and caller.f_globals.get("__name__") in ("pathlib", "pathlib._local"):
                caller = caller.f_back
            function, (path, mode) = f".{caller.f_globals.get('__name__')}.{caller.f_code.co_name}", args[:2]
            is_copying = function.endswith(_COPYING) and _is_for_back_end(caller)
            if is_copying and (origin := _origin(caller.f_locals.get("src"))):
                return _open_unseen(path) if mode == "rb" else _open_copy(path, origin)
            if function.endswith(_PACKING) and mode == "rb" and (origin := _origin(path)):
                _note("packed", origin, os.fsdecode(caller.f_locals.get("arcname") or path))
                return _open_unseen(path)
        return _real_open(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(_real_open, name)


def install() -> None:
    sys.addaudithook(_audit)
    vars(builtins)["open"] = vars(io)["open"] = _Open()
