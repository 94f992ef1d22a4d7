"""Defines the description of a tool: how to build for it, how to start it, and how its reports behave."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, field
from pathlib import Path

from pytest_sanitize.frozen import frozen
from pytest_sanitize.model import Finding, Language, Leaks, ToolName, Word


class LeakCheck(Word):
    """How a Python process that is still running is checked for leaks."""

    LOST_BLOCKS = "lost-blocks"  # Each check lists every lost block of `malloc`, with its address.
    INCREMENTAL = "incremental"  # Each check logs the stacks of what was lost since the one before.


class LogFormat(Word):
    """What a tool writes into its log files. The value is how the names of those files begin."""

    TEXT = "sanitizer"
    XML = "valgrind"


@frozen
class ToolSettings:
    """The user's settings that the tools themselves need to know."""

    leaks: Leaks = Leaks.DEFINITE
    suppressions: tuple[tuple[ToolName, Path], ...] = ()
    valgrind_options: tuple[str, ...] = ()
    inject: bool = False  # Allocations are made to fail, by a library that stands before `malloc`.
    built_in_suppressions: bool = False  # A program may have some compiled in, as `__lsan_default_suppressions`.


@frozen
class UserOption:
    """An option that the user gave to a tool, by any of the ways that the tool offers."""

    name: str
    value: str
    source: str  # For people: the variable or the file that holds it.

    def __str__(self) -> str:
        return f"{self.name}={self.value}" if self.value else self.name


@frozen
class LaunchContext:
    """Describes a process that is about to start, so that each tool can choose its options."""

    tools: tuple[ToolName, ...]
    settings: ToolSettings
    logs: Path  # The directory for the tools' log files.
    base: Mapping[str, str]  # The environment, with the user's own options for the tools.
    suppressions: Mapping[ToolName, Path]  # One file for each tool that has any.
    python: bool = False  # It is an interpreter that runs many tests, so nothing may wait for its exit.
    own_status: bool = False  # A leak or a race must leave the exit status alone, so that it tells of the test.


@frozen
class Launch:
    """How to start a process so that the tools watch it."""

    prefix: tuple[str, ...] = ()  # Goes before the command.
    env: dict[str, str] = field(default_factory=dict)


@frozen
class Sanitizer:
    """How to compile for a tool that is linked into the program, and how to recognise it in a binary."""

    _: KW_ONLY
    switch: str  # Its name in `-fsanitize=`.
    symbol: bytes  # A pattern for a symbol that instrumented code needs and that the runtime defines.
    clang_library: str  # The file name of clang's runtime, without `libclang_rt.`. gcc's is `lib<tool>.so`.
    compiled: bool = True  # It sees nothing in code that was not compiled for it.
    compile_flags: tuple[str, ...] = ()  # Besides `-fsanitize=`.
    python_flags: tuple[str, ...] = ()  # In place of those, for CPython itself.
    slows_python: bool = False  # So much that a plain twin of that CPython is worth building, to run builds with.
    rtti_flags: tuple[str, ...] = ()  # Added unless the code is compiled with `-fno-rtti`.
    weakening_flags: str = ""  # A pattern for compile flags that hide some of its defects, besides `-fno-sanitize=`.
    # Flags for the C that a generator wrote, by generator and then by compiler family.
    generated_code_flags: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    build_options: str = ""  # Run-time options for programs that a build compiles and runs, so that it goes on.
    # For the projects that need them: flags by the name of the project, and then by compiler family.
    project_flags: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    only_family: str | None = None  # The one compiler family that has it.
    whole_process: bool = False  # All code in the process must be compiled for it, an interpreter included.
    exclusive: bool = True  # Its runtime lays out the process's memory, so it must come first and alone.
    preloaded_as: ToolName | None = None  # The tool whose runtime serves this one in a Python process.
    in_clang_runtimes: bool = False  # clang puts it into all its other runtimes, and they read its options last.
    includes: frozenset[ToolName] = frozenset()  # Tools that its runtime also runs, unasked.


@frozen
class LanguageChecks:
    """How to switch on checks that are part of a language and need no runtime, and how to recognise them."""

    _: KW_ONLY
    compile_flags: Callable[[str, int], tuple[str, ...]]  # For "gcc", "clang" or "gfortran", of this major version.
    link_flags: tuple[str, ...]
    by_hand: str  # The flags to name to a user who builds without us.
    mark: str  # A flag that compilers record, for each file that gets the checks.
    own_flags: str  # A pattern for other recorded flags that show them.
    traces: bytes  # A pattern for what they leave among the symbols or the strings of a binary.


