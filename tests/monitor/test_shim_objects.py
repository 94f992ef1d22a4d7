"""Every Python object comes from the tool's allocator, and goes back to it as soon as it dies."""

import sys
import sysconfig

import pytest
from support.shim_bugs import KINDS, RECYCLED, line_of
from support.suites import lines

from pytest_sanitize.instrument.compilers.toolchain import find_toolchain
from pytest_sanitize.monitor import shim
from pytest_sanitize.tools.registry import ToolSet

FREED = """
import ctypes, gc

@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", MAKERS)
def test_freed(kind):
    gc.collect()  # Resets some of the lists.
    bugs.release_and_touch(MAKERS[kind])

def test_float_freed_by_specialized_code():
    def make(): bugs.hold(number := n / 3); return number
    for _ in range(100): make() * 2.0 + 1.0
    bugs.touch()

def test_data_of_a_small_numpy_array():
    import numpy
    array = numpy.zeros(4)
    bugs.hold_address(array.__array_interface__["data"][0])
    del array
    bugs.touch()

def test_shape_of_a_numpy_array():
    import numpy
    array = numpy.zeros((2, 3))
    bugs.hold_address(ctypes.c_size_t.from_address(id(array) + object.__basicsize__ + 16).value)  # PyArray_DIMS
    del array
    numpy.ones((3, 2))
    bugs.touch()

class Pair(ctypes.Structure): _fields_ = [("x", ctypes.c_short), ("y", ctypes.c_short)]

@pytest.mark.parametrize("kind", [ctypes.c_int, ctypes.c_char * 7, Pair], ids=["number", "string", "structure"])
def test_small(kind):
    value = kind()
    bugs.store_long(ctypes.addressof(value))

def test_clean_ctypes():
    bugs.store_long(ctypes.addressof(number := ctypes.c_long()))
    assert number.value == 1 and ctypes.pointer(Pair(1, 2))[0].y == 2
    for sizes in ([8], [32], [8, 32, 16]):
        text = ctypes.create_string_buffer(b"abc")
        older = ctypes.cast(text, ctypes.c_char_p)
        for size in sizes: ctypes.resize(text, size)
        assert older.value == b"abc"
        assert ctypes.string_at(text, size) == b"abc".ljust(size, b"\\0")
    older = ctypes.pointer(number)
    with pytest.raises(ValueError): ctypes.resize(number, 1)
    older[0] = 2
    assert number.value == 2
    with pytest.raises(TypeError): ctypes.resize(b"", 8)

def test_clean_numpy():
    import numpy
    class Subclass(numpy.ndarray): pass
    for array in (numpy.array(1), numpy.array([[[]], None], object), numpy.ones((1,) * 20).view(Subclass)):
        assert array.reshape(-1).copy().size == array.size

def test_child():
    subprocess.run([sys.executable, "-I", "-c", "from pkg import _fast; _fast.release_and_touch(lambda: [1])"])

def test_clean_deep_nesting():
    for wrap in (lambda inner: [inner], lambda inner: (inner,), lambda inner: {1: inner}, type("Sub", (list,), {})):
        nest = ()
        for _ in range(100_000): nest = wrap([nest] if isinstance(wrap, type) else nest)
        del nest

def test_clean_memory_errors():
    errors = []
    for _ in range(40):
        with pytest.raises(MemoryError) as caught: bytes(1 << 46)
        errors = [errors[-1], caught.value] if errors else [caught.value]
    assert errors[0] is not errors[1]

def test_clean_asyncio():
    async def numbers():
        for number in range(300): yield await asyncio.ensure_future(asyncio.sleep(0, number))
    async def total(): return sum([number async for number in numbers()])
    assert asyncio.run(total()) == sum(range(300))
"""
OWNED = """
import ctypes, pickle
owns = ctypes.PyDLL(None)["__sanitizer_get_ownership"]

def test_imported_with_pytest(): assert owns(ctypes.c_size_t(id(pickle.TRUE))) & 1
def test_quarantined():
    addresses = {id(bytes(100 + len(sys.argv))) for _ in range(50)}
    assert len(addresses) == 50  # Blocks are reused only while pytest is imported.
def test_freed(): bugs.release_and_touch(lambda: {"key": 1})
"""


@pytest.fixture(scope="module")
def freed(new_shim_suite):
    return new_shim_suite().write(RECYCLED + FREED).run("asan")


@pytest.mark.parametrize(
    "name",
    [*(f"[{kind}]" for kind in KINDS), "specialized_code", "small_numpy_array", "shape_of_a_numpy_array", "test_child"],
)
def test_a_use_after_free_is_seen_whatever_the_type(freed, name):
    assert freed.places(name) == [("heap-use-after-free", line_of("touch"))], freed


@pytest.mark.parametrize("name", ["[number]", "[string]", "[structure]"])
def test_an_overflow_of_a_small_ctypes_value_is_seen(freed, name):
    assert freed.places(name) == [("heap-buffer-overflow", line_of("store_long"))], freed


def test_the_line_that_released_the_object_is_shown(freed):
    (finding,) = freed.findings("[list]")
    assert line_of("released") in lines(finding, "freed"), freed


def test_correct_code_still_passes(freed):
    assert [outcome for name, outcome in freed.outcomes.items() if "clean" in name] == ["passed"] * 5, freed


@pytest.mark.parametrize("options", [["--sanitize-isolation=spawn"], ["--sanitize-isolation=none"], ["-pxdist", "-n1"]])
def test_the_same_holds_for_every_kind_of_worker(new_shim_suite, options):
    result = new_shim_suite().write(OWNED).run("asan", *options)
    assert result.not_passed == {"test_freed": "failed"}, result
    assert result.places() == [("heap-use-after-free", line_of("touch"))]


def test_what_collection_made_is_destroyed_at_shutdown(new_shim_suite):
    suite = new_shim_suite().write("""
        class Faulty:
            def __del__(self, overflow=bugs.overflow): overflow()
        @pytest.mark.parametrize("argument", [Faulty()])
        def test_clean(argument): pass
    """)
    result = suite.run("asan")
    assert (result.status, result.not_passed) == (1, {}), result
    assert result.places() == [("heap-buffer-overflow", line_of("overflow"))]


def test_a_run_is_warned_of_objects_that_its_tools_cannot_see(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    toolchain, asan = find_toolchain(()), ToolSet(["asan"])
    assert shim.limits(asan, toolchain) == shim.limits(ToolSet(["ubsan"]), None) == []
    assert "no C compiler" in shim.limits(asan, None)[0]
    monkeypatch.setattr(shim, "_NEWEST_KNOWN", (3, sys.version_info[1] - 1))
    assert "newer than the plugin" in shim.limits(asan, toolchain)[0]
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert "python3-dev" in shim.limits(asan, toolchain)[0]
    (tmp_path / "internal").mkdir()
    assert "does not compile" in shim.limits(asan, toolchain)[0]
    monkeypatch.setattr(shim, "FREE_THREADED", True)
    assert "mimalloc" in shim.limits(asan, toolchain)[0]


def test_a_damaged_shim_is_built_again_and_a_whole_one_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    toolchain = find_toolchain(())
    library = shim.build_shim(toolchain)
    whole, inode = library.read_bytes(), library.stat().st_ino
    assert shim.build_shim(toolchain).stat().st_ino == inode
    for damaged in (whole[:3000], whole[:3000] + bytes(1000) + whole[4000:]):
        library.write_bytes(damaged)
        assert shim.build_shim(toolchain).read_bytes() == whole
