"""Every kind of project ends up instrumented, whatever it does to prevent that."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest
from support.projects import BACK_END, OVERFLOW_LINE, PLAIN, SOURCES, Checkout, answer, compiler, run, setup_script

from pytest_sanitize.instrument.products import BinaryKind
from pytest_sanitize.model import ToolName

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
HOSTILE = setup_script(
    "extra_compile_args='-O3 -g0 -flto -fwrapv -fno-strict-overflow -D_FORTIFY_SOURCE=2 -Werror"
    " -Werror=unused-parameter"
    " -fsanitize-undefined-trap-on-error -fno-sanitize-recover=all -fno-sanitize=all'.split(),"
    "extra_link_args='-flto -s -Wl,--strip-all,--no-undefined -Wl,-z,defs'.split()",
    before="import os; os.environ['CFLAGS'] = '-O3'",
)


def pyproject(back_end):
    return f'[build-system]\nrequires = []\nbuild-backend = "{back_end}"\n[project]\nname = "pkg"\nversion = "1"\n'


def assert_overflow_is_reported(built, root):
    report = run(built, "fast.overflow(4)").stderr
    assert "heap-buffer-overflow" in report
    offset = re.search(r"_fast[^/]*\.so\+(0x\w+)", report)[1]
    place = subprocess.check_output(["addr2line", "-e", built.binaries[0].path, offset], text=True)
    assert os.path.normpath(place.strip()) == f"{root}/src/fast.c:{OVERFLOW_LINE}"


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_a_project_s_own_flags_hide_nothing(tmp_path, monkeypatch, family):
    monkeypatch.setenv("CC", compiler(family))
    checkout = Checkout.of(tmp_path, {**SOURCES, "setup.py": HOSTILE})
    before = checkout.contents()

    built = checkout.prepare("asan,ubsan")

    (binary,) = built.binaries
    assert (binary.module, binary.kind, binary.tools) == (
        "pkg._fast",
        BinaryKind.MODULE,
        (ToolName.ASAN, ToolName.UBSAN),
    )
    assert built.toolchain.family == family
    assert_overflow_is_reported(built, checkout.root)
    survivor = run(built, "fast.add(1); print('went on')")
    assert "signed integer overflow" in survivor.stderr
    assert survivor.stdout == "went on\n"
    assert checkout.contents() == before


def test_stale_build_products_are_not_reused_and_paths_may_have_spaces_and_accents(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "mon caché"))
    checkout = Checkout.of(tmp_path, {**SOURCES, "setup.py": setup_script()}, name="l'été à Zürich")
    python = sysconfig.get_path("scripts") + "/python"
    subprocess.run([python, "setup.py", "build", "build_ext", "-i"], cwd=checkout.root, check=True, capture_output=True)
    assert (checkout.root / f"pkg/_fast{SUFFIX}").exists()

    assert_overflow_is_reported(checkout.prepare(), checkout.root)

    checkout.write({"src/answer.h": "#define ANSWER 43\n"})
    assert answer(checkout.prepare()) == 43


def assert_python_edit_needs_no_build(checkout):
    checkout.write({"pkg/__init__.py": "EDITED = True"})
    product = checkout.product()
    assert (product.state, (product.site / "pkg/__init__.py").read_text()) == ("cached", "EDITED = True")


def test_scikit_build_core_cannot_strip_or_optimise(tmp_path):
    cmake = """cmake_minimum_required(VERSION 3.18)
project(pkg C)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
python_add_library(_fast MODULE src/fast.c WITH_SOABI)
install(TARGETS _fast DESTINATION pkg)
"""
    files = {**SOURCES, "CMakeLists.txt": cmake, "pyproject.toml": pyproject("scikit_build_core.build")}
    checkout = Checkout.of(tmp_path, files)
    assert_overflow_is_reported(checkout.prepare(), checkout.root)
    assert_python_edit_needs_no_build(checkout)

    checkout.write({"src/answer.h": '#include "../../value.h"\n', "../value.h": "#define ANSWER 43\n"})
    assert answer(checkout.prepare()) == 43
    checkout.write({"../value.h": "#define ANSWER 44\n"})
    os.utime(tmp_path / "value.h", (1e9, 1e9))  # As from an archive: ninja would see nothing to do.
    assert answer(checkout.prepare()) == 44


def test_meson_python_builds_with_clang_and_its_probes_tell_the_truth(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler("clang"))
    meson = """project('pkg', 'c', default_options: ['werror=true', 'b_lto=true', 'strip=true'])