@frozen
class RustSupport:
    """How to compile Rust for a tool, and how to recognise such code, whose flags rustc does not record."""

    _: KW_ONLY
    symbol: str  # A part of the name of a local symbol that only such code has.
    flags: tuple[str, ...] = ()  # For rustc.
    link_flags: tuple[str, ...] = ()  # For the C compiler that links.
    lto_flags: tuple[str, ...] = ()  # For a link that gets the whole program as bitcode, the standard library included.


@frozen
class Tool:
    """The facts about a tool that the rest of the package reads. The defaults describe a process under no tool."""

    _: KW_ONLY
    name: ToolName
    label: str  # For people: "ASan".
    combines_with: frozenset[ToolName] = frozenset()  # It can share a process with these. Either side may say so.
    sanitizer: Sanitizer | None = None  # None: it needs no rebuild, and so no proof of one.
    language_checks: LanguageChecks | None = None  # In place of a sanitizer. These need a rebuild and proof too.
    rust: RustSupport | None = None
    not_for: frozenset[Language] = frozenset()  # It can check nothing in these languages.
    launch: Callable[[LaunchContext], Launch] = lambda context: Launch()
    planted_bug: str = ""  # The function of `doctor`'s specimen whose bug it must catch.

    # The user's options. The patterns match "name=value", where a sanitizer's booleans are 0 or 1.
    read_options: Callable[[ToolSettings, Mapping[str, str]], dict[str, UserOption]] = lambda settings, base: {}
    narrowed_by: str = ""  # With these it checks less, and the run says so.
    switched_off_by: str = ""  # With these it checks next to nothing, and the run is refused.

    # The process.
    wraps_process: bool = False  # It is a program that runs the command, and watches all code, compiled for it or not.
    slowdown: int = 1  # Time limits that were written for a plain run are multiplied by this.
    watches_heap: bool = False  # It tracks the blocks of `malloc`, so Python's own allocator would hide objects.
    finds_races: bool = False  # It needs threads to show anything, and a planted race to prove a forked worker.
    has_own_thread: bool = False  # Its runtime starts a thread along with the program's first.
    with_greenlet: str = ""  # What it cannot check in a process that switches stacks with greenlet.
    leak_check: LeakCheck | None = None
    counts_references: bool = False  # It follows Python's objects through hooks that each function is compiled with.
    origin_options: tuple[str, ...] = ()  # Slow options, for a rerun, that tell where an uninitialised value is from.
    gdb_server: tuple[str, ...] = ()  # Goes before a command, to hold it for gdb. `{scratch}` is a private directory.
    gdb_relay: tuple[str, ...] = ()  # The command through which gdb reaches that process, whose id is `{pid}`.

    # Its reports.
    claim: Callable[[Finding], Finding] = lambda finding: finding  # Makes another source's report one of its own.
    known_false: Callable[[Finding], str] = lambda finding: ""  # Why a report is one that it is known to get wrong.
    stops_at_report: bool = True  # A report ends the process.
    sets_exit_status: bool = False  # A report that the process survives still changes its exit status.
    reports_once_per_process: bool = False  # A place that it has reported stays silent in that process...
    can_rearm: bool = False  # ...unless the shim arms it again.
    reports_foreign_code: bool = False  # It also reports on the interpreter and on other libraries.
    blames_allocator: bool = True  # The code that allocated a block has a part in a report about that block.
    reports_crashes: bool = False  # It reports a fatal signal itself, and no earlier report of it led to the signal.
    repeats_crashes: bool = False  # It reports a fatal signal again after the shim, with the shim's handler on top.
    reports_accesses: bool = True  # Every report is about a memory access, and none about an operation on values.
    describes_heap_blocks: bool = False  # A report gives the block's size, so a rerun can trace blocks of that size.
    states_source_line: bool = False  # The headline has the exact line, and the top frames may have a neighbouring one.
    names_thread_origins: bool = False  # A thread's stack shows where the thread was started, not where it is.

    # Markers of other plugins that expect a finding of this tool.
    error_marker: str | None = None
    leak_marker: str | None = None
