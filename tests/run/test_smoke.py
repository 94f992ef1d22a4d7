"""The main job, in few runs. CI also runs this file on other versions of Python and pytest."""

import xml.etree.ElementTree as ElementTree

import pytest
from support.suites import line_of, lines

SUITE = '''
def test_before():
    bugs.fine()

def test_use_after_free():
    print("said before the crash")
    bugs.use_after_free()

def test_python_object():
    bugs.read_past_bytes(bytes(range(40)))

@pytest.fixture
def bad_setup():
    bugs.overflow()

@pytest.fixture
def bad_teardown():
    yield
    bugs.overflow()

def test_setup(bad_setup):
    pass

def test_teardown(bad_teardown):
    pass

class TestCase(unittest.TestCase):
    def test_unittest(self):
        bugs.overflow()

def documented():
    """
    >>> bugs.segv()
    """

def test_thread():
    thread = threading.Thread(target=bugs.overflow)
    thread.start()
    thread.join()

@pytest.mark.parametrize("number", [1, 0, 2, 3])
def test_add(number):
    bugs.add(number)

@pytest.mark.xfail
def test_marked_xfail():
    bugs.overflow()

def test_printed_report():
    print("==1==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x1", file=sys.stderr)

def test_assertion():
    assert bugs.fine() == 1

def test_after():
    assert os.environ["PYTEST_SANITIZE"] == "asan,ubsan"
    assert "LD_PRELOAD" not in os.environ
'''


@pytest.fixture(scope="module")
def suite(new_suite):
    return new_suite().write(SUITE)


@pytest.fixture(scope="module")
def result(suite):
    return suite.run("asan,ubsan", "--doctest-modules", "--junitxml=junit.xml", "--sanitize-reruns=1")


def test_exactly_the_guilty_tests_fail(result):
    failed = ["test_use_after_free", "test_python_object", "test_unittest", "test_it.documented", "test_thread"]
    failed += ["test_add[1]", "test_add[2]", "test_add[3]", "test_marked_xfail", "test_assertion"]
    assert result.not_passed == {**dict.fromkeys(failed, "failed"), "test_setup": "error", "test_teardown": "failed"}
    assert result.status == 1


def test_a_finding_has_its_line_and_stacks(result):
    (finding,) = result.findings("test_use_after_free")
    assert (finding["kind"], finding["location"]["line"]) == ("heap-use-after-free", line_of("use_after_free"))
    assert line_of("freed") in lines(finding, "freed")
    assert line_of("allocated") in lines(finding, "allocated")
    (python,) = (stack for stack in finding["stacks"] if stack["role"] == "python")
    assert (python["frames"][0]["file"], python["frames"][0]["function"]) == ("test_it.py", "test_use_after_free")


def test_a_read_past_a_python_object_is_seen(result):
    assert result.places("test_python_object") == [("heap-buffer-overflow", line_of("read_past_bytes"))]


def test_one_defect_is_one_finding_and_is_printed_once(result):
    (finding,) = result.findings("test_add[2]")
    assert (finding["kind"], len(finding["tests"])) == ("signed-integer-overflow", 3)
    assert result.output.count("return PyLong_FromLong(INT_MAX + number);") == 1


def test_output_survives_the_crash(result):
    assert "said before the crash" in result.output


def test_a_rerun_gives_the_verdict_and_counts_once(result):
    test = result.test("test_use_after_free")
    assert (test["verdict"], test["runs"], test["failures"]) == ("broken", 2, 2)
    assert result.totals == "11 failed, 4 passed, 1 error"


def test_pytests_own_junit_has_the_line(suite, result):
    cases = {case.get("name"): case for case in ElementTree.parse(suite.root / "junit.xml").iter("testcase")}
    assert f"fast.c:{line_of('add')}" in cases["test_add[3]"].find("failure").get("message")
    assert len(cases) == len(result.report["tests"])


def test_the_report_has_proof(result):
    (binary,) = result.report["runs"][0]["binaries"]
    assert (binary["instrumented"], binary["loaded"]) == (["asan", "ubsan"], True)


def test_an_object_released_too_early_is_located_though_python_makes_the_access(new_suite):
    suite = new_suite().write(
        "def test_one(): repr(bugs.release_twice())\ndef test_two(): str(bugs.release_twice()) + 'x'"
    )
    result = suite.run("asan,ubsan", "--sanitize-reruns=1")
    assert result.places() == [("heap-use-after-free", line_of("released"))], result
    assert line_of("made") in lines(result.findings()[0], "allocated")


def test_leaks_are_found_on_this_interpreter(new_suite):
    suite = new_suite().write("""
        def test_list(): bugs.leak_list()
        def test_clean(): bugs.grow_cache(object())
        def test_argument(): bugs.leak_argument({"a": time.time()})
    """)
    result = suite.run("lsan")
    assert result.not_passed == {"test_list": "failed", "test_argument": "failed"}, result
    assert result.places("test_list") == [("memory-leak", line_of("leak_list"))]
