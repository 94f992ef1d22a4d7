"""What a test framework must tell us. A new one is a new module, named in `detect`."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from xml.etree import ElementTree

from pytest_sanitize.model import Outcome

OUTPUT = "output"  # In a run's scratch directory: its standard output and error.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

Ask = Callable[[Sequence[str]], str]  # Runs the executable with these further arguments, and gives its output.


class GarbledListing(Exception):
    """What the executable printed is not its framework's list of cases."""


@dataclass(frozen=True)
class Case:
    name: str
    key: str  # Unique within the executable, and how `Transcript` names the case.
    file: str | None = None
    line: int | None = None
    disabled: bool = False
    position: int = 0  # Among all of the executable's cases, from 1, where a name cannot select one.


@dataclass(frozen=True)
class CaseResult:
    outcome: Outcome
    message: str = ""
    output: str = ""
    duration: float = 0.0


@dataclass(frozen=True)
class Transcript:
    """What a framework recorded of one process."""

    finished: Mapping[str, CaseResult] = field(default_factory=dict)
    running: str | None = None  # Began and never ended.
    stray: str = ""  # A failure outside any case, as in a suite's set-up.
    last_output: str | None = None  # What the last case printed, if that can be told from the framework's chatter.


@dataclass(frozen=True)
class Arguments:
    """A test's own arguments, without those that choose an output format."""

    selection: tuple[str, ...]
    others: tuple[str, ...]
    single: str | None = None  # The one name that `selection` spells out, as test discovery writes it.


class Framework(Protocol):
    name: str
    symbols: tuple[bytes, ...]  # Beginnings of symbol names, one of which every test executable has.
    type_names: tuple[bytes, ...]  # Mangled class names, which outlive stripping.
    overridden: tuple[str, ...]  # Environment variables that would change what a run does or prints.
    progress: str  # The file in the scratch directory that gains `case_start` as each case begins.
    case_start: bytes

    def split(self, arguments: Sequence[str]) -> Arguments: ...

    def list_cases(self, ask: Ask, selection: Sequence[str], scratch: Path) -> list[Case]: ...

    def select(self, cases: Sequence[Case]) -> list[str]:
        """Arguments that run these cases, or none at all."""

    def record(self, scratch: Path) -> list[str]:
        """Arguments that leave what `read` needs."""

    def read(self, scratch: Path) -> Transcript: ...


def take_options(
    arguments: Sequence[str], valued: Collection[str], flags: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """The named options, as `name=value` or `name`, and the other arguments."""
    taken, others = [], []
    rest = iter(arguments)
    for argument in rest:
        if argument in valued:
            taken.append(f"{argument}={next(rest, '')}")
        elif argument.partition("=")[0] in (*valued, *flags):
            taken.append(argument)
        else:
            others.append(argument)
    return taken, others


def written(path: Path) -> str:
    """What a process left in a file, if it got as far as making it."""
    try:
        return path.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return ""


def xml_events(text: str) -> Iterator[tuple[str, ElementTree.Element]]:
    """Start and end events, as far as a document that a crash cut short makes sense."""
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(("start", "end"))
    parser.feed(_NOT_IN_XML.sub("\ufffd", text))
    try:
        for event in parser.read_events():
            if isinstance(event[-1], ElementTree.Element):
                yield event[0], event[-1]
    except ElementTree.ParseError:
        return


def text_of(element: ElementTree.Element | None) -> str:
    return "" if element is None else (element.text or "").strip()


def number(text: str | None) -> float:
    """Frameworks print numbers in the test's locale."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return 0.0


def line_number(text: str | None) -> int | None:
    digits = re.sub(r"[^0-9]", "", text or "")
    return int(digits) if digits else None
