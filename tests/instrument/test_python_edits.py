"""An edit of a Python file that the build only copied renews the copy. After any other use, it rebuilds."""

import os
import re

from support.projects import BACK_END, PLAIN, SOURCES, Checkout, answer, setup_script

from pytest_sanitize.instrument.backends.records import load_record

# Each line uses the module that it names, after setuptools has copied the package to `lib`.
USES = """
import os, pickle, shutil, subprocess, sys, zipfile
from setuptools.command.build_ext import build_ext
def run(self, original=build_ext.run):
    lib = self.build_lib
    sys.path.insert(0, ".")
    import pkg.imported
    open("pkg/parsed.py").read()
    open(f"{lib}/pkg/parsed_copy.py").read()
    subprocess.run(["cat", "pkg/tool.py", f"{lib}/pkg/tool_copy.py"], check=True)
    subprocess.run([sys.executable, "-I", "pkg/isolated.py"], check=True)
    shutil.copy2(f"{lib}/pkg/deleted_copy.py", "table.inc"), os.system("cat table.inc; rm table.inc")
    shutil.copy2("pkg/renewed_copy.py", "a.inc"), os.system("cat a.inc"), shutil.copy2("pkg/renewed_copy.py", "a.inc")
    os.system(f"cat {lib}/pkg/reset_copy.py"), shutil.copystat("pkg/reset_copy.py", f"{lib}/pkg/reset_copy.py")
    shutil.copy("pkg/compressed.py", "z.py"), subprocess.run(["gzip", "z.py"], check=True)
    assert pickle.loads(pickle.dumps(open)) is open
    os.link("pkg/linked.py", "link.py"), shutil.copy("link.py", f"{lib}/pkg/link.py")
    shutil.copy("pkg/twice.py", f"{lib}/pkg/again.py")
    shutil.copyfile("pkg/overwriting.py", f"{lib}/pkg/overwritten.py")
    with zipfile.ZipFile(f"{lib}/pkg/bundle.zip", "w") as bundle:
        bundle.write("pkg/zipped.py")
    print("# More.", file=open(f"{lib}/pkg/extended.py", "a"), flush=True)
    print("# rewritten", file=open("pkg/rewritten.py", "w"), flush=True)
    original(self)
build_ext.run = run
"""
USED = set(re.findall(r"pkg[./](\w+)", USES)) - {"link", "again", "bundle"}


def modules(*names):
    return {f"pkg/{name}.py": f"# {name}\n" for name in names}


def test_setuptools_own_copying_makes_no_input_and_every_other_use_does(tmp_path):
    files = {**SOURCES, **modules("copied", *USED), "setup.py": setup_script(before=USES)}
    inputs = load_record(Checkout.of(tmp_path, files).product().site.parent).inputs
    assert {name for name in inputs if name.startswith("pkg/")} == {"pkg/__init__.py", *modules(*USED)}


def test_an_edit_of_a_copied_file_reaches_the_wheel_with_no_build(tmp_path):
    checkout = Checkout.of(tmp_path, {**PLAIN, "pkg/sub/__init__.py": ""})
    first = checkout.product()
    checkout.write({"pkg/sub/__init__.py": "NEW = 1"})
    second = checkout.product()

    assert second.state == "cached"
    assert [(second.site / "pkg" / name).read_text() for name in ("__init__.py", "sub/__init__.py")] == ["", "NEW = 1"]
    assert (first.site / "pkg/sub/__init__.py").read_text() == ""

    checkout.write({"src/answer.h": "#define ANSWER 43\n"})
    assert (checkout.product().site / "pkg/sub/__init__.py").read_text() == "NEW = 1"
    checkout.write({"pkg/sub/__init__.py": "NEW = 2"})
    assert checkout.product().state == "cached"


def test_asking_git_for_the_version_makes_no_input(tmp_path):
    version = "subprocess.run(['git', 'describe', '--always', '--dirty'], check=True)\n"
    checkout = Checkout.of(tmp_path, {**PLAIN, "backend.py": BACK_END + version, **modules("copied")})
    os.utime(checkout.root / "pkg/copied.py", (1e9, 1e9))  # git reads a file that is as new as its index.
    for command in ("init", "add .", "commit -m first"):
        checkout.git(*command.split())
    checkout.prepare()
    checkout.write({"pkg/copied.py": "EDITED = True"})
    assert checkout.product().state == "cached"


def test_a_generator_that_keeps_its_output_runs_again_for_a_module_that_it_imports(tmp_path):
    generator = "if not os.path.exists('src/value.h'):\n    import pkg\n    open('src/value.h', 'w').write(pkg.LINE)\n"
    checkout = Checkout.of(
        tmp_path, {**PLAIN, "backend.py": BACK_END + generator, "src/answer.h": '#include "value.h"'}
    )
    for value in (1, 2):
        checkout.write({"pkg/__init__.py": f"LINE = '#define ANSWER {value}'"})
        assert answer(checkout.prepare()) == value


def test_a_copy_from_an_earlier_build_is_still_watched(tmp_path):
    generator = "import shutil\nos.path.exists('kept.inc') or shutil.copy('pkg/value.py', 'kept.inc')\n"
    checkout = Checkout.of(tmp_path, {**PLAIN, "backend.py": BACK_END + generator, "pkg/value.py": "#define ANSWER 1"})
    checkout.prepare()
    checkout.write({"src/answer.h": '#include "../kept.inc"'})
    assert answer(checkout.prepare()) == 1
    checkout.write({"pkg/value.py": "#define ANSWER 2"})
    assert answer(checkout.prepare()) == 2
