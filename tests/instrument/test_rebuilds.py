"""What rebuilds and what does not, and that no build is stale, torn, or changed while in use."""

import os
import pickle
import py_compile
import subprocess
from pathlib import Path

import pytest
from support.projects import BACK_END, PLAIN, Checkout, answer, compiler, prepare_command

from pytest_sanitize.instrument.backends.records import load_record
from pytest_sanitize.instrument.sources.mirror import Mirror
from pytest_sanitize.model import BuildMode


@pytest.fixture
def checkout(tmp_path):
    extra = {"tests/test_a.py": "", "tests/data.json": "1", "notes.txt": "", "flags.txt": "", "pkg/test_inside.py": "1"}
    return Checkout.of(tmp_path, {**PLAIN, **extra})


def test_tests_and_what_they_write_rebuild_nothing(checkout):
    first = checkout.product()
    written = [
        "tests/test_a.py",
        "tests/test_new.py",
        "tests/data.json",
        "tests/support.py",
        "conftest.py",
        "notes.txt",
    ]
    checkout.write(dict.fromkeys([*written, "report.json", "junit.xml", ".coverage", "out/result.csv"], "# changed"))
    (checkout.root / "src/fast.c").touch()
    checkout.said.clear()

    second = checkout.product()

    assert (first.state, second.state) == ("built", "cached")
    assert (second.binaries, second.digest) == (first.binaries, first.digest)
    assert checkout.said == []


def test_equal_sources_have_one_digest_in_any_checkout(tmp_path):
    one, other = (Checkout.of(tmp_path, name=name).product() for name in ("one", "other"))
    assert one.digest == other.digest
    assert one.site != other.site


def test_an_edited_header_rebuilds_even_with_its_old_size_and_time(checkout):
    first = checkout.prepare()
    header = checkout.root / "src/answer.h"
    old = header.stat()
    header.write_text("#define ANSWER 43\n")
    os.utime(header, ns=(old.st_atime_ns, old.st_mtime_ns))
    second = checkout.prepare()

    assert (answer(first), answer(second)) == (42, 43)
    assert first.products[0].digest != second.products[0].digest
    header.write_text("#define ANSWER 42\n")
    assert checkout.product().binaries == first.binaries


@pytest.mark.parametrize("access_times", [True, False])
def test_any_file_that_the_build_read_rebuilds(checkout, monkeypatch, access_times):
    if not access_times:
        monkeypatch.setattr(Mirror, "files_read", lambda self, names: None)
    checkout.write({"src/answer.h": "", "flags.txt": "-DANSWER=1"})
    checkout.prepare()
    checkout.write({"flags.txt": "-DANSWER=2"})
    assert answer(checkout.prepare()) == 2


def test_the_debug_log_says_why_a_build_ran_and_keeps_other_variables_out(checkout, tmp_path):
    checkout.prepare()
    checkout.write({"src/answer.h": "#define ANSWER 43\n"})
    command = prepare_command(checkout.root)
    start = f"import pathlib, pytest_sanitize.system.debug_log as log; log.start(pathlib.Path({str(tmp_path)!r}), 'a')"
    subprocess.run([*command[:-1], start + command[-1]], env=os.environ | {"TOKEN": "secret"}, check=True)

    text = next(tmp_path.glob("a-*.log")).read_text()
    for part in ("cache miss", "src/answer.h changed", "build_wheel", "'CC': ", "-fsanitize=address", "status 0"):
        assert part in text
    assert "secret" not in text


def test_a_variable_that_the_build_script_names_rebuilds(checkout, monkeypatch):
    checkout.write({"src/answer.h": ""})
    for value in (1, 2):
        monkeypatch.setenv("PKG_FLAGS", f"-DANSWER={value}")
        assert answer(checkout.prepare()) == value
    monkeypatch.setenv("SOME_JOB_ID", "17")
    assert checkout.product().state == "cached"


def test_a_header_beside_the_project_is_found_and_followed(checkout):
    checkout.write({"src/answer.h": '#include "../../shared/value.h"\n'})
    for value in (1, 2):
        checkout.write({"../shared/value.h": f"#define ANSWER {value}\n"})
        assert answer(checkout.prepare()) == value
    assert checkout.product().state == "cached"


def test_a_source_beside_the_project_that_no_compiler_opens_is_followed(checkout):
    generator = "open('src/answer.h', 'w').write(open(os.path.join(os.pardir, 'shared', 'answer.in')).read())\n"
    probe = "os.system('cd $TMPDIR && touch probe.c && cc -c probe.c')\n"
    checkout.write({"backend.py": BACK_END + generator + probe, "../unrelated/other.c": ""})
    for value in (1, 2):
        checkout.write({"../shared/answer.in": f"#define ANSWER {value}\n"})
        assert answer(checkout.prepare()) == value
    checkout.write({"../unrelated/other.c": "int other;"})
    assert checkout.product().state == "cached"


