"""The projects that are measured, and the two ways to run them: with the plugin, and by hand."""

from __future__ import annotations

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from harness import Bench, Command

from pytest_sanitize.instrument.compilers.toolchain import find_toolchain
from pytest_sanitize.monitor.shim import build_free_list_module

COMPILER = "gcc"  # On both sides.
SETUP = """\
from setuptools import Extension, setup

setup(name="subject", packages=[], ext_modules=[Extension("subject", ["subject.c"])])
"""
SOURCE = """\
#include <Python.h>

static PyObject *sum_below(PyObject *module, PyObject *argument) {
    long count = PyLong_AsLong(argument), sum = 0;
    long *numbers = malloc((count + 1) * sizeof(long));
    for (long i = 0; i < count; i++)
        sum += numbers[i] = i;
    free(numbers);
    return PyLong_FromLong(sum);
}

static PyObject *overflow(PyObject *module, PyObject *argument) {
    volatile char *block = malloc(8);
    switch (PyLong_AsLong(argument)) {
CASES
    }
    free((void *)block);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"sum_below", sum_below, METH_O}, {"overflow", overflow, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "subject", NULL, -1, methods};
PyMODINIT_FUNC PyInit_subject(void) { return PyModule_Create(&definition); }
"""
TESTS = """\
import pytest
import subject


@pytest.mark.parametrize("number", range({first}, {last}))
def test_sum(number):
    if number % {step} == 0 and number // {step} < {crashes}:
        subject.overflow(number // {step})
    assert subject.sum_below(10) == 45
"""
TESTS_IN_A_FILE = 100


@dataclass(frozen=True)
class Subject:
    bench: Bench
    root: Path
    bin: Path  # Of its environment.
    arguments: tuple[str, ...] = ()

    def pytest(self, *arguments: str, shows: str, status: int | None = 0, **variables: str) -> Command:
        command = (self.bin / "pytest", "-q", *self.arguments, *arguments)
        return Command(command, self.root, shows, status, {"CC": COMPILER, **variables})

    def by_hand(self, *arguments: str, shows: str, status: int = 0) -> Command:
        """The usual recipe: install with CFLAGS, and preload the runtime."""
        site = self.install("-O1 -g -fno-omit-frame-pointer -fsanitize=address", "asan")
        return self._preloaded(site, "", arguments, shows, status)

    def thorough_by_hand(self, shows: str) -> Command:
        """A recipe that sees what the plugin sees: with its flags, use after return, and no free lists."""
        toolchain = find_toolchain(())
        site = self.install("-O0 -g -fno-omit-frame-pointer -UNDEBUG -fsanitize=address", "thorough")
        module = str(build_free_list_module(toolchain))
        (site / "sitecustomize.py").write_text(f"from pytest_sanitize.monitor import pools\npools.bypass({module!r})\n")
        return self._preloaded(site, ":detect_stack_use_after_return=1", (), shows, 0)

    def _preloaded(self, site: Path, options: str, arguments: tuple[str, ...], shows: str, status: int) -> Command:
        preload = [
            subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        return self.pytest(
            *("-p", "no:sanitize", *arguments),
            shows=shows,
            status=status,
            PYTHONPATH=str(site),
            LD_PRELOAD=" ".join(preload),
            PYTHONMALLOC="malloc",
            ASAN_OPTIONS=f"detect_leaks=0:allocator_may_return_null=1{options}",
        )

    def install(self, flags: str, name: str) -> Path:
        """From a copy, so that no build directory is left to be reused with other flags."""
        site = self.root.with_name(f"{self.root.name}-{name}")
        if not site.exists():
            copy = shutil.copytree(self.root, f"{site}-source", dirs_exist_ok=True)
            install = (self.bin / "pip", "install", "--no-deps", "--no-cache-dir", "--target", site, copy)
            variables = {"CC": COMPILER, "CFLAGS": flags, "LDFLAGS": flags}
            self.bench.run(Command(install, self.root.parent, variables=variables))
        return site


def generated(bench: Bench, tests: int, crashes: int = 0, requirements: tuple[str, ...] = ()) -> Subject:
    """A C extension with quick tests. `crashes` of them, evenly spread, each hit a defect of their own."""
    root = bench.directory / f"subject-{tests}-{crashes}"
    (root / "tests").mkdir(parents=True, exist_ok=True)
    cases = "\n".join(f"    case {number}: block[8] = {number % 100}; break;" for number in range(crashes))
    files = {"setup.py": SETUP, "subject.c": SOURCE.replace("CASES", cases), "pytest.ini": "[pytest]\n"}
    for first in range(0, tests, TESTS_IN_A_FILE):
        last, step = min(first + TESTS_IN_A_FILE, tests), tests // max(crashes, 1)
        files[f"tests/test_{first:05}.py"] = TESTS.format(first=first, last=last, step=step, crashes=crashes)
    for name, text in files.items():
        (root / name).write_text(text)
    return Subject(bench, root, bench.environment(*requirements))


def in_cxx(subject: Subject) -> Subject:
    """A copy of a generated subject that keeps its numbers in a `std::vector`, since C has no checked indexing."""
    root = shutil.copytree(subject.root, f"{subject.root}-cxx", dirs_exist_ok=True)
    source = Path(root, "subject.c").read_text().replace("    free(numbers);\n", "").replace("malloc(8)", "new char[8]")
    source = source.replace("long *numbers = malloc((count + 1) * sizeof(long))", "std::vector<long> numbers(count)")
    Path(root, "subject.c").unlink()
    Path(root, "subject.cpp").write_text(source.replace("<Python.h>", "<Python.h>\n#include <vector>"))
    Path(root, "setup.py").write_text(SETUP.replace("subject.c", "subject.cpp"))
    return replace(subject, root=Path(root))


def published(bench: Bench, name: str, version: str, requirements: tuple[str, ...], *arguments: str) -> Subject:
    """The sdist of a project on PyPI."""
    root = bench.directory / f"{name}-{version}"
    if not root.exists():
        download = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name, f"{name}=={version}")
        bench.run(Command(download, bench.directory))
        shutil.unpack_archive(f"{root}.tar.gz", bench.directory, filter="data")
    return Subject(bench, root, bench.environment(*requirements), arguments)


def pillow_suite(bench: Bench) -> Subject:
    """Pillow's suite, without the tests that measure the process's size, which ASan's quarantine inflates.

    The tests of Palm images are left out too, since they fail if the installed ImageMagick cannot read that format.
    """
    files = ["Tests"] if bench.scale >= 1 else [f"Tests/test_file_{each}.py" for each in ("pcx", "sgi", "tga", "xbm")]
    requirements = ("defusedxml", "olefile", "pytest-timeout")
    return published(bench, "pillow", "13.0.0", requirements, "-k", "not leak and not palm", *files)
