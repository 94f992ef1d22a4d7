"""Lets a test collect and list the objects that the leak check has frozen, as it could under plain pytest."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _before_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "start" and details["generation"] == 2:
        gc.unfreeze()


def _list_all(listing: Callable[..., list[Any]], *arguments: Any, **keywords: Any) -> list[Any]:
    gc.unfreeze()
    found = listing(*arguments, **keywords)
    # The tuple of this call's own arguments is no referrer of the test's.
    return [each for each in found if each is not arguments] if arguments else found


@contextmanager
def on_demand() -> Iterator[None]:
    """Within this, a full collection, `gc.get_objects` and `gc.get_referrers` first unfreeze all objects."""
    listings = {name: getattr(gc, name) for name in ("get_objects", "get_referrers")}
    vars(gc).update({name: functools.partial(_list_all, listing) for name, listing in listings.items()})
    gc.callbacks.append(_before_collection)
    try:
        yield
    finally:
        vars(gc).update(listings)
        gc.callbacks[:] = [each for each in gc.callbacks if each is not _before_collection]
