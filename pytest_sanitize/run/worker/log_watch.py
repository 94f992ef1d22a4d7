"""Notices cheaply, after each phase of each test, that some process wrote to the log directory."""

from os import getpid, listdir, stat, times  # By name: a test's mocks are still in place.
from pathlib import Path

_SETTLED = 0.05  # Seconds. A file made within one tick of the last would leave the directory's time unchanged.


class LogWatch:
    """Compares the sizes of the files in a log directory from one call to the next."""

    def __init__(self, logs: Path) -> None:
        self._logs = str(logs)
        self._sizes: dict[str, int] = {}
        self._changed, self._noticed, self._settled = 0, 0.0, False
        self.grew()

    def grew(self) -> bool:
        changed = stat(self._logs).st_mtime_ns
        if changed != self._changed:
            self._changed, self._noticed, self._settled = changed, times().elapsed, False
        if self._settled and not self._sizes:
            return False
        before, self._sizes = self._sizes, {}
        if self._settled:
            names = list(before)
        else:
            self._settled = times().elapsed - self._noticed > _SETTLED
            names = listdir(self._logs)
        for name in names:
            try:
                self._sizes[name] = stat(f"{self._logs}/{name}").st_size
            except FileNotFoundError:
                continue
        news = self._sizes.items() - before.items()
        return any(size or _is_childs_report(name) for name, size in news)


def _is_childs_report(name: str) -> bool:
    """Whether a file shows, even if it is empty, that a child had something to report. The shim counts our own."""
    return name.startswith(("sanitizer", "crash.")) and not name.endswith(f".{getpid()}")
