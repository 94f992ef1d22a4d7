"""Stops CPython, NumPy and ctypes from keeping memory in pools of their own, where no tool can watch it.

The work is done by the extension module in shim/extension/. Like `startup`, this module imports little.
"""

from __future__ import annotations

import sys

from pytest_sanitize.monitor import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def bypass(module_path: str) -> ModuleType:
    """Loads the extension module, and applies it to each library that is loaded now or later."""
    module = imports.load_extension("free_lists", module_path)
    # Each library imports the module that is named here once it has loaded its native part.
    imports.before_import["asyncio.tasks"] = lambda: _bypass_asyncio(module)
    imports.before_import["numpy.lib"] = lambda: _bypass_numpy(module)
    imports.before_import["ctypes._endian"] = lambda: _bypass_ctypes(module)
    for apply in imports.before_import.values():
        apply()
    return module


def _bypass_asyncio(module: ModuleType) -> None:
    for kind in object.__subclasses__():
        if kind.__name__ == "FutureIter" and kind.__module__ == "_asyncio":
            module.bypass_future_iterators(kind)


def _bypass_numpy(module: ModuleType) -> None:
    for package in ("numpy._core", "numpy.core"):
        core = getattr(sys.modules.get(f"{package}._multiarray_umath"), "__dict__", {})
        if "get_handler_version" in core and "_ARRAY_API" in core:
            module.bypass_numpy_cache(core["_ARRAY_API"])


def _bypass_ctypes(module: ModuleType) -> None:
    ctypes: Any = sys.modules.get("ctypes")
    if not hasattr(ctypes, "resize"):
        return
    bases, usual_resize = (ctypes.Array, ctypes.Structure, ctypes.Union, ctypes.c_int.__base__), ctypes.resize
    kinds = list(bases)
    for kind in kinds:
        module.separate_ctypes_buffers(kind)
        kinds += type.__subclasses__(kind)

    old_blocks: list[object] = []  # Held so that no leak check takes them for lost.

    def resize(value: object, size: int, /) -> None:
        from operator import index

        if issubclass(type(value), bases) and index(size) > ctypes.sizeof(value):
            old_blocks.extend(filter(None, [module.restore_ctypes_buffer(value)]))
        usual_resize(value, size)

    ctypes.resize = vars(sys.modules["_ctypes"])["resize"] = resize
