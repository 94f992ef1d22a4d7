"""How long a rebuild takes after editing one of 30 source files, beside the first build.

Usage: python benchmarks/rebuild.py. It installs setuptools into a temporary cache, so it needs the package index.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from pathlib import Path

from pytest_sanitize.instrument.prepare import prepare
from pytest_sanitize.instrument.products import BuildRequest
from pytest_sanitize.model import Tool

FILES = 30
FUNCTIONS = 40
FUNCTION = """
PyObject *sum_{file}_{number}(PyObject *self, PyObject *list) {{
    long total = {number};
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
        total += PyLong_AsLong(PyList_GET_ITEM(list, i));
    return PyErr_Occurred() ? NULL : PyLong_FromLong(total);
}}
"""
MODULE = """
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "sums"};
PyMODINIT_FUNC PyInit_sums(void) { return PyModuleDef_Init(&module); }
"""
SETUP = """
from glob import glob
from setuptools import Extension, setup
setup(name="sums", ext_modules=[Extension("sums", sorted(glob("*.c")))])
"""


def write_project(root: Path) -> Path:
    root.mkdir()
    (root / "setup.py").write_text(SETUP)
    for file in range(FILES):
        functions = "".join(FUNCTION.format(file=file, number=number) for number in range(FUNCTIONS))
        (root / f"part{file}.c").write_text("#include <Python.h>\n" + functions + (MODULE if file == 0 else ""))
    return root


def seconds(root: Path, expected: str) -> float:
    started = time.perf_counter()
    (product,) = prepare(BuildRequest((Tool.ASAN,), root, root), lambda line: None).products
    if product.state != expected:
        raise SystemExit(f"the build was {product.state}, not {expected}")
    return time.perf_counter() - started


def after_edit(root: Path, file: int) -> float:
    with (root / f"part{file}.c").open("a") as source:
        source.write(f"int added_{file};\n")
    return seconds(root, "built")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        root = write_project(Path(scratch, "project"))
        first = seconds(root, "built")
        rebuild = statistics.median(after_edit(root, file) for file in (1, 2, 3))
        unchanged = statistics.median(seconds(root, "cached") for _ in range(5))
        warm = seconds(write_project(Path(scratch, "second")), "built")
    print(f"first build, empty cache          {first:6.2f} s")
    print(f"first build, setuptools cached    {warm:6.2f} s")
    print(f"rebuild after one edit            {rebuild:6.2f} s")
    print(f"nothing changed                   {unchanged:6.3f} s")
    print(f"ratio {rebuild / first:.2f} (target 0.25); {rebuild / warm:.2f} with setuptools cached")


if __name__ == "__main__":
    main()
