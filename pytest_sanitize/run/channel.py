"""Messages through a named pipe. It has a name so that a worker can open it again after a test closed it."""

from __future__ import annotations

import fcntl
import os
import select
from collections import deque
from contextlib import suppress
from os import fstat, read, write  # By name, so that a test's mocks do not reach them.
from pathlib import Path
from pickle import HIGHEST_PROTOCOL, dumps, loads
from typing import Generic, TypeVar

M = TypeVar("M")
_HIGH_DESCRIPTOR = 900  # Out of the way of tests that use fixed numbers.
_HEADER = 8


def out_of_the_way(descriptor: int) -> int:
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    except OSError:
        return descriptor
    os.close(descriptor)
    return moved


class Channel(Generic[M]):
    def __init__(self, path: Path, create: bool = False) -> None:
        if create:
            path.unlink(missing_ok=True)
            os.mkfifo(path, 0o600)
        self._path = path
        self._open()
        self._identity = fstat(self._descriptor)
        self._buffer = bytearray()
        self.received: deque[M] = deque()

    def _open(self) -> None:
        self._descriptor = out_of_the_way(os.open(self._path, os.O_RDWR))
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def fileno(self) -> int:
        with suppress(OSError):
            if os.path.samestat(fstat(self._descriptor), self._identity):
                return self._descriptor
        self._open()
        return self._descriptor

    def send(self, message: M) -> None:
        pickled = dumps(message, HIGHEST_PROTOCOL)
        data = memoryview(len(pickled).to_bytes(_HEADER, "little") + pickled)
        while data:
            data = data[write(self.fileno(), data) :]

    def receive(self, wait: bool) -> bool:
        """Move what has arrived to `received`. Returns whether any bytes had."""
        descriptor = self.fileno()
        if not wait and not self._poll.poll(0):
            return False
        self._buffer += read(descriptor, 1 << 16)
        start = 0
        while len(self._buffer) >= start + _HEADER:
            end = start + _HEADER + int.from_bytes(self._buffer[start : start + _HEADER], "little")
            if end > len(self._buffer):
                break
            self.received.append(loads(self._buffer[start + _HEADER : end]))
            start = end
        del self._buffer[:start]
        return True

    def discard(self) -> None:
        while self._poll.poll(0):
            read(self._descriptor, 1 << 16)
        self.received.clear()

    def close(self) -> None:
        os.close(self._descriptor)