def test_files_that_the_build_reaches_by_an_absolute_path_are_followed(checkout, tmp_path):
    names = ["answer.in", "module.py", "an argument", "in_shell", "in_makefile", "in_ninja", "copied.py"]
    names += ["joined", "in_cwd", "table.db"]
    far = Checkout.of(tmp_path, dict.fromkeys([*names, "unused"], ""), name="far")
    py_compile.compile(far.root / "module.py")
    script = f"""
import shutil, sqlite3, sys
far = {str(far.root)!r}
open("src/answer.h", "w").write(open(far + "/answer.in").read())
sys.path.append(far); import module
subprocess.run(["cat", far + "/an argument"]), os.system(f"cat <{{far}}/in_shell; make")
open("build.ninja", "w").write(f"build out: generate {{far}}/in_ninja")
shutil.copy(far + "/copied.py", "pkg"), sqlite3.connect(far + "/table.db")
subprocess.run(["sed", "-f" + far + "/joined", "in_cwd"], cwd=far, check=True)
open(far + "/log", "a").close(), open(far + "/log").close(), open("/proc/uptime").close()
"""
    checkout.write({"backend.py": BACK_END + script, "Makefile": f"all:\n\tcat {far.root}/in_makefile\n"})
    for value in (1, 2):
        far.write({"answer.in": f"#define ANSWER {value}\n"})
        assert answer(checkout.prepare()) == value

    product = checkout.product()
    followed = {path for path in load_record(product.site.parent).outside if path.startswith(str(tmp_path))}
    assert (product.state, followed) == ("cached", {str(far.root / name) for name in names})


def test_a_new_header_that_hides_another_rebuilds(checkout):
    (checkout.root / "src/answer.h").unlink()
    checkout.write({"include/answer.h": "#define ANSWER 1\n"})
    assert answer(checkout.prepare()) == 1
    checkout.write({"src/answer.h": "#define ANSWER 2\n"})
    assert answer(checkout.prepare()) == 2


def test_a_header_in_a_system_folder_rebuilds_under_mmd(checkout):
    checkout.write({"src/answer.h": "#include <value.h>\n", "flags.txt": "-MMD -isystem vendor"})
    for value in (1, 2):
        checkout.write({"vendor/value.h": f"#define ANSWER {value}\n"})
        assert answer(checkout.prepare()) == value


def test_a_new_file_that_a_generator_globs_rebuilds(checkout):
    generator = "open('include/answer.h', 'w').write('#define ANSWER %d' % sum(map(int, map(read, glob.glob(PARTS)))))"
    script = f"{BACK_END}PARTS, read = 'include/*.part', lambda name: open(name).read()\n{generator}\n"
    (checkout.root / "src/answer.h").unlink()
    checkout.write({"backend.py": script, "include/a.part": "1"})
    assert answer(checkout.prepare()) == 1
    checkout.write({"include/b.part": "2"})
    assert answer(checkout.prepare()) == 3


def test_a_build_script_among_the_tests_rebuilds(checkout):
    checkout.write({"src/answer.h": "", "backend.py": BACK_END + "exec(open('tests/flags.py').read())\n"})
    checkout.write({"pyproject.toml": PLAIN["pyproject.toml"] + "[tool.backend]\nscript = 'tests/flags.py'\n"})
    for value in (1, 2):
        checkout.write({"tests/flags.py": f"os.environ['PKG_FLAGS'] = '-DANSWER={value}'"})
        assert answer(checkout.prepare()) == value


LINKING = {
    "backend.py": BACK_END.replace('"-shared", *objects', '"-shared", *objects, "-L", "../core", "-lcore"'),
    "src/answer.h": "int core(void);\n#define ANSWER core()\n",
    "../core/Makefile": "CFLAGS = -fPIC\nlibcore.a: core.o\n\t$(AR) rcs $@ $^\ncore.o: core.c\n",
    "../core/core.c": '#include "core.h"\nint core(void) { return VALUE; }\n',
}


def test_a_library_built_by_hand_is_followed_and_said_to_be_plain(checkout):
    checkout.write(LINKING)
    for value in (1, 2):
        checkout.write({"../core/core.h": f"#define VALUE {value}\n"})
        subprocess.run(["make", "-sBC", checkout.root / "../core"], check=True)
        built = checkout.prepare()
        assert answer(built) == value
    assert built.notes[:1] == ("warning: pkg links uninstrumented code: ../core/libcore.a",)


def test_a_thin_archive_is_judged_by_its_members(checkout):
    checkout.write({**LINKING, "../core/core.h": "#define VALUE 1\n"})
    for flags, plain in (("-fPIC", True), ("-fPIC -fsanitize=address", False)):
        subprocess.run(["make", "-sBC", checkout.root / "../core", "AR=ar --thin", f"CFLAGS={flags}"], check=True)
        assert any("libcore.a" in note for note in checkout.prepare().notes) == plain


