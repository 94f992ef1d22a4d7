"""--sanitize-coverage and --sanitize-changed, on a git checkout with two extension modules."""

import re
import subprocess

import pytest
from support.projects import compiler
from support.suites import Suite

from pytest_sanitize.instrument import coverage
from pytest_sanitize.instrument.compilers.toolchain import find_toolchain
from pytest_sanitize.instrument.elf.units import read_units

MODULE = """\
#include <Python.h>
{declarations}
static PyObject *call(PyObject *module, PyObject *which) {{
    switch (PyLong_AsLong(which)) {{
    {cases}
    }}
    Py_RETURN_NONE;
}}
static PyMethodDef methods[] = {{{{"call", call, METH_O}}, {{NULL}}}};
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}", NULL, -1, methods}};
PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModule_Create(&definition); }}
"""
NAMES = ["leaves_early", "png", "tga", "look_up", "in_child", "crash"]
GIF = """\
int gif(int bad) {
    int sum = 0; /* ran */
    if (bad) { /* ran */
        sum = 7; /* missed */
        sum += bad; /* missed */
    }
    if (sum) /* ran */
        goto error; /* not ran */
    for (int i = 0; i < 3; i++) /* ran */
        sum += i; /* ran */
    return sum; /* ran */
error:
    return -1; /* missed */
}
int unused(int number) {
    return number * 2; /* missed */
}
int leaves_early(int bad) {
    if (!bad) { /* ran */
        int result = gif(bad); /* ran */
        return result;
    }
    return 0; /* missed */
}
"""
FILES = {
    "pytest.ini": "[pytest]\n",
    "setup.py": "import glob\nfrom setuptools import Extension, setup\nsetup(name='codecs2', packages=[], ext_modules="
    "[Extension('codec', sorted(glob.glob('src/*.c'))), Extension('other', ['other.c'])])\n",
    "other.c": MODULE.format(name="other", declarations="", cases=""),
    "src/codec.c": MODULE.format(
        name="codec",
        declarations=" ".join(f"int {name}(int);" for name in NAMES),
        cases=" ".join(f"case {number}: {name}(0); break;" for number, name in enumerate(NAMES)),
    ),
    "src/gif.c": GIF,
    "src/png.h": "#define LEVEL 1\n",
    "src/png.c": '#include "png.h"\nint png(int bad) { return bad + LEVEL; }\n',
    "src/tga.c": "int tga(int bad) { return bad; }\n",
    "src/table.c": "const int palette[] = {1, 2};\nint palette_size(int bad) { return bad; }\n",
    "src/look_up.c": "extern const int palette[];\nint look_up(int index) { return palette[index]; }\n",
    "src/in_child.c": "int in_child(int bad) { return bad; }\n",
    "src/crash.c": "int crash(int bad) {\n    return *(volatile int *)(long)bad; /* ran */\n}\n",
    "test_codec.py": """
        import os, subprocess, sys, pytest, codec
        @pytest.fixture(scope="module")
        def image(): codec.call(2)
        def test_gif(): codec.call(0)
        def test_png(): codec.call(1)
        def test_fixture_first(image): pass
        def test_fixture_again(request): request.getfixturevalue("image")
        def test_palette(): codec.call(3)
        def test_child(): subprocess.run([sys.executable, "-c", "import codec; codec.call(4)"], env={}, check=True)
        def test_crash(): codec.call(5)
        """,
    "test_other.py": "def test_imports_first(): import other\ndef test_imports_again(): import other\n",
    "test_user.py": "from test_other import test_imports_first as test_borrowed\n",
}
ALL = {name for text in FILES.values() for name in re.findall(r"(?:def|as) (test_\w+)", text)}


