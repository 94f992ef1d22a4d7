"""pytest's own work allocates from the shim's pool, and that hides no error."""

import pytest
from support.suites import line_of

OWNERSHIP = """
import ctypes
_owns = ctypes.PyDLL(None)["__sanitizer_get_ownership"]

def note(where):
    with open("allocators", "a") as file:
        print(where, "asan" if _owns(ctypes.c_size_t(id(thing := bytes(9)))) else "pool", file=file)
"""
CONFTEST = """
from ownership import note
note("conftest")

def pytest_runtest_setup(): note("hook")
def pytest_runtest_makereport(): note("report")
"""
TESTS = """
import atexit
from ownership import note
note("module")

@pytest.fixture(scope="session")
def fixture():
    note("set-up")
    atexit.register(note, "shutdown")
    yield
    note("teardown")

@pytest.mark.sanitize_repeat(2)
def test_call(fixture): note("call")

def test_thread():
    thread = threading.Thread(target=note, args=["thread"])
    thread.start()
    thread.join()
"""
BY_ASAN = ("conftest", "module", "hook", "set-up", "call", "teardown", "thread", "shutdown")


@pytest.mark.parametrize(
    ("tools", "options", "reports"),
    [("asan", (), "pool"), ("asan", ("-pxdist", "-n1"), "pool"), ("asan,lsan", (), "asan")],
    ids=["serial", "xdist", "leaks"],
)
def test_the_pool_serves_only_between_phases(suite, tools, options, reports):
    suite.write(OWNERSHIP, "ownership.py").write(CONFTEST, "conftest.py").write(TESTS)
    result = suite.run(tools, *options)
    assert result.totals == "2 passed", result
    noted = set((suite.root / "allocators").read_text().splitlines())
    assert noted == {f"report {reports}", *(f"{place} asan" for place in BY_ASAN)}


def test_what_collection_made_is_destroyed_at_shutdown(suite):
    suite.write("""
        class Faulty:
            def __del__(self, overflow=bugs.overflow): overflow()
        @pytest.mark.parametrize("argument", [Faulty()])
        def test_clean(argument): pass
    """)
    result = suite.run("asan")
    assert (result.status, result.not_passed, result.places()) == (
        1,
        {},
        [("heap-buffer-overflow", line_of("overflow"))],
    )


def test_the_pools_blocks_that_reach_a_test_have_red_zones(suite):
    suite.write(OWNERSHIP, "ownership.py").write("""
        import ctypes, pickle
        from ownership import _owns

        def test_made_while_pytest_was_imported():
            assert not _owns(ctypes.c_size_t(id(pickle.TRUE)))
            bugs.read_past_bytes(pickle.TRUE)

        def test_from_a_free_list(): bugs.overflow_tuple()
    """)
    result = suite.run("asan")
    assert result.places("imported") == [("heap-buffer-overflow", line_of("read_past_bytes"))], result
    assert result.places("free_list") == [("heap-buffer-overflow", line_of("overflow_tuple"))], result
