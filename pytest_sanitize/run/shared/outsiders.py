"""Names the descendants of tests that the run could not reach. The shim's environment.c lists them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_sanitize.instrument.products import BinaryKind
from pytest_sanitize.monitor.shim_records import plain_command
from pytest_sanitize.run.shared.loaded_code import originals_of
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.wording import listed

_LOADED = "not checked: a Python outside the run, such as another interpreter or one with -S, loaded {}: {}"
_UNFOLLOWED = "not checked: these commands cannot be followed, so a Python that they start may be outside the run: {}"
_COMMAND_WIDTH = 100


def notes(plan: Plan) -> Iterator[str]:
    """One line for the Pythons that loaded the project's code unchecked, and one for commands that may start such."""
    entries = _read(plan.directory / "outsiders")
    binaries = plan.instrumented.binaries
    # An executable that embeds Python has the tools itself.
    executables = {each.path.name for each in binaries if each.kind is BinaryKind.EXECUTABLE}
    modules = {each.path for each in binaries if each.module}
    names: set[str] = set()
    commands = set()
    for command, library in (entry for entry in entries if entry[1]):
        path = Path(os.path.realpath(library))
        if path in modules and os.path.basename(command.partition(" ")[0]) in executables:
            continue
        if originals := originals_of(path, plan.instrumented.products):
            names.update(binary.name for binary in originals)
            commands.add(command)
    if commands:
        yield _LOADED.format(listed(sorted(names), 3), _shown(commands))
    if unfollowed := {command for command, library in entries if not library}:
        yield _UNFOLLOWED.format(_shown(unfollowed))


def _read(path: Path) -> set[tuple[str, str]]:
    """Each command, with a library that it opened. The library is empty if the shim could not follow the command."""
    with suppress(FileNotFoundError):
        return {entry.partition("\n")[::2] for entry in os.fsdecode(path.read_bytes()).split("\0") if entry}
    return set()


def _shown(commands: set[str]) -> str:
    texts = (os.fsencode(plain_command(command)).decode(errors="replace") for command in commands)
    return listed(sorted({text[:_COMMAND_WIDTH] + "..." * (len(text) > _COMMAND_WIDTH) for text in texts}), 3)
