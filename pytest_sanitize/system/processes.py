"""Reads the state of processes from /proc, and ends process trees.

Workers call this while a test's mocks are in place, so functions are imported by name and `open` is not used. psutil
has no such protection, and is slow to import: it is loaded only when there is a tree to walk.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from io import FileIO
from os import WNOHANG, getpid, getppid, listdir, waitpid
from time import monotonic, sleep
from typing import TYPE_CHECKING

from pytest_sanitize.system import debug_log, reaper

if TYPE_CHECKING:
    import psutil

_log = debug_log.get_logger(__name__)
_DYING_SECONDS = 5.0
_ENDED = (b"Z", b"X")


def _state(directory: str) -> bytes:
    """The state letter of a process or thread. It follows the name, which may itself hold spaces and brackets."""
    try:
        with FileIO(f"{directory}/stat") as file:
            return file.readall().rpartition(b")")[2].split()[0]
    except (OSError, IndexError):
        return b"X"


def is_running(pid: int) -> bool:
    """False also for a process that has ended and was not yet reaped."""
    return _state(f"/proc/{pid}") not in _ENDED


def is_asleep(pid: int) -> bool:
    """Whether all its threads wait for something or are stopped."""
    try:
        threads = listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    return all(_state(f"/proc/{pid}/task/{thread}") in (b"S", b"T", b"Z") for thread in threads)


def wait_for_exit(pids: Iterable[int], seconds: float) -> set[int]:
    """Waits at most this long for the processes to end, and returns those that still run."""
    deadline, running = monotonic() + seconds, set(pids)
    while (running := set(filter(is_running, running))) and monotonic() < deadline:
        sleep(0.002)
    return running


def adopted() -> set[int]:
    """The running children of this process and of its parent: in a worker, orphans go to the reaper above it."""
    return set(filter(is_running, {*reaper.children(getpid()), *reaper.children(getppid())} - {getpid()}))


def family_of(pid: int) -> list[psutil.Process]:
    """The process, and then its descendants."""
    import psutil

    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def end_child(pid: int) -> None:
    """Kills a child and all its descendants. Its exit status is left for whoever started it, such as a `Popen`."""
    end(family_of(pid), keep=pid)


def end_families(pids: Iterable[int]) -> None:
    """Kills the processes and all their descendants."""
    end([member for pid in pids for member in family_of(pid)])


def end(processes: Collection[psutil.Process], keep: int | None = None) -> None:
    """Kills and reaps the processes. The exit status of `keep` is left for whoever started it."""
    if not processes:
        return
    import psutil

    pids = [process.pid for process in processes]
    _log.debug("killing processes %s", pids)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil checks that the id has not been reused.
    wait_for_exit(pids, _DYING_SECONDS)
    for pid in set(pids) - {keep}:
        with suppress(ChildProcessError):
            waitpid(pid, WNOHANG)
