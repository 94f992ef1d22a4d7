"""Says how bad each kind of finding is, what it means, and where to look.

kinds.json lists the kinds by category, and the worst category first.
"""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Category(NamedTuple):
    """Kinds of finding that are about equally urgent. The worst category has the lowest rank."""

    rank: int
    title: str


_Description = tuple[Category, tuple[str, str]]
_UNKNOWN = (
    "The tool reported an error of a kind that has no explanation here.",
    "Read the raw report, and look the kind up in that tool's manual.",
)


def explanation(kind: str) -> tuple[str, str]:
    """Two sentences: what the kind means, and advice on finding the cause."""
    return _describe(kind)[1]


def category(kind: str) -> Category:
    return _describe(kind)[0]


def unknown_kind_notes(ignored: Iterable[str]) -> Iterator[str]:
    """A warning for each ignored kind that is not listed. It is no error, because a newer tool may report that kind."""
    for kind in ignored:
        if explanation(kind) is _UNKNOWN or kind == "param-overlap":
            from difflib import get_close_matches

            known = {*_descriptions(), "memcpy-param-overlap"} - {"param-overlap"}
            (nearest,) = get_close_matches(kind, known, n=1, cutoff=0)
            yield f"warning: {kind} is no known kind, so ignoring it may do nothing; the nearest is {nearest}"


def _describe(kind: str) -> _Description:
    known = _descriptions()
    # ASan names an overlap after the function: memcpy-param-overlap, strcat-param-overlap.
    name = "param-overlap" if kind.endswith("-param-overlap") else kind
    return known.get(name, (known["unknown-report"][0], _UNKNOWN))


@functools.cache
def _descriptions() -> dict[str, _Description]:
    categories = json.loads(Path(__file__).with_name("kinds.json").read_text(encoding="utf-8"))
    return {
        kind: (Category(rank, title), (means, advice))
        for rank, (title, entries) in enumerate(categories.items())
        for kinds, (means, advice) in entries.items()
        for kind in kinds.split()
    }
