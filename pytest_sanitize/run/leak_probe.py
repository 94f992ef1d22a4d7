"""The worker's side of leak checking: tagging a test's blocks, and checking a batch. See docs/leaks.md."""

from __future__ import annotations

import ctypes
import gc
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_sanitize.run import internals, records, startup
from pytest_sanitize.run.messages import Job, Leak, LeaksChecked
from pytest_sanitize.run.shim.calls import Shim
from pytest_sanitize.tools.sanitizers import LOG_PREFIX

_PLANTED = (1 << 31) - 1
_LISTING = re.compile(r"^(Direct|Indirect) leak of |^0x([0-9a-f]+) \((\d+) bytes\)", re.MULTILINE)
_OBJECT_OFFSETS = (0, 16, 32)  # Nothing, the collector's header, and that with a managed dictionary.
_WORD = ctypes.sizeof(ctypes.c_void_p)


def _overwrite_frames(depth: int) -> None:
    # CPython clears the slots of these locals, though they are never set.
    if depth < 0:
        a = b = c = d = e = f = g = h = i = j = k = m = n = o = p = q = r = s = t = u = v = w = x = y = z = 0  # noqa: F841 # fmt: skip
    if depth:
        _overwrite_frames(depth - 1)


def _shifted(frames: int) -> None:
    _shifted(frames - 1) if frames else _overwrite_frames(60)


def _forget_stale_pointers() -> None:
    """The arrays of CPython's free lists, and the unused part of its stack of frames, still point to the objects
    that were last there. A single leaked object would look reachable."""
    crowd = [([number], {"key": number}) for number in range(200)]
    del crowd
    for frames in range(3):
        _shifted(frames)
    gc.collect()
    internals.free_spare_frames()


class ValgrindProbe:
    """Valgrind has every block's stack, and writes what is newly lost to its log."""

    def __init__(self, shim: Shim) -> None:
        self._shim = shim

    @contextmanager
    def watching(self, job: Job) -> Iterator[None]:
        yield

    def check(self) -> LeaksChecked:
        _forget_stale_pointers()
        self._shim.check_leaks()
        return LeaksChecked(works=True)


class LsanProbe:
    def __init__(self, shim: Shim, logs: Path) -> None:
        self._shim = shim
        self._logs = logs
        self._checks = 0
        self._project_ran: set[int] = set()
        gc.freeze()

    @contextmanager
    def watching(self, job: Job) -> Iterator[None]:
        if job.traced_sizes:
            self._shim.bypass_free_lists()
            for start, end, _ in startup.mapped():
                self._shim.watch_code(start, end)
        self._shim.tag(job.tag, job.traced_sizes)
        gc.collect()  # Empties the free lists, whose blocks have another tag or none.
        try:
            yield
        finally:
            self._shim.tag(0)
            if job.traced_sizes and self._shim.watched_code_ran():
                self._project_ran.add(job.tag)
            gc.collect()
            gc.freeze()  # Keeps collections quick.

    def check(self) -> LeaksChecked:
        if "\nTracerPid:\t0\n" not in Path("/proc/self/status").read_text(errors="replace"):
            return LeaksChecked(works=False)  # The check would be fatal.
        self._shim.tag(_PLANTED)
        for _ in range(8):  # A stale pointer on the stack may hide some.
            self._shim.plant_leak()
        self._shim.tag(0)
        gc.unfreeze()
        _forget_stale_pointers()
        listing = self._listing()
        gc.freeze()
        groups: dict[tuple[int, bool, int, str | None], list[int]] = defaultdict(list)
        types: dict[int, type] = {}
        direct = True
        for heading, address, size in _LISTING.findall(listing):
            if heading:
                direct = heading == "Direct"
                continue
            block = int(address, 16)
            self._shim.ignore_block(block)  # Or every later check would list it again.
            if tag := self._shim.tag_of(block):
                trace = self._shim.trace_of(block)
                if trace >= 0 and not types:
                    types = _all_types()
                groups[tag, direct, trace, _type_name(block, int(size), types) if trace >= 0 else None].append(
                    int(size)
                )
        leaks = tuple(self._leak(*key, sizes) for key, sizes in groups.items() if key[0] != _PLANTED)
        leaks = tuple(leak for leak in leaks if not _is_tracemallocs(leak))
        return LeaksChecked(any(key[0] == _PLANTED for key in groups), leaks)

    def _listing(self) -> str:
        self._checks += 1
        self._shim.set_report_path(str(self._logs / ".leaks"))
        self._shim.check_leaks()
        # A new name, because a runtime truncates a log that it opens again.
        self._shim.set_report_path(str(self._logs / f"{LOG_PREFIX}-{self._checks}"))
        text = ""
        for path in self._logs.glob(f".leaks.*{os.getpid()}"):
            text += path.read_text(errors="replace")
            path.unlink()
        return text

    def _leak(self, tag: int, direct: bool, trace: int, type_name: str | None, sizes: list[int]) -> Leak:
        frames = records.allocation_frames(self._shim.trace_text(trace)) if trace >= 0 else ()
        distinct = tuple(sorted(set(sizes)))
        return Leak(tag, direct, distinct, len(sizes), sum(sizes), type_name, frames, tag in self._project_ran)


def _is_tracemallocs(leak: Leak) -> bool:
    """tracemalloc loses its tracebacks, of 12 bytes a frame, and allocates them beneath whoever else allocates."""
    callers = [os.path.basename(frame.module or "") for frame in leak.frames[1:4]]
    deep_in_python = len(callers) == 3 and all(name.startswith(("python", "libpython")) for name in callers)
    fits = leak.type_name is None and all(size % 12 == 0 for size in leak.sizes)
    return "tracemalloc" in sys.modules and deep_in_python and fits


def _all_types() -> dict[int, type]:
    types: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        kind = pending.pop()
        if id(kind) not in types:
            types[id(kind)] = kind
            pending += type.__subclasses__(kind)
    return types


def _type_name(block: int, size: int, types: dict[int, type]) -> str | None:
    for offset in _OBJECT_OFFSETS:
        if offset + 2 * _WORD <= size:
            references, address = (ctypes.c_ssize_t * 2).from_address(block + offset)
            if 0 < references < 1 << 32 and address in types:
                kind = types[address]
                return f"{getattr(kind, '__module__', 'builtins')}.{kind.__qualname__}".removeprefix("builtins.")
    return None
