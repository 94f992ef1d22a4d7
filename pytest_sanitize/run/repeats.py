"""`--sanitize-repeat`: a count for each test in turn, or rounds over all of them for a duration."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence

import pytest

from pytest_sanitize.run.messages import SAME_TEST, Job
from pytest_sanitize.run.trial import Trial
from pytest_sanitize.stats.interval import interval

INTERPRETER_SECONDS = 60.0  # Forks share an address layout and a hash seed, so long repeats move to a new interpreter.
_REFRESH_TERMINAL, _REFRESH_LOG = 0.5, 30.0


class Repeats:
    def __init__(self, config: pytest.Config, run: Callable[[Trial, Job], None], renew: Callable[[], None]) -> None:
        self._run, self._renew = run, renew
        self._stops_at_failure = config.getoption("maxfail") == 1
        self._began = self._renewed = time.monotonic()
        self._lifetime = INTERPRETER_SECONDS
        self._soaking: list[tuple[Trial, float]] = []
        self._progress = Progress(config)

    def count(self, trial: Trial, count: int, following: int | None) -> bool:
        """Returns whether the last run tore down the fixtures that the following test does not share."""
        began = time.monotonic()
        for done in range(1, count + 1):
            self._once(trial, following if done == count else SAME_TEST)
            if self._is_over(trial):
                break
            self._progress.show([trial], (time.monotonic() - began) / done * (count - done))
        self._progress.clear()
        return done == count

    def begin_soak(self, trial: Trial, seconds: float, following: int | None) -> bool:
        """Run the test's first round. Returns whether `soak` will go on with it."""
        self._once(trial, following)
        if not self._is_over(trial):
            self._soaking.append((trial, self._began + seconds))
        return not self._is_over(trial)

    def soak(self) -> None:
        everyone = [trial for trial, _ in self._soaking]
        end = max((deadline for _, deadline in self._soaking), default=0.0)
        try:
            while entries := [entry for entry in self._soaking if time.monotonic() < entry[1]]:
                for (trial, deadline), (following, _) in zip(entries, [*entries[1:], entries[0]], strict=True):
                    if time.monotonic() < deadline:
                        self._once(trial, SAME_TEST if following is trial else following.index)
                        if trial.failures and self._stops_at_failure:
                            return
                        self._progress.show(everyone, end - time.monotonic())
        finally:
            self._progress.clear()

    def _is_over(self, trial: Trial) -> bool:
        return not trial.runs or (trial.failures > 0 and self._stops_at_failure)

    def _once(self, trial: Trial, following: int | None) -> None:
        began = time.monotonic()
        renewing = began - self._renewed > self._lifetime
        if renewing:
            self._renew()
        self._run(trial, Job(trial.index, following, alone=True))
        if renewing:
            self._renewed = time.monotonic()
            self._lifetime = max(INTERPRETER_SECONDS, 10 * (self._renewed - began))


class Progress:
    """One line that is rewritten on a terminal, and a new line now and then in a log."""

    def __init__(self, config: pytest.Config) -> None:
        self._enabled = config.pluginmanager.has_plugin("terminalreporter") and not hasattr(config, "workerinput")
        self._live = sys.stdout.isatty()
        self._next = time.monotonic() + (_REFRESH_TERMINAL if self._live else 2.0)
        self._visible = False

    def show(self, trials: Sequence[Trial], seconds_left: float) -> None:
        if not self._enabled or time.monotonic() < self._next:
            return
        self._next = time.monotonic() + (_REFRESH_TERMINAL if self._live else _REFRESH_LOG)
        bound = max((interval(trial.failures, trial.runs) or (0, 1))[1] for trial in trials)
        minutes, seconds = divmod(max(0, round(seconds_left)), 60)
        text = (
            f"{sum(trial.runs for trial in trials):,} runs, {sum(trial.failures for trial in trials):,} failures, "
            f"rate below {100 * bound:.2g}%, {minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        ).replace("1e+02", "100")
        # On a terminal it stands after the cursor, which goes back to where pytest left it.
        sys.stdout.write(f"\x1b7\x1b[?7l {text}\x1b[K\x1b[?7h\x1b8" if self._live else f"\n{text}\n")
        sys.stdout.flush()
        self._visible = self._live

    def clear(self) -> None:
        if self._visible:
            sys.stdout.write("\x1b[K")
            self._visible = False
