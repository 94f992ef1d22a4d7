"""Stories of one test over several runs, through a real history file."""

from dataclasses import replace

import pytest
from support.results import ASAN, TEST, report, result

from pytest_sanitize.analysis.history.past import Past
from pytest_sanitize.analysis.history.store import History
from pytest_sanitize.model import Outcome, SkippedCheck, Verdict


class Story:
    def __init__(self, path):
        self.history = History(path)

    def past(self, code, tools=ASAN):
        return self.history.load(tools, code).get(TEST, Past(code))

    def run(self, code, *others, **counts):
        """Records a run, and gives the notes that it would have shown."""
        notes = self.past(code).notes(result(**counts))
        self.history.record(report(code, *others, result(**counts)))
        return " ".join(notes)


@pytest.fixture
def story(tmp_path):
    return Story(tmp_path / "history.sqlite")


def test_a_test_that_never_failed_has_nothing_to_say(story):
    assert story.run("a", shared=(0, 1)) == story.run("a", shared=(0, 1)) == ""
    assert (story.past("a").marker, story.past("a").runs_needed()) == (None, 0)


def test_a_pass_yesterday_and_failures_today_on_the_same_code_are_flaky(story):
    story.run("a", shared=(0, 1))
    note = story.run("a", shared=(1, 1), fresh=(9, 9))
    assert note == "flaky in the history: failed 10 of 11 runs on this same code"
    assert story.past("a").marker is Verdict.FLAKY


def test_a_pass_on_older_code_does_not_make_a_new_failure_flaky(story):
    story.run("a", shared=(0, 50))
    assert story.run("b", shared=(1, 1), fresh=(9, 9)) == ""
    assert story.past("b").marker is Verdict.BROKEN


def test_single_failures_on_the_same_code_add_up_to_broken(story):
    story.run("a", shared=(1, 1))
    assert story.past("a").marker is None
    story.run("a", shared=(1, 1))
    assert story.past("a").marker is Verdict.BROKEN


def test_a_single_failure_is_remarked_on_once(story):
    story.run("a", shared=(1, 1))
    assert story.run("b", shared=(0, 1)).startswith("failed 1 of 1 before")
    assert story.run("b", shared=(0, 1)) == ""
    assert story.run("b", shared=(0, 20)).startswith("fixed: ")


def test_a_broken_test_that_passes_after_an_edit_is_fixed_not_flaky(story):
    story.run("a", shared=(1, 1), fresh=(9, 9))
    assert story.past("b").marker is Verdict.BROKEN
    assert story.run("b", shared=(0, 1)).startswith("fixed: failed 10 of 10 before; 1 clean run since")
    assert (story.past("b").marker, story.past("b").verdict) == (None, Verdict.PASSED)
    assert story.run("b", shared=(0, 1)) == story.run("c", shared=(0, 1)) == ""


def test_a_flaky_test_keeps_its_marker_until_the_clean_runs_suffice(story):
    story.run("a", shared=(6, 193), fresh=(0, 7))
    assert story.run("b", shared=(0, 39), fresh=(0, 1)) == (
        "failed 6 of 200 before; 40 clean runs since would happen by luck 30% of the time; "
        "about 76 more are needed for 95%"
    )
    assert "about 1 more is needed" in story.run("c", shared=(0, 75))
    assert (story.past("c").marker, story.past("c").runs_needed()) == (Verdict.FLAKY, 1)
    assert story.run("c", shared=(0, 1)).startswith("fixed: ")
    assert (story.past("d").marker, story.past("d").runs_needed()) == (None, 0)


def test_no_number_of_passes_fixes_code_that_has_not_changed(story):
    story.run("a", shared=(5, 10))
    assert story.run("a", shared=(0, 1000)).endswith("on this same code, so a pass shows no fix")
    assert story.past("a").marker is Verdict.FLAKY
    assert story.past("b").runs_needed() > 500


def test_repeats_in_a_shared_worker_cannot_clear_a_failure_of_new_processes(story):
    story.run("a", fresh=(3, 10))
    assert story.run("b", shared=(0, 5000)) == (
        "failed 3 of 10 before; 5,000 clean runs since cannot show a fix, as it failed only in new processes; "
        "about 12 more are needed for 95%, each in a new process"
    )
    past = story.past("b")
    assert past.marker is Verdict.FLAKY and past.needs_fresh_runs
    assert story.run("b", fresh=(0, past.runs_needed())).startswith("fixed: ")


