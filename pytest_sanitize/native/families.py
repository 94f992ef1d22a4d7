"""Finding and ending the processes that a native test started."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from pytest_sanitize import keeper
from pytest_sanitize.run.evidence import is_running

if TYPE_CHECKING:
    import psutil

_DYING_SECONDS = 5.0


def family_of(pid: int) -> list[psutil.Process]:
    """The process, and then its descendants."""
    import psutil

    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def adopted() -> set[int]:
    """Orphans go to this process or, in a worker, to the keeper above it."""
    return set(filter(is_running, {*keeper.children(os.getpid()), *keeper.children(os.getppid())} - {os.getpid()}))


def end_families(pids: Iterable[int]) -> None:
    end([member for pid in pids for member in family_of(pid)])


def end(processes: Collection[psutil.Process], keep: int | None = None) -> None:
    """Kill and reap them, leaving the status of `keep` for whoever started it."""
    if not processes:
        return
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + _DYING_SECONDS
    while any(is_running(process.pid) for process in processes) and time.monotonic() < deadline:
        time.sleep(0.002)
    for process in processes:
        if process.pid != keep:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)
