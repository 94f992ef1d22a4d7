"""Makes Cython check each index that `boundscheck=False` leaves unchecked.

Cython's own check raises an IndexError, which a `noexcept` function or a test can swallow, and which looks like one
that the code raises anyway. So the directive stays as it is, and the generated C gets a check that aborts.

Every Python of the build runs this file, so it imports nothing of ours.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A failed assertion reaches the shim also where standard error does not. `driver` looks for the function's name.
_CHECKS = """
extern void __Pyx_AssertFail(const char *, const char *, unsigned, const char *) __asm__("__assert_fail");
__attribute__((unused)) static Py_ssize_t
__Pyx_CheckedIndex(Py_ssize_t index, Py_ssize_t size, int wraps, int may_be_end, int axis) {
    char message[120];
    if (index >= (wraps ? -size : 0) && index < size + may_be_end) return index;
    snprintf(message, sizeof message, "index %zd is out of bounds for axis %d with size %zd%s", index, axis, size,
             index < 0 && !wraps ? ", without wraparound" : "");
    __Pyx_AssertFail(message, "bounds.c", 1, "__Pyx_CheckedIndex");
    return index;
}
__attribute__((unused)) static void __Pyx_CheckItem(PyObject *object, Py_ssize_t index, int wraps, int typed) {
    int is_text = PyBytes_CheckExact(object) || PyByteArray_CheckExact(object) || PyUnicode_CheckExact(object);
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object) || (typed && is_text))
        __Pyx_CheckedIndex(index, PyObject_Size(object), wraps, 0, 0);
}
#define __Pyx_CheckedByte(bytes, i, checked) \\
    __Pyx_PyBytes_GetItemInt(bytes, checked ? (i) : __Pyx_CheckedIndex(i, PyBytes_Size(bytes), 1, 0, 0), checked)
"""


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that replaces a method. The replacement gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda method: setattr(owner, name, lambda *args, **options: method(original, *args, **options))


def _checked(indices: list[Any], shapes: list[str], wraparound: bool, may_be_end: bool = False) -> list[Any]:
    """Copies of a buffer's index nodes whose C expressions check themselves, and are still evaluated once."""
    import copy

    copies, axes = [*map(copy.copy, indices)], enumerate(shapes)
    for index in (each for each in copies if not each.is_none):
        axis, size = next(axes)
        if index.type.is_int:
            wraps = bool(wraparound and index.type.signed)
            call = f"__Pyx_CheckedIndex({index.result()}, {size}, {wraps:d}, {may_be_end:d}, {axis})"
            index.result = lambda call=call: call
    return copies


def _check_buffers(nodes: Any, views: Any) -> None:
    @_around(nodes.BufferIndexNode, "buffer_lookup_code")
    def element(original: Any, node: Any, code: Any) -> Any:
        directives, indices, entry = code.globalstate.directives, node.indices, node.buffer_entry()
        if not directives["boundscheck"]:
            code.mark_pos(node.pos)
            wraparound = directives["wraparound"] and getattr(entry.type, "negative_indices", True)
            node.indices = _checked(indices, entry.get_buf_shapevars(), wraparound, hasattr(node, "only_address"))
        result = original(node, code)
        node.indices = indices
        return result

    @_around(views.MemoryViewSliceBufferEntry, "generate_buffer_slice_code")
    def row(original: Any, entry: Any, code: Any, indices: list[Any], *args: Any, **options: Any) -> Any:
        directives = code.globalstate.directives
        if not directives["boundscheck"]:
            indices = _checked(indices, entry.get_buf_shapevars(), directives["wraparound"])
        return original(entry, code, indices, *args, **options)

    @_around(nodes.AmpersandNode, "generate_subexpr_evaluation_code")
    def address(original: Any, node: Any, code: Any) -> None:
        """`&a[0]` of an empty array and `&a[n]` read nothing, and are how C gets the two ends of an array."""
        operand = node.operand
        while operand.is_attribute:
            operand = operand.obj
        operand.only_address = True
        original(node, code)


def _check_sequences(nodes: Any) -> None:
    @_around(nodes.IndexNode, "generate_deletion_code")
    def deletion(original: Any, node: Any, *args: Any, **options: Any) -> None:
        node.always_checked = True
        original(node, *args, **options)

    @_around(nodes.IndexNode, "generate_subexpr_evaluation_code")
    def item(original: Any, node: Any, code: Any) -> None:
        original(node, code)
        directives = code.globalstate.directives
        unchecked = not directives["boundscheck"] and not hasattr(node, "always_checked")
        if unchecked and node.base.type.is_pyobject and node.index.type.is_int:
            wraps = bool(directives["wraparound"] and node.original_index_type.signed)
            typed = not node.type.is_pyobject
            code.mark_pos(node.pos)
            code.putln(f"__Pyx_CheckItem({node.base.py_result()}, {node.index.result()}, {wraps:d}, {typed:d});")

    @_around(nodes.PythonCapiFunctionNode, "calculate_result_code")
    def byte(original: Any, node: Any) -> Any:
        """Before Cython 3.2, an index into `bytes` became a call."""
        return "__Pyx_CheckedByte" if node.cname == "__Pyx_PyBytes_GetItemInt" else original(node)


def _patch(module_node: Any) -> None:
    patched: list[Any] = []

    @_around(module_node.ModuleNode, "generate_module_preamble")
    def preamble(original: Any, *args: Any) -> None:
        original(*args)
        args[-1].put(_CHECKS)
        if not patched:  # Only now have the modules that import each other all been loaded.
            from importlib import import_module

            patched.append(nodes := import_module("Cython.Compiler.ExprNodes"))
            _check_buffers(nodes, import_module("Cython.Compiler.MemoryView"))
            _check_sequences(nodes)


class _Finder:
    """Patches Cython's code generator as it is imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "Cython.Compiler.ModuleNode":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)

        @_around(spec.loader, "exec_module")
        def load(original: Any, module: Any) -> None:
            original(module)
            _patch(module)

        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
