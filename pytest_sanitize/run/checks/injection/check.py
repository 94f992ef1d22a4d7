"""The injection check's half in the controller: it gives each site its cheapest test, and tries it once."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import ClassVar

from pytest_sanitize.analysis.symbols.sites import Site, site_of
from pytest_sanitize.model import Finding
from pytest_sanitize.monitor import startup
from pytest_sanitize.monitor.injection import target_of
from pytest_sanitize.run.checks.check import Lab, Measurement
from pytest_sanitize.run.checks.injection import story
from pytest_sanitize.run.checks.injection.probe import InjectionProbe, Reach, injector_for
from pytest_sanitize.run.checks.injection.subjects import Import, NativeTest, PythonTest, Subject, Trial
from pytest_sanitize.run.checks.results import CheckResult, Clean, CouldNotCheck, Found, Suspect
from pytest_sanitize.run.shared import context
from pytest_sanitize.run.shared.classifier import Classifier
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.run.shared.records import SiteReached, SiteTried, Unattributed
from pytest_sanitize.system import debug_log

_CANDIDATES = 3  # For each site. A test that runs alone may not reach what it reached after other tests.
_QUICK_SECONDS = 0.25  # Quicker tests count as equally cheap, so that chance does not decide between them.
_PATIENCE = 3  # A run that hangs gets this many times as long in a second try, since the machine may be busy.
_NEEDS_OTHERS = CouldNotCheck("it takes part in a CTest fixture or dependency, and so cannot be run by itself")
_NOT_PRELOADED = CouldNotCheck("its executable is static or has a malloc of its own, as with clang's TSan and MSan")
_ONLY_PYTHONS = "warning: this Python has a malloc of its own, so the project's malloc and new were never made to fail"
_DEBUGGER = "PYTEST_SANITIZE_DEBUGGER"  # As in native/running/runner.py, which is slow to import.
_log = debug_log.get_logger(__name__)


@dataclass(frozen=True, order=True)
class _Candidate:
    """A test that reaches a site."""

    cost: int
    test: int
    site: Site = field(compare=False)


class InjectionCheck:
    """Suspects the cheapest tests that reach each site, and runs one of them with that allocation failing."""

    name: ClassVar[str] = "injection check"
    kinds: ClassVar[tuple[str, ...]] = ()

    def __init__(self, plan: Plan, classifier: Classifier) -> None:
        self._plan, self._classifier, self._records = plan, classifier, context.connected().records
        self._injector, self._site = injector_for(plan), cache(self._find_site)
        self._debugging = bool(plan.settings.wrap) or _DEBUGGER in os.environ  # The debugger chooses its one failure.
        self._reached: set[str] = set()
        self._candidates: dict[str, list[_Candidate]] = {}  # By a site's call that is still to be tried.
        self._seconds: dict[int, float] = {}
        self._controls: dict[Subject, Trial] = {}
        self._users: dict[str | None, str] = {}  # By the name of a binary, a test that calls it.
        self._modules = {binary.path.name for binary in plan.instrumented.binaries if binary.module}

    @staticmethod
    def before_tests(plan: Plan) -> None:
        """Does nothing: imports are tried at the end, in interpreters of their own."""

    @staticmethod
    def probe(plan: Plan, logs: Path) -> InjectionProbe:
        return InjectionProbe(plan, logs)

    def screen(self, tests: Sequence[int], measurement: Measurement) -> Mapping[int, CheckResult]:
        if any(reach.blind for reach in measurement.data.values()):
            context.connected().note(_ONLY_PYTHONS)
        for test in measurement.data.keys() & tests:
            self._enter(test, measurement.data[test], usable=test not in measurement.failed)
        chosen = {each.test for candidates in self._candidates.values() for each in candidates}
        return {test: Suspect() if test in chosen else Clean() for test in tests}

    def follow_up(self, suspects: Sequence[int], lab: Lab) -> Mapping[int, CheckResult]:
        results: dict[int, CheckResult] = dict.fromkeys(suspects, Clean())
        if self._debugging:
            return results
        subjects: dict[int, Subject] = {}
        for test in suspects:
            if getattr(item := lab.item(test), "native", False):
                subjects[test] = NativeTest(self._plan, self._classifier, item)
                results[test] = (
                    self._survey(test, subjects[test]) if vars(item)["suite"].stands_alone else _NEEDS_OTHERS
                )
            else:
                subjects[test] = PythonTest(self._plan, lab, test, self._seconds[test])
        found: dict[int, list[Finding]] = defaultdict(list)
        for call, candidates in self._candidates.items():
            if not self._claim(call):
                continue
            for each in (each for each in candidates if each.test in subjects):
                self._users.setdefault(each.site.frames[0].module, lab.item(each.test).nodeid)
                if (findings := self._try(each.site, subjects[each.test])) is not None:
                    found[each.test] += findings
                    break
            else:
                self._claim_file(call).unlink()  # Another controller may have a test that reaches it.
        self._candidates.clear()
        return results | {test: Found(findings) for test, findings in found.items() if findings}

    def try_imports(self) -> None:
        """Tries the sites in the initialisation of each extension module that the run has loaded."""
        loaded, _ = startup.read_loaded(str(self._plan.directory))
        for binary in () if self._debugging else self._plan.instrumented.binaries:
            if binary.module and os.path.realpath(binary.path) in loaded and self._claim(binary.module):
                with closing(Import(self._plan, self._classifier, binary.module)) as subject:
                    control = self._controls[subject] = subject.run(())
                    if not control.record.watched:
                        context.connected().note(f"no {self.name} for importing {binary.module}: that fails by itself")
                    for site in self._sites(control.record.reached, native_test=False):
                        for finding in (self._claim(site.call) and self._try(site, subject)) or ():
                            for judged in self._classifier.classify([finding], None):
                                self._records.add(Unattributed(replace(judged, when="import")))

    def _survey(self, test: int, subject: Subject) -> CheckResult:
        """Runs a native test alone to list its sites, since its first run shared a process with other cases."""
        control = self._controls[subject] = subject.run(())
        if control.record.blind or not control.record.watched:
            return _NOT_PRELOADED
        self._enter(test, Reach(control.record.reached, control.seconds), control.passed, native_test=True)
        return Clean()

    def _enter(self, test: int, reach: Reach, usable: bool, native_test: bool = False) -> None:
        self._seconds[test] = reach.seconds
        cost = math.ceil(math.log2(max(reach.seconds / _QUICK_SECONDS, 1)))
        for site in self._sites(reach.paths, native_test):
            if usable:
                known = self._candidates.get(site.call, [])
                self._candidates[site.call] = sorted([*known, _Candidate(cost, test, site)])[:_CANDIDATES]

    def _sites(self, paths: Iterable[str], native_test: bool) -> list[Site]:
        """The sites on these paths that the run is to try, once for each call. They are recorded as reached."""
        sites: dict[str, Site] = {}
        for site in filter(None, (self._site(path, native_test) for path in paths)):
            sites.setdefault(site.call, site)
        for call in sites.keys() - self._reached:
            self._reached.add(call)
            self._records.add(SiteReached(sites[call].name, call))
        return list(sites.values())

    def _find_site(self, path: str, native_test: bool) -> Site | None:
        site = site_of(self._classifier.resolver.place(self._injector.frames(path)), native_test)
        only = self._plan.settings.inject_at
        return site if site and (not only or f"{site.name},".startswith(f"{only},")) else None

    def _try(self, site: Site, subject: Subject) -> list[Finding] | None:
        """The defect that follows when the site's allocation fails, if any. None if it could not be made to fail."""
        trial = subject.run(target := target_of(site.frames))
        if any(each.kind == "timeout" for each in trial.findings):
            trial = subject.run(target, _PATIENCE)
        native_test, findings = isinstance(subject, NativeTest), trial.findings
        _log.debug(
            "%s in %s: %s",
            site.name,
            subject.nodeid,
            [each.kind for each in findings] if trial.record.failed else "not reached",
        )
        if not trial.record.failed or self._site(trial.record.failed, native_test) is None:
            return None
        if findings:  # Only what does not happen anyway is due to the failure.
            control = self._controls[subject] = self._controls.get(subject) or subject.run(())
            if not control.passed:
                return None
            findings = [each for each in findings if all(each.fingerprint != it.fingerprint for it in control.findings)]
        failed = [each.frame for each in self._classifier.resolver.place(self._injector.frames(trial.record.failed))]
        abandoned = not trial.passed and failed[-1].module not in self._modules
        defects = []
        for finding in (each for each in findings if not (each.warning or self._classifier.judge.ignores(each))):
            if reason := story.reason_to_leave_out(finding, failed, native_test, abandoned):
                text = f"{finding.kind} after a failed allocation at {site.name}: {reason}"
                self._classifier.leave_out(text, finding, subject.nodeid)
            else:
                defects.append(story.told(finding, site))
        self._records.add(SiteTried(site.name, site.call, bool(defects), any(not each.warning for each in findings)))
        options = ("--sanitize-inject=alloc", f"--sanitize-inject-at={site.name}")
        test = subject.nodeid or self._users.get(site.frames[0].module)
        again = self._classifier.command(*filter(None, [test]), options=options)
        return [replace(finding, reproduce=again) for finding in defects[:1]]  # The others are its consequences.

    def _claim(self, name: str) -> bool:
        """Takes a site or a module for this controller, unless another of xdist's has it."""
        with suppress(FileExistsError):
            self._claim_file(name).touch(exist_ok=False)
            return True
        return False

    def _claim_file(self, name: str) -> Path:
        return self._plan.directory / f"site-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
