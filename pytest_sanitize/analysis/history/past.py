"""Works out from a test's recorded runs whether it is flaky, broken or fixed, and what a new result changes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_sanitize.analysis.stats import fixed
from pytest_sanitize.analysis.stats.verdict import Tally, verdict
from pytest_sanitize.model import Outcome, TestResult, Verdict
from pytest_sanitize.wording import counted, percent

_NO_RUNS = Tally()


@dataclass(frozen=True, slots=True)
class Episode:
    """The period from a test's latest failure until its clean runs show a fix. It spans versions of the code."""

    code: str  # On which it last failed.
    verdict: Verdict
    before: Tally  # The runs, all on one code, that give the old rate.
    clean: Tally = _NO_RUNS  # Since then, on other code.
    after: tuple[str, ...] = ()
    fixed: bool = False


@dataclass(frozen=True, slots=True)
class Past:
    """One test's recorded runs on one version of the code, and its latest episode of failures on any version."""

    code: str
    tally: Tally = _NO_RUNS  # On `code`.
    after: tuple[str, ...] = ()  # On `code`.
    episode: Episode | None = None

    @property
    def verdict(self) -> Verdict | None:
        """The verdict of all recorded runs on this code."""
        return verdict(self.tally.runs, self.tally.failures, () if self.tally.fresh_failures else self.after)

    @property
    def marker(self) -> Verdict | None:
        """The verdict to mark the test with: flaky until it is fixed, or broken until it first passes."""
        episode = self.open_episode()
        marked = (Verdict.FLAKY,) if episode and episode.clean.runs else (Verdict.FLAKY, Verdict.BROKEN)
        return episode.verdict if episode and episode.verdict in marked else None

    @property
    def needs_fresh_runs(self) -> bool:
        """Whether it has failed only as the first test of a process. Repeats in one worker then cannot show a fix."""
        episode = self.open_episode()
        return episode is not None and not episode.before.shared_failures

    def runs_needed(self) -> int:
        """How many more clean runs would show a fix."""
        episode = self.open_episode()
        return fixed.runs_needed(episode.before, episode.clean) if episode and not episode.after else 0

    def notes(self, result: TestResult) -> tuple[str, ...]:
        """What the history adds to `result`, which is not yet recorded."""
        if not (result.failures or self.tally.failures or self.episode) or not is_evidence(result):
            return ()
        now = self.with_result(result)
        if self.tally.runs and now.tally.failures and now.verdict is not Verdict.ORDER_DEPENDENT:
            note = f"{now.verdict} in the history: failed {_share(now.tally)} runs on this same code"
            return (note if result.failures else f"{note}, so a pass shows no fix",)
        if now.verdict is Verdict.ORDER_DEPENDENT and not result.failures:
            culprits = ", ".join(now.after)
            return (f"{now.verdict} in the history: failed after {culprits} on this same code, so a pass shows no fix",)
        earlier = self.open_episode()
        if result.failures:
            if self.episode is None or self.tally.failures:
                return ()
            called_fixed = "" if earlier else ", and had been called fixed"
            return (f"failed {_share(self.episode.before)} before, on other code{called_fixed}",)
        # Every ordinary edit-and-test cycle leaves a single failure behind. One remark on it is enough.
        if earlier is None or (earlier.verdict is Verdict.FAILED and earlier.clean.runs and result.runs == 1):
            return ()
        return now.progress()

    def progress(self) -> tuple[str, ...]:
        """The answer to "is it fixed?", if the test has only passed since the code changed."""
        episode = self._episode_on_this_code()
        if episode is None or episode.after or not episode.clean.runs:
            return ()
        before, clean = episode.before, episode.clean
        luck = fixed.luck(before, clean)
        meaning = f"would happen by luck {percent(luck) if luck >= 0.001 else 'less than 0.1%'} of the time"
        if luck >= 1:  # No clean run was in the kind of process where it failed.
            where = "new processes" if before.fresh_failures else "a shared worker"
            meaning = f"cannot show a fix, as it failed only in {where}"
        evidence = f"failed {_share(before)} before; {counted(clean.runs, 'clean run')} since {meaning}"
        if episode.fixed:
            return (f"fixed: {evidence}",)
        more = self.runs_needed()
        how = ", each in a new process" if self.needs_fresh_runs else ""
        return (f"{evidence}; about {more:,} more {'is' if more == 1 else 'are'} needed for 95%{how}",)

    def with_result(self, result: TestResult, culprits_ran: bool = False) -> Past:
        """This past with one more result. `culprits_ran` says that the tests which made it fail ran beside it."""
        new = Tally.of(result)
        now = replace(self, tally=self.tally.plus(new), after=result.after or self.after)
        episode = self.episode
        if new.failures or (now.tally.failures and (episode is None or episode.code == self.code)):
            return replace(now, episode=now._failing_episode(self.open_episode()))
        if episode is None or episode.fixed or now.tally.failures:
            return now
        clean = episode.clean.plus(new)
        is_fixed = culprits_ran and new.shared_runs > 0 if episode.after else fixed.is_fixed(episode.before, clean)
        return replace(now, episode=replace(episode, clean=clean, fixed=is_fixed))

    def open_episode(self) -> Episode | None:
        """The latest episode of failures, unless clean runs have shown it fixed."""
        episode = self._episode_on_this_code()
        return None if episode is None or episode.fixed else episode

    def _episode_on_this_code(self) -> Episode | None:
        """The episode as it bears on this code, which after a switch of branches may be older than the failure."""
        episode = self.episode
        if self.tally.failures:
            return self._failing_episode(episode if episode and episode.code == self.code else None)
        if episode is None or episode.after or episode.code == self.code or self.tally.runs <= episode.clean.runs:
            return episode
        return replace(episode, clean=self.tally, fixed=fixed.is_fixed(episode.before, self.tally))

    def _failing_episode(self, earlier: Episode | None) -> Episode:
        """The episode of a test that has failed on this code."""
        found = self.verdict or Verdict.FAILED
        if found is Verdict.FAILED and earlier and (earlier.verdict is Verdict.FLAKY or not earlier.clean.runs):
            # One more failure says only that the trouble is still there. The older runs say how often.
            return replace(earlier, code=self.code, clean=_NO_RUNS, fixed=False)
        return Episode(self.code, found, self.tally, after=self.after if found is Verdict.ORDER_DEPENDENT else ())


def is_evidence(result: TestResult) -> bool:
    """Whether a result is a failure or a clean run. One with an excused finding, a skip or a late error is neither."""
    passed = result.outcome in (Outcome.PASSED, Outcome.XPASSED)
    return result.failures > 0 or (result.runs > 0 and passed and not result.findings)


def _share(tally: Tally) -> str:
    return f"{tally.failures:,} of {tally.runs:,}"
