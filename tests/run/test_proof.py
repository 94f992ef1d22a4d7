"""Which code a run loads, and that it passes only with proof."""

import shutil
import subprocess
import sysconfig

import pytest
from support.projects import Checkout
from support.suites import PROJECT, Suite, line_of

STALE = f"pkg/_fast{sysconfig.get_config_var('EXT_SUFFIX')}"
CRASH = "def test_crash(): bugs.overflow()"
CAUGHT = [("heap-buffer-overflow", line_of("overflow"))]


@pytest.fixture
def checkout(suite):
    """A suite inside the project, beside a plain build made in place."""
    Checkout.of(suite.root.parent, PROJECT, suite.root.name)
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["cc", "-shared", "-fPIC", "-w", include, "src/fast.c", "-o", STALE], cwd=suite.root, check=True)
    return Suite(suite.root, None, suite.env)


def test_a_stale_binary_is_passed_over_and_python_code_comes_from_the_checkout(checkout):
    checkout.write(CRASH + "\ndef test_origin():\n    import pkg\n    assert pkg.__file__.startswith(os.getcwd())")
    result = checkout.run("asan")
    assert (result.not_passed, result.places()) == ({"test_crash": "failed"}, CAUGHT), result
    assert result.findings()[0]["location"]["file"] == "src/fast.c"


def test_a_plain_copy_loaded_by_path_is_no_pass_however_narrow_the_run(checkout):
    checkout.write(f"import ctypes\ndef test_one(): ctypes.CDLL(os.path.abspath({STALE!r}))")
    result = checkout.run("asan", "-k", "one")
    assert result.status == 4
    assert "is not instrumented" in result.output


def test_a_suite_that_loads_nothing_is_no_pass_unless_the_user_narrowed_it(suite):
    suite.write("def test_one(): pass", "tests/test_it.py", prelude="")
    result = suite.run("asan", "tests")
    assert (result.status, result.totals) == (4, "1 passed")
    result = suite.run("asan", "tests/test_it.py")
    assert result.status == 0
    assert "warning: no test loaded" in result.output
    suite.write("[pytest]\naddopts = -m 'not slow' tests/test_it.py", "pytest.ini")
    assert suite.run("asan", "-Wmodule").status == 4


def test_a_child_that_loads_the_code_is_proof(suite):
    code = (
        "import subprocess, sys\ndef test_one(): subprocess.run([sys.executable, '-c', 'import pkg._fast'], check=True)"
    )
    assert suite.write(code, prelude="").run("asan").status == 0


def test_pyargs_tests_in_the_wheel_have_ids_by_package(checkout):
    for name in ("one", "two"):
        checkout.write(CRASH, f"pkg/{name}/test_same.py").write("", f"pkg/{name}/__init__.py", prelude="")
    elsewhere = Suite(checkout.root.with_name("elsewhere"), checkout.root, checkout.env).write("[pytest]", "pytest.ini")
    result = elsewhere.run("asan", "--sanitize-import=wheel", "--pyargs", "pkg.one", "pkg.two.test_same")
    ids = [test["nodeid"] for test in result.report["tests"]]
    assert ids == ["pkg/one/test_same.py::test_crash", "pkg/two/test_same.py::test_crash"], result
    assert "--pyargs pkg.one.test_same::test_crash" in result.output


def test_a_library_that_ctypes_opens_is_the_instrumented_one(checkout):
    back_end = (checkout.root / "backend.py").read_text()
    renamed = back_end.replace('"pkg/_fast" + sysconfig.get_config_var("EXT_SUFFIX")', '"pkg/libplain.so"')
    (checkout.root / "backend.py").write_text(renamed)
    (checkout.root / "src/fast.c").write_text("int table[2];\nint look_up(int index) { return table[index]; }\n")
    shutil.move(checkout.root / STALE, checkout.root / "pkg/libplain.so")
    test = "import ctypes, pkg\ndef test_one(): ctypes.CDLL(pkg.__path__[0] + '/libplain.so').look_up(2)"
    result = checkout.write(test, prelude="").run("asan")
    assert result.places() == [("global-buffer-overflow", 2)], result
