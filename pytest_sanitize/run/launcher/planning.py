"""Turns the options into a `Plan`: refuses what cannot work, builds the project, and names the run."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_sanitize.analysis.history import code
from pytest_sanitize.errors import SanitizeError
from pytest_sanitize.frozen import frozen
from pytest_sanitize.instrument.interpreter import skip_leak_check_at_exit
from pytest_sanitize.instrument.prepare import prepare
from pytest_sanitize.instrument.products import BuildRequest, Instrumented
from pytest_sanitize.model import BuildMode, Run
from pytest_sanitize.monitor.shim import FREE_THREADED, LIBRARY_NAME, build_injection_library, build_shim, limits
from pytest_sanitize.run.launcher import coverage
from pytest_sanitize.run.launcher.progress import say
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.settings import Settings
from pytest_sanitize.system.textfile import read_text
from pytest_sanitize.tools.environment import for_python
from pytest_sanitize.tools.tool import LeakCheck
from pytest_sanitize.tools.user_options import option_notes

if TYPE_CHECKING:
    import pytest


@frozen
class Call:
    """How the user called pytest. It is plain data, so that another interpreter can plan the run without pytest."""

    rootdir: Path
    directory: Path
    args: tuple[str, ...]
    paths: tuple[Path, ...]  # The files and directories among the arguments.
    test_files: tuple[str, ...]
    argv: tuple[str, ...]
    sys_path: tuple[str, ...]
    interpreter_flags: tuple[str, ...]
    coverage: bytes | None


def read_call(config: "pytest.Config") -> Call:
    from pytest_sanitize.run.shared import internals, plugin_state

    invocation = config.invocation_params
    named = (invocation.dir / each.partition("::")[0] for each in config.known_args_namespace.file_or_dir)
    return Call(
        rootdir=config.rootpath,
        directory=invocation.dir,
        args=tuple(map(os.fspath, invocation.args)),
        paths=tuple(Path(os.path.normpath(path)) for path in named if os.path.exists(path)),
        test_files=tuple(config.getini("python_files")),
        argv=tuple(sys.argv),
        sys_path=tuple(sys.path),
        interpreter_flags=tuple(internals.interpreter_flags()),
        coverage=plugin_state.describe_coverage(),
    )


def check(settings: Settings, directory: Path) -> None:
    """Refuses what is wrong and can be told without a build, so that the user does not wait for one first."""
    skip_leak_check_at_exit()
    if settings.baseline:
        from pytest_sanitize.analysis.baseline import Baseline

        Baseline.load(settings.baseline)
    option_notes(settings.tools, settings, os.environ)
    for_python(settings.tools, directory, settings, os.environ, directory)
    if settings.python_options and not settings.python:
        raise SanitizeError("--sanitize-python-option needs --sanitize-python", "name a CPython, such as 3.14")
    check_objects_are_visible(settings, FREE_THREADED and not settings.python)


def check_objects_are_visible(settings: Settings, free_threaded: bool) -> None:
    if settings.checks_leaks and free_threaded and settings.toolset.leak_check is LeakCheck.LOST_BLOCKS:
        raise SanitizeError(
            "a free-threaded CPython keeps its objects in mimalloc's heap, which LeakSanitizer cannot see",
            "check for leaks on a CPython with the GIL",
        )
    if settings.toolset.counts_references and free_threaded:
        raise SanitizeError(
            "a free-threaded CPython splits and defers reference counts, so they cannot be compared with pointers",
            "count references on a CPython with the GIL",
        )


def describe(settings: Settings, instrumented: Instrumented | None = None) -> Run:
    python = f"py{sys.version_info[0]}.{sys.version_info[1]}{'t' * FREE_THREADED}"
    if settings.python:  # Until the project is built, this may still be the user's interpreter.
        own = f"{python}{'d' * ('d' in sys.abiflags)}"
        python = f"{own}-instrumented" if instrumented else f"py{os.path.basename(settings.python)}"
    compiler = instrumented.toolchain.label if instrumented and instrumented.toolchain else None
    job = settings.name or "-".join(filter(None, ["+".join(settings.tools), python, compiler]))
    name = f"{job}-shard{settings.shard[0]}of{settings.shard[1]}" if settings.shard else job
    return Run(name, tuple(map(str, settings.tools)), job=job, shard=settings.shard, started=time.time())


def build_request(call: Call, settings: Settings) -> BuildRequest:
    return BuildRequest(
        tools=settings.tools,
        rootdir=call.rootdir,
        invocation_dir=call.directory,
        paths=call.paths,
        mode=settings.build,
        sources=settings.sources,
        native=settings.native,
        flags=settings.cflags,
        config_settings=settings.config_settings,
        isolated=settings.build_isolation,
        coverage=settings.coverage,
        configure_options=settings.configure_options,
        preset=settings.preset,
        test_files=call.test_files,
        outputs=(*settings.reports, *filter(None, [settings.history, settings.baseline, settings.durations])),
        progress=say,
    )


def make_plan(call: Call, settings: Settings, directory: Path, python: Path | None = None) -> Plan:
    """Builds the project for this interpreter, or for its instrumented twin `python`. No check is named yet."""
    request = replace(build_request(call, settings), python=python)
    durations = _durations(settings)
    worktree = coverage.read_worktree(request, settings.changed) if settings.coverage else None
    instrumented = prepare(request)
    settings = replace(settings, built_in_suppressions=instrumented.built_in_suppressions)
    narrowing = option_notes(settings.tools, settings, os.environ)
    shim = build_shim(instrumented.toolchain)
    notes = [*instrumented.notes, *narrowing, *limits(settings.toolset, instrumented.toolchain)]
    if settings.toolset.leak_check and not settings.checks_leaks:
        notes.append("warning: leaks were not checked, since an option switches that off")
    if settings.ignore:
        from pytest_sanitize.report.kinds import unknown_kind_notes

        notes += unknown_kind_notes(settings.ignore)
    if settings.toolset.counts_references:
        from pytest_sanitize.instrument.immortal import immortal_notes

        notes += immortal_notes(instrumented.products)
    notes += coverage.check_binaries(request, instrumented) if settings.coverage else ()
    if shim is None:
        notes.append("warning: with no C compiler there are no leak checks, and crashes and timeouts have no stacks")
    products = instrumented.products
    roots = [
        each.root
        for each in products
        if each.root and not each.dependency and not each.root.is_relative_to(call.rootdir)
    ]
    inputs = [*(product.digest for product in products), _sensitivity(settings), *narrowing]
    digest = code.code_digest(call.rootdir, inputs, roots, request.test_files)
    if worktree:
        options = replace(request, paths=(), outputs=(), invocation_dir=request.rootdir, mode=BuildMode.AUTO)
        shaping = repr((options, instrumented.toolchain, _sensitivity(settings))).replace(str(call.rootdir), "")
        worktree = replace(worktree, environment=code.environment_digest(shaping))
    run = replace(describe(settings, instrumented), code=digest, commit=code.commit(call.rootdir), notes=tuple(notes))
    plan = Plan(
        directory=directory,
        settings=settings,
        instrumented=instrumented,
        shim=shim,
        rootdir=call.rootdir,
        run=run,
        args=call.args,
        argv=call.argv,
        sys_path=call.sys_path,
        interpreter=(sys.executable, *call.interpreter_flags),
        invocation_dir=call.directory,
        coverage=call.coverage,
        durations=durations,
        worktree=worktree,
    )
    if settings.inject:  # LD_PRELOAD would split the cache's path at a space or a colon.
        (library := directory / "injection" / LIBRARY_NAME).parent.mkdir()
        library.symlink_to(build_injection_library(instrumented.toolchain))
        plan = replace(plan, injection_library=str(library))
    return plan


def _durations(settings: Settings) -> dict[str, float]:
    if not (settings.durations and settings.shard):
        return {}
    from pytest_sanitize.analysis import shards
    from pytest_sanitize.report import json_file

    return shards.durations(json_file.load(settings.durations), settings.tools)


def _sensitivity(settings: Settings) -> str:
    """The options that change which defects a run reports. Runs that differ in them must not pool into one rate."""
    suppressions = [(tool, read_text(path)) for tool, path in settings.suppressions]
    return repr((settings.ignore, settings.leaks, settings.orphans_fail, settings.timeout, suppressions))