assert(not meson.get_compiler('c').has_argument('-Wno-such-warning-exists'))
py = import('python').find_installation(pure: false)
py.extension_module('_fast', 'src/fast.c', subdir: 'pkg', install: true)
py.install_sources('pkg/__init__.py', subdir: 'pkg')
"""
    checkout = Checkout.of(tmp_path, {**SOURCES, "meson.build": meson, "pyproject.toml": pyproject("mesonpy")})
    assert_overflow_is_reported(checkout.prepare(), checkout.root)
    assert_python_edit_needs_no_build(checkout)

    checkout.write({"src/answer.h": "#define ANSWER 43\n"})
    assert answer(checkout.prepare()) == 43


def test_cython_s_output_is_made_afresh_and_kept_for_each_build(tmp_path):
    script = "from setuptools import setup\nfrom Cython.Build import cythonize\n"
    script += "setup(name='pkg', packages=['pkg'], ext_modules=cythonize('pkg/_fast.pyx'))\n"
    files = {"pkg/__init__.py": "", "setup.py": script, "pkg/_fast.pyx": "def answer():\n    return 4242\n"}
    checkout = Checkout.of(tmp_path, {**files, "pkg/_fast.c": "/* Generated by Cython 0.29 */\n#error stale\n"})
    first = checkout.prepare()
    checkout.write({"pkg/_fast.pyx": "def answer():\n    return 4343\n"})
    second = checkout.prepare()

    assert (answer(first), answer(second)) == (4242, 4343)
    assert "return 4242" in (first.products[0].mirrors[0] / "pkg/_fast.c").read_text()


def test_cffi_needs_no_c_file_and_follows_its_build_script(tmp_path):
    builder = "import cffi\nffi = cffi.FFI()\nffi.cdef('int answer(void);')\n"
    builder += "ffi.set_source('pkg._fast', 'int answer(void) { return %d; }')\n"
    script = "from setuptools import setup\nsetup(name='pkg', packages=['pkg'], cffi_modules=['pkg/make.py:ffi'])\n"
    checkout = Checkout.of(tmp_path, {"pkg/__init__.py": "", "setup.py": script})
    for value in (1, 2):
        checkout.write({"pkg/make.py": builder % value})
        built = checkout.prepare()
        assert built.binaries[0].tools == (ToolName.ASAN,)
        assert run(built, "print(fast.lib.answer())").stdout == f"{value}\n"


def test_a_compile_error_is_shown_with_the_log_s_path(tmp_path):
    checkout = Checkout.of(tmp_path, {**PLAIN, "src/answer.h": "#define ANSWER undeclared_thing\n"})
    cause = checkout.refusal().cause

    assert "undeclared_thing" in cause
    assert "Traceback" not in cause
    with open(cause.rpartition("full log: ")[2]) as log:
        assert "undeclared_thing" in log.read()


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [("#error no such luck\n", "", "no such luck"), ("#define ANSWER 1\n", ", libraries=['absent']", "-labsent")],
    ids=["compile", "link"],
)
def test_an_optional_extension_that_fails_is_an_error(tmp_path, header, options, message):
    files = {**SOURCES, "setup.py": setup_script("optional=True" + options), "src/answer.h": header}
    cause = Checkout.of(tmp_path, files).refusal().cause

    assert "went on without it" in cause
    assert message in cause


def test_an_ignored_failure_in_a_file_that_defines_no_module_is_an_error(tmp_path):
    back_end = BACK_END.replace("objects = []", "objects = []; os.system('cc -c lib/hash.c')")
    checkout = Checkout.of(tmp_path, {**PLAIN, "backend.py": back_end, "lib/hash.c": "#error no such luck\n"})
    assert "lib/hash.c:1:2: error" in checkout.refusal().cause


def test_an_optional_extension_that_fails_outside_the_compiler_is_an_error(tmp_path):
    command = """