def test_new_processes_cannot_clear_a_failure_of_shared_workers(story):
    story.run("a", shared=(5, 50), fresh=(0, 6))
    assert "cannot show a fix, as it failed only in a shared worker;" in story.run("b", fresh=(0, 5000))
    assert story.past("b").marker is Verdict.FLAKY and not story.past("b").needs_fresh_runs


def test_the_failure_that_triggered_reruns_does_not_make_a_rare_defect_look_certain(story):
    story.run("a", shared=(1, 1), fresh=(0, 9))
    assert story.past("b").runs_needed() > 50


def test_another_failure_starts_the_count_of_clean_runs_again(story):
    story.run("a", shared=(6, 200))
    at_first = story.past("b").runs_needed()
    story.run("b", shared=(0, 100))
    assert story.run("c", shared=(1, 1)) == "failed 6 of 200 before, on other code"
    assert story.past("c").marker is Verdict.FLAKY
    assert story.past("d").runs_needed() == at_first


def test_a_failure_after_a_fix_says_so(story):
    story.run("a", fresh=(10, 10))
    story.run("b", fresh=(0, 1))
    assert story.run("c", fresh=(10, 10)).endswith("and had been called fixed")
    assert story.past("c").marker is Verdict.BROKEN


def test_each_branch_keeps_its_own_verdict(story):
    story.run("old", shared=(6, 200))
    story.run("fixed", shared=(0, 200))
    assert story.past("old").marker is Verdict.FLAKY
    story.run("old", shared=(1, 5))
    assert story.past("fixed").marker is None


def test_an_order_dependent_test_is_not_flaky_and_is_cleared_only_beside_its_culprit(story):
    story.run("a", shared=(1, 1), fresh=(0, 9), after=("test_culprit",))
    assert "failed after test_culprit on this same code, so a pass shows no fix" in story.run("a", fresh=(0, 1))
    assert (story.past("a").verdict, story.past("a").marker) == (Verdict.ORDER_DEPENDENT, None)
    story.run("b", shared=(0, 500))
    assert story.past("b").open_episode().after == ("test_culprit",)
    story.run("b", result(shared=(0, 1), nodeid="test_culprit"), shared=(0, 1))
    assert story.past("b").open_episode() is None


@pytest.mark.parametrize("excuse", [{"findings": ("known",)}, {"outcome": Outcome.XFAILED}])
def test_a_run_that_a_baseline_or_a_marker_excused_is_no_pass(story, excuse):
    story.run("a", fresh=(10, 10))
    excused = replace(result(fresh=(0, 1)), **excuse)
    for code in "ab":
        assert story.past(code).notes(excused) == ()
        story.history.record(report(code, excused))
        assert story.past(code).marker is Verdict.BROKEN


def test_tools_are_kept_apart_whatever_their_order(story):
    story.history.record(report("a", result(fresh=(2, 2)), tools=("ubsan", "asan")))
    assert story.past("a", ("asan", "ubsan")).marker is Verdict.BROKEN
    assert story.past("a", ("asan",)).marker is None


UNPROVED = {
    "no proof": ({"proof": False, "waiver": "narrowed"}, {}),
    "a claim of proof without a loaded binary": ({"binaries": ()}, {}),
    "a problem of the run": ({"problems": ("a plain copy was loaded",)}, {}),
    "a check that is missing": ({"checks": ("leak check",)}, {}),
    "a check that was not made": ({}, {"unchecked": (SkippedCheck("leak check", "it ended its process"),)}),
    "an error after the call": ({}, {"outcome": Outcome.ERROR}),
}


@pytest.mark.parametrize("case", UNPROVED)
def test_passes_that_prove_nothing_are_not_recorded(story, case):
    run, changes = UNPROVED[case]
    story.run("a", fresh=(10, 10))
    before = [story.past(code) for code in "ab"]
    for code in "ab":
        story.history.record(report(code, replace(result(fresh=(0, 50)), **changes), **run))
    assert [story.past(code) for code in "ab"] == before


def test_a_failure_needs_no_proof_and_the_passes_beside_it_only_give_its_rate(story):
    story.history.record(report("a", result(fresh=(3, 10)), proof=False))
    episode = story.past("b").open_episode()
    assert (episode.before.failures, episode.before.runs, episode.clean.runs) == (3, 10, 0)