def test_a_header_inside_a_precompiled_one_rebuilds(checkout):
    precompile = "subprocess.run('cc -fPIC -c src/first.h -o src/first.h.gch'.split(), check=True)\n"
    checkout.write({"backend.py": BACK_END + precompile, "src/first.h": '#include "value.h"\n'})
    checkout.write({"src/answer.h": "int value(void);\n#define ANSWER value()\n"})
    checkout.write({"src/value.c": '#include "first.h"\nint value(void) { return VALUE; }\n'})
    for value in (1, 2):
        checkout.write({"src/value.h": f"#define VALUE {value}\n"})
        assert answer(checkout.prepare()) == value


def test_make_beside_the_project_neither_reuses_nor_changes_the_user_s_objects(checkout):
    make = "subprocess.run(['make', '-C', '../core'], check=True)\n"
    checkout.write({**LINKING, "build.py": make, "../core/core.h": "#define VALUE 1\n"})
    checkout.write({"backend.py": LINKING["backend.py"] + "exec(open('build.py').read())\n"})
    core = Checkout(checkout.root.with_name("core"))
    subprocess.run(["make", "-sC", core.root], check=True)
    for value in (2, 3):
        core.write({"core.h": f"#define VALUE {value}\n"})
        before = core.contents()
        built = checkout.prepare()
        assert (answer(built), built.notes, core.contents()) == (value, (), before)
    assert checkout.product().state == "cached"


def test_the_wheel_s_python_files_are_never_stale(checkout):
    first = checkout.product()
    checkout.write({"pkg/test_inside.py": "2", "pkg/test_new.py": "3"})
    second = checkout.product()
    assert second.state == "cached"
    assert [(second.site / "pkg" / name).read_text() for name in ("test_inside.py", "test_new.py")] == ["2", "3"]
    assert second.binaries[0].path.is_relative_to(second.site)
    assert (first.site / "pkg/test_inside.py").read_text() == "1"

    (checkout.root / "pkg/test_inside.py").unlink()
    assert not (checkout.product().site / "pkg/test_inside.py").exists()
    checkout.write({"pkg/__init__.py": "VERSION = 2"})
    assert (checkout.product().site / "pkg/__init__.py").read_text() == "VERSION = 2"


def test_only_the_edited_file_is_compiled_again_unless_always(checkout, tmp_path, monkeypatch):
    log, counting = tmp_path / "calls", tmp_path / "counting-gcc"
    counting.write_text(f'#!/bin/sh\necho "$@" >> {log}\nexec {compiler("gcc")} "$@"\n')
    counting.chmod(0o700)
    monkeypatch.setenv("CC", str(counting))

    def compiled(**options):
        log.write_text("")
        checkout.prepare(**options)
        return [line.partition(" -c ")[2].split()[0] for line in log.read_text().splitlines() if " -c " in line]

    checkout.write({"src/other.c": "int other;"})
    assert compiled() == ["src/fast.c", "src/other.c"]
    checkout.write({"src/other.c": "int other = 1;"})
    assert compiled() == ["src/other.c"]
    assert compiled(mode=BuildMode.ALWAYS) == ["src/fast.c", "src/other.c"]


def test_neither_a_failed_build_nor_a_damaged_one_is_reused(checkout, cache_directory):
    checkout.write({"src/answer.h": "#error broken\n"})
    assert "broken" in checkout.refusal().cause
    assert "broken" in checkout.refusal().cause
    checkout.write({"src/answer.h": "#define ANSWER 5\n"})
    path = checkout.prepare().binaries[0].path

    path.write_bytes(bytes(path.stat().st_size))  # The right size and no content, as after a power cut.
    assert answer(checkout.prepare()) == 5

    for pattern in ("product-*/site/pkg/*.so", "product-*/record.json", "workspace-*/**/*"):
        files = filter(Path.is_file, (cache_directory / "entries").glob(pattern))
        damaged = [path for path in files if path.resolve().is_relative_to(cache_directory)]
        assert damaged
        for path in damaged:
            os.truncate(path, path.stat().st_size // 2)
        built = checkout.prepare()
        assert (built.products[0].state, answer(built)) == ("built", 5), pattern


def test_cold_runs_at_once_share_one_build(checkout):
    runs = [subprocess.Popen(prepare_command(checkout.root), stdout=subprocess.PIPE, text=True) for _ in range(3)]
    products = [pickle.loads(bytes.fromhex(process.communicate()[0])).products[0] for process in runs]

    assert sorted(product.state for product in products) == ["built", "cached", "cached"]
    assert len({product.site for product in products}) == 1


def test_old_builds_go_unless_a_run_uses_them(checkout, cache_directory):
    in_use = checkout.prepare()
    *python, code = prepare_command(checkout.root)
    keep_one = "from pytest_sanitize.instrument.backends import packages; packages.KEPT_BUILDS = 1"
    for value in range(2):
        checkout.write({"src/answer.h": f"#define ANSWER {value}\n"})
        subprocess.run([*python, keep_one + code], check=True, capture_output=True)

    assert len(list(cache_directory.glob("entries/product-*"))) == 2
    assert answer(in_use) == 42