from setuptools.command.build_ext import build_ext
build_ext.build_extension = lambda self, extension: self.spawn(["gfortran", "absent.f90"])
"""
    checkout = Checkout.of(tmp_path, {**SOURCES, "setup.py": setup_script("optional=True", before=command)})
    assert "pkg._fast failed to build, and the build of pkg went on without it" in checkout.refusal().cause


def test_probes_may_fail_and_keep_their_werror(tmp_path):
    probes = """
import tempfile
with tempfile.NamedTemporaryFile("w", suffix=".c") as probe:
    probe.write("int f(void) { int unused; return 0; }"); probe.flush()
    assert subprocess.run(["cc", "-Wall", "-Werror", "-c", probe.name, "-o", "probe.o"]).returncode
assert subprocess.run(["cc", "-c", "config/absent.c", "-o", "probe.o"]).returncode
"""
    files = {
        **PLAIN,
        "backend.py": PLAIN["backend.py"] + probes,
        "config/absent.c": "#include <absent.h>\nint main() {}",
    }
    assert answer(Checkout.of(tmp_path, files).prepare()) == 42


def test_a_module_that_is_shipped_prebuilt_is_refused(tmp_path):
    checkout = Checkout.of(tmp_path, {**PLAIN, "pkg/vendor/other.c": "void PyInit_other(void) {}"})
    subprocess.run(["cc", "-shared", "other.c", "-o", "other.so"], cwd=checkout.root / "pkg/vendor", check=True)
    assert "pkg ships the extension module pkg/vendor/other.so prebuilt" in checkout.refusal().cause


def test_a_build_that_goes_around_the_wrapper_is_refused(tmp_path):
    files = {**PLAIN, "backend.py": PLAIN["backend.py"].replace('"cc", *flags', f"{compiler('gcc')!r}, *flags")}
    assert "without asan" in Checkout.of(tmp_path, files).refusal().cause


def test_config_settings_apply_and_assertions_stay_on_unless_the_user_s_flags_say_otherwise(tmp_path):
    header = "#ifdef NDEBUG\n#define ANSWER 0\n#else\n#define ANSWER SETTING\n#endif\n"
    checkout = Checkout.of(tmp_path, {**PLAIN, "src/answer.h": header})

    assert answer(checkout.prepare("ubsan", config_settings=("flags=-DNDEBUG -DSETTING=7",))) == 7
    exempt = checkout.prepare("ubsan", flags=("-DNDEBUG", "-fno-sanitize=signed-integer-overflow"))
    assert answer(exempt) == 0
    assert run(exempt, "fast.add(1)").stderr == ""
    assert "-fno-sanitize=signed-integer-overflow, which can hide defects" in exempt.notes[0]
    assert "switches ubsan off" in checkout.refusal("asan,ubsan", flags=("-fno-sanitize=undefined",)).cause


def test_a_function_that_exists_only_when_inlined_still_loads(tmp_path):
    header = "inline int twice(int n) { return 2 * n; }\n#define ANSWER twice(21)\n"
    built = Checkout.of(tmp_path, {**PLAIN, "src/answer.h": header}).prepare()

    assert answer(built) == 42
    assert "twice is `inline` without `static`" in built.notes[0]
    assert "heap-buffer-overflow" in run(built, "fast.overflow(4)").stderr


@pytest.mark.parametrize(
    ("header", "flags", "note"),
    [
        (
            'static inline int get(int n) { __asm__("" : : "i"(n)); return n; }\n#define ANSWER get(42)',
            "",
            "with -O2, which can hide defects, because fast.c does not compile at -O0",
        ),
        (
            "static int get(void) { assert(long_gone); return 42; }\n#define ANSWER get()",
            "-DNDEBUG",
            "with -DNDEBUG, which can hide defects, because fast.c does not compile with assertions",
        ),
    ],
    ids=["optimiser", "assertion"],
)
def test_code_that_compiles_only_for_release_is_built_so_until_it_is_fixed(tmp_path, header, flags, note):
    checkout = Checkout.of(tmp_path, {**PLAIN, "src/answer.h": header, "flags.txt": flags})
    built = checkout.prepare()
    assert (answer(built), built.notes) == (42, (f"warning: pkg is built {note}",))
    assert "heap-buffer-overflow" in run(built, "fast.overflow(4)").stderr

    checkout.write({"src/answer.h": "#define ANSWER 43\n"})
    assert checkout.prepare().notes == ()


def test_a_static_member_with_no_definition_still_loads(tmp_path):
    source = "struct Limits { static const int most = 42; };\nstatic int same(const int &n) { return n; }\n"
    source += 'extern "C" int most(void) { return same(Limits::most); }\n'
    files = {"src/limits.cpp": source, "src/answer.h": "int most(void);\n#define ANSWER most()\n"}
    built = Checkout.of(tmp_path, {**PLAIN, **files, "backend.py": BACK_END.replace("*.c", "*.c*")}).prepare()

    assert answer(built) == 42
    assert "the static member most has no definition" in built.notes[0]


def test_cython_s_output_that_the_build_cannot_renew_must_match_its_source(tmp_path):
    pyx = "def answer():\n    # é */\n\n    return 4242\n"
    script = setup_script().replace("src/fast.c", "pkg/_fast.c")
    checkout = Checkout.of(tmp_path, {"pkg/__init__.py": "", "pkg/_fast.pyx": pyx, "setup.py": script})
    subprocess.run([sys.executable, "-m", "cython", "-3", "pkg/_fast.pyx"], cwd=checkout.root, check=True)
    assert answer(checkout.prepare()) == 4242

    checkout.write({"pkg/_fast.pyx": pyx.replace("4242", "4343")})
    assert "pkg/_fast.pyx:4 was edited after Cython wrote pkg/_fast.c" in checkout.refusal().cause


@pytest.mark.parametrize(
    ("tools", "compiled", "preloaded"),
    [("none", (), []), ("valgrind", (), []), ("lsan", (), ["libasan"]), ("tsan", (ToolName.TSAN,), ["libtsan"])],
)
def test_each_tool_gets_its_build_and_runtime(tmp_path, tools, compiled, preloaded):
    built = Checkout.of(tmp_path).prepare(tools)

    assert built.binaries[0].tools == compiled
    assert [path.name.partition(".")[0] for path in built.preload] == preloaded + ["libstdc++"] * len(preloaded)
    assert built.notes == ()
    assert answer(built) == 42


@pytest.mark.parametrize("tools", ["ubsan", "ubsan,lsan", "tsan,ubsan"])
def test_clang_modules_get_exactly_one_runtime(tmp_path, monkeypatch, tools):
    monkeypatch.setenv("CC", compiler("clang"))
    built = Checkout.of(tmp_path).prepare(tools)
    done = run(built, "fast.add(1); print(*{l.split()[-1] for l in open('/proc/self/maps') if 'clang_rt' in l})")

    assert "signed integer overflow" in done.stderr
    assert done.stdout.split() == [str(built.preload[0])]


def test_msan_is_refused_for_an_extension(tmp_path):
    assert "CPython included" in Checkout.of(tmp_path, PLAIN).refusal("msan").cause


def test_missing_build_requirements_are_named_without_isolation(tmp_path):
    settings = '[build-system]\nrequires = ["absent-back-end"]\nbuild-backend = "absent_back_end"\n'
    assert "install absent-back-end" in Checkout.of(tmp_path, {**SOURCES, "pyproject.toml": settings}).refusal().remedy
