"""Makes findings of the SystemErrors with which CPython answers a native function that breaks a rule of the C API."""

import builtins
import ctypes
import inspect
import linecache
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator

from pytest_sanitize.model import Finding, Frame, Role, Stack
from pytest_sanitize.monitor import startup
from pytest_sanitize.monitor.shim.calls import Shim
from pytest_sanitize.parse.reader import CALLEE

_RULES = {  # shim/system_errors.c keeps only the errors that have some of these words.
    "missing-exception": re.compile(r"(returned NULL|failed|^error return) without (\w+ing an (exception|error)|exc)"),
    "stray-exception": re.compile(r"(returned a result|succeeded) with an (exception|error) set|raised unreported exc"),
}
_WORD = ctypes.sizeof(ctypes.c_void_p)
_TP_NEW = 65  # As in typeslots.h.


def finding_for(message: str, stacks: tuple[Stack, ...] = ()) -> Finding | None:
    """The finding that the text of a SystemError stands for, if any."""
    kind = next((kind for kind, pattern in _RULES.items() if pattern.search(message)), None)
    text = re.sub(r" at 0x[0-9a-f]+", "", message)
    return Finding("process", kind, text, (Stack(Role.ERROR, ()), *stacks), f"SystemError: {message}") if kind else None


def broken_rules(shim: Shim, injected: bool = False) -> list[Finding]:
    """The findings for the new errors that are about the project's functions, or that follow an `injected` failure."""
    return [finding for error in shim.take_system_errors() if (finding := _broken_rule(error, injected))]


def _broken_rule(error: SystemError, injected: bool) -> Finding | None:
    message, calls = str(error), list(traceback.walk_tb(error.__traceback__))
    if not calls or not finding_for(message):
        return None
    frame, line = calls[-1]
    python = [Frame(each.f_code.co_name, each.f_code.co_filename, at) for each, at in reversed(calls)]
    words = set(re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line or 0)))
    # CPython names no function for a slot, nor for a call that it has specialised. Then the line must tell.
    named = re.match(r"<(?:built-in \w+|method|slot wrapper|cyfunction|class) '?(?:\w+\.)*(\w+)", message)
    variables = {**frame.f_globals, **frame.f_locals}
    objects = [variables[name] for name in (*frame.f_code.co_names, *frame.f_locals) if name in variables]
    code = _ProjectCode()
    functions = code.functions(objects, frame.f_code.co_names, {named[1]} if named else words)
    functions = [each for each in functions if each[0] in message] or functions
    operands = (variables[word] for word in words if word in variables)
    by_slot = (not named or hasattr(builtins, named[1])) and any(map(code.implements, operands))
    module = re.match(r"(?:initialization|creation|execution) of (?:module )?(?:\w+\.)*(\w+)", message)
    if not (functions or by_slot or injected or (module and code.has_module(module[1]))):
        return None
    entries = {entry for _, entry in functions}
    callee = [Stack(Role.ERROR, tuple(entries), CALLEE)] if len(entries) == 1 and not injected else []
    return finding_for(message, (Stack(Role.PYTHON, tuple(python)), *callee))


class _ProjectCode:
    """Tells which Python objects stand for functions in the project's binaries."""

    def __init__(self) -> None:
        self._mapped = startup.mapped()

    def functions(self, objects: list[object], attributes: tuple[str, ...], names: set[str]) -> list[tuple[str, Frame]]:
        """The functions with these names that the objects lead to, each with the name of its type."""
        files = {os.path.basename(path) for _, _, path in self._mapped}
        for module in list(sys.modules.values()):  # An object of one of these types may be only a temporary.
            if os.path.basename(str(inspect.getattr_static(module, "__file__", ""))) in files:
                objects += (each for each in vars(module).values() if issubclass(type(each), type))
        for _ in range(3):
            found = (inspect.getattr_static(each, name, None) for each in objects for name in {*attributes, *names})
            objects = list({id(each): each for each in (*objects, *found)}.values())
        entries = ((each, self._frame(address)) for each in objects for address in _addresses(each))
        return [
            (getattr(getattr(each, "__objclass__", None), "__name__", "\0"), entry)
            for each, entry in entries
            if entry and getattr(each, "__name__", None) in names
        ]

    def has_module(self, name: str) -> bool:
        return any(startup.stem(path) == name for _, _, path in self._mapped)

    def implements(self, value: object) -> bool:
        members = (member for kind in type(value).__mro__ for member in vars(kind).values())
        return any(self._frame(address) for member in members for address in _addresses(member))

    def _frame(self, address: int) -> Frame | None:
        for start, end, path in self._mapped:
            if start <= address < end:
                found = (ctypes.c_size_t * 4)()  # A Dl_info, whose second field is where the binary begins.
                ctypes.CDLL(None).dladdr(ctypes.c_size_t(address), found)
                return Frame(module=path, offset=address - found[1])
        return None


def _addresses(value: object) -> Iterator[int]:
    """The C functions behind an object. CPython has no call that gives them for a descriptor."""
    kind, fields = type(value), id(value) + object.__basicsize__
    if issubclass(kind, types.BuiltinFunctionType) or kind.__name__ == "cython_function_or_method":
        yield _word(_word(fields) + _WORD)  # Of a PyMethodDef.
    elif kind in (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.GetSetDescriptorType):
        yield _word(_word(fields + 3 * _WORD) + _WORD)
    elif kind is types.WrapperDescriptorType:
        yield _word(fields + 4 * _WORD)
    elif issubclass(kind, type):
        slot = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
        yield slot(value, _TP_NEW)
        yield from _addresses(inspect.getattr_static(value, "__init__"))


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