def git(suite, *arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    subprocess.run(["git", *identity, *arguments], cwd=suite.root, check=True, capture_output=True)


def checkout(new_suite):
    empty = new_suite()
    suite = Suite(empty.root, None, empty.env)
    for name, text in FILES.items():
        suite.write(text, name, prelude="")
    git(suite, "init")
    git(suite, "add", ".")
    git(suite, "commit", "-m", "Begin")
    return suite


def edit(suite, *names):
    for name in names:
        with (suite.root / name).open("a") as file:
            file.write("\n")


@pytest.fixture(scope="module")
def recorded(new_suite):
    suite = checkout(new_suite)
    return suite, suite.run("asan", "--sanitize-changed=HEAD", "--sanitize-report=../lines.lcov")


@pytest.fixture(scope="module", params=["gcc", "clang"])
def result(request, new_suite, recorded):
    if request.param == "gcc":
        return recorded[1]
    return checkout(new_suite).run("none", "--sanitize-coverage", "-pxdist.plugin", "-n2", CC=compiler("clang"))


@pytest.mark.parametrize("name", ["src/gif.c", "src/crash.c"])
def test_each_line_is_said_to_have_run_only_if_it_did(result, name):
    (file,) = (each for each in result.report["runs"][0]["coverage"] if each["file"] == name)
    for number, text in enumerate(FILES[name].splitlines(), 1):
        if mark := re.search(r"/\* (.*) \*/", text):
            assert number not in file["ran"] if mark[1] == "not ran" else number in file[mark[1]], (text, file)


def test_the_summary_names_what_never_ran(result):
    assert re.search(r"native coverage: \d+ of \d+ lines \(\d+%\) ran", result.output), result
    assert "files that never ran: src/table.c (1 line)" in result.output
    assert re.search(r"functions that never ran: .*unused at src/gif.c:15", result.output)


def test_the_coverage_runtime_is_not_taken_for_code_that_escaped_the_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "main.c").write_text("int plain(void);\nint main(void) { return plain(); }\n")
    (tmp_path / "plain.c").write_text("int plain(void) { return 0; }\n")
    toolchain = find_toolchain(())
    for words in (["-c", "plain.c"], ["-g", "main.c", "plain.o", *coverage.flags(toolchain)]):
        subprocess.run([*toolchain.cc, *words], cwd=tmp_path, check=True)
    assert {unit.name for unit in read_units(tmp_path / "a.out", False) if "." in unit.name} == {"main.c", "plain.c"}


def test_the_lcov_report_has_the_lines(recorded):
    record = (recorded[0].root.parent / "lines.lcov").read_text().partition("SF:src/gif.c\n")[2].partition("end_of")[0]
    assert {"DA:2,1", "DA:4,0", "FN:15,unused", "FNDA:0,unused", "FNDA:1,gif"} <= set(record.splitlines())


def test_with_no_record_everything_runs(recorded):
    assert set(recorded[1].outcomes) == ALL
    assert "all tests were run, because the history has no record" in recorded[1].output


@pytest.mark.parametrize(
    ("names", "tests"),
    [
        (["src/png.h", "src/tga.c"], {"test_png", "test_fixture_first", "test_fixture_again"}),
        (["src/table.c", "src/in_child.c"], {"test_palette", "test_child"}),
        (["other.c"], {"test_imports_first", "test_imports_again", "test_borrowed"}),
        (["test_other.py"], {"test_imports_first", "test_imports_again", "test_borrowed"}),
        (["setup.py"], ALL),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else "",
)
def test_a_change_runs_the_tests_that_it_can_affect_and_those_that_failed(recorded, names, tests):
    suite, _ = recorded
    edit(suite, *names)
    result = suite.run("asan", "--sanitize-changed=HEAD")
    git(suite, "commit", "-am", "Edit")
    assert set(result.outcomes) == tests | {"test_crash"}, result
    assert (result.report["runs"][0]["waiver"] == "narrowed") == (tests != ALL)


def test_an_unknown_revision_is_refused_before_the_build(recorded):
    result = recorded[0].run("asan", "--sanitize-changed=no-such")
    assert result.status == 4 and "no-such" in result.output and "fetch" in result.output, result
