"""Writes the files that bring each interpreter of the run under the tools.

They are the configuration that `monitor.startup` reads, and two hooks that make an interpreter call it: a
`sitecustomize` module, and a virtual environment in the cache with a `.pth` file.
"""

import marshal
import os
import re
import sys
from pathlib import Path

from pytest_sanitize.instrument import cache, coverage
from pytest_sanitize.instrument.interpreter import kept_bytecode, site_folders
from pytest_sanitize.instrument.products import BinaryKind
from pytest_sanitize.monitor import startup, unchecked_forks
from pytest_sanitize.monitor.shim import (
    FREE_THREADED,
    build_free_list_module,
    build_race_library,
    build_reference_module,
)
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.system import debug_log
from pytest_sanitize.system.textfile import write_atomically
from pytest_sanitize.tools.environment import for_python
from pytest_sanitize.tools.tool import LeakCheck

_log = debug_log.get_logger(__name__)
_IMPORT = (
    f"import sys; sys.path.append({str(Path(__file__).parents[3])!a}); "
    "from pytest_sanitize.monitor import startup; sys.path.pop()"
)
# Any Python that a test starts imports this, whatever its version. It then hands over to the user's own, if any.
_SITECUSTOMIZE = """\
import os, sys
sys.path[:] = [entry for entry in sys.path if entry != {hook!a}]
if sys.prefix == {prefix!a} and os.path.realpath("/proc/self/exe") == {program!a}:  # Not a program that embeds it.
    {begin}
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = ours
"""


def write(plan: Plan) -> None:
    begin = f"{_IMPORT}; startup.begin({str(plan.directory)!a})"
    hook = plan.directory / startup.HOOK_FOLDER
    hook.mkdir()
    text = _SITECUSTOMIZE.format(
        hook=str(hook), prefix=sys.prefix, program=os.path.realpath(sys.executable), begin=begin
    )
    (hook / "sitecustomize.py").write_text(text)
    # A runtime that is linked into the interpreter is active whatever was asked for, and needs our options too.
    active = tuple(dict.fromkeys((*plan.settings.tools, *plan.instrumented.interpreter_tools)))
    launch = for_python(active, Path(startup.LOGS_PLACEHOLDER), plan.settings, os.environ, plan.directory)
    interpreter = str(_write_virtual_environment())
    env = launch.env | _variables(plan)
    env["PYTEST_SANITIZE_RUN_PYTHON"] = os.path.join(startup.names_folder(interpreter), "python")
    watches_races = plan.settings.toolset.finds_races and plan.shim and plan.instrumented.preload
    races = build_race_library(plan.instrumented.toolchain) if watches_races else None
    preload = [_preloadable(path, plan.directory) for path in (plan.shim, races, *plan.instrumented.preload) if path]
    preload[1:1] = filter(None, [plan.injection_library])
    binaries = plan.instrumented.binaries
    # In an executable, the shim reports a crash that no runtime would, and keeps the reports in the log directory.
    inherited = preload[0] if plan.shim and any(each.kind is BinaryKind.EXECUTABLE for each in binaries) else ""
    env[startup.KEPT_PRELOAD] = inherited
    counts = plan.settings.toolset.counts_references
    bypass = ("PYTEST_SANITIZE_MALLOC" in env or counts) and not FREE_THREADED
    free_list_module = build_free_list_module(plan.instrumented.toolchain) if bypass else None
    config: startup.Config = {
        "env": env,
        "wrapper": list(launch.prefix),
        "preload": preload,
        "library_path": [str(each.prefix / "lib") for each in plan.instrumented.products if each.prefix],
        "inherited_preload": inherited,
        "free_list_module": str(free_list_module) if isinstance(free_list_module, Path) else "",
        "reference_module": str(build_reference_module(plan.instrumented.toolchain)) if counts else "",
        "interpreter": (interpreter, sys.prefix, sys.exec_prefix),
        "interpreter_finds_races": bool(plan.instrumented.interpreter_tools) and plan.settings.toolset.finds_races,
        "lists_extensions": bool(plan.instrumented.interpreter_tools) or FREE_THREADED,
        "modules": {each.module: str(each.path) for each in binaries if each.module},
        "packages": _packages(plan),
        "binary_names": {startup.stem(each.path.name) for each in binaries},
    }
    for name, value in config.items():
        _log.debug("start-up configuration: %s = %r", name, value)  # `env` holds only what we add.
    (plan.directory / startup.CONFIG_FILE).write_bytes(marshal.dumps(dict(config)))


def _preloadable(library: Path, directory: Path) -> str:
    """LD_PRELOAD splits at spaces and colons, so such a path is reached by a link in the run's directory."""
    if not {" ", ":"} & set(str(library)):
        return str(library)
    link = directory / cache.digest(library) / library.name
    link.parent.mkdir()
    link.symlink_to(library)
    return str(link)


def _variables(plan: Plan) -> dict[str, str]:
    """The environment variables for CPython, and for allocators.c, environment.c and libraries.c in monitor/shim."""
    tools = plan.settings.toolset
    env = {"PYTEST_SANITIZE": ",".join(plan.settings.tools)}
    env["PYTEST_SANITIZE_OPENED"] = str(plan.directory / startup.OPENED_FILE)
    env[startup.RUN] = env[unchecked_forks.FOLDER_VARIABLE] = str(plan.directory)
    env["PYTEST_SANITIZE_HOOK"] = str(plan.hook_directory)
    env["PYTEST_SANITIZE_PYTHON"] = str(Path(sys.executable).with_name("python"))
    has_runtime = plan.instrumented.preload or plan.instrumented.interpreter_tools or tools.wraps_process
    # CPython's own allocator would hide the bounds of its objects, and its free lists which calls can allocate.
    if (has_runtime and tools.watches_heap) or plan.settings.inject:
        env["PYTEST_SANITIZE_MALLOC"] = "1"
        # PYTHONMALLOC replaces the shim's allocator, which spares Valgrind some false reports.
        by_shim = tools.wraps_process and plan.shim and not sys.flags.dev_mode
        env["PYTHONMALLOC"] = "" if by_shim or FREE_THREADED else "malloc"
    if tools.leak_check is LeakCheck.LOST_BLOCKS:
        env["PYTEST_SANITIZE_MALLOC_ARENAS"] = "1"
        # glibc would give a new thread the stack of one that has ended, with stale pointers that hide leaks.
        tunables = [os.environ.get("GLIBC_TUNABLES"), "glibc.pthread.stack_cache_size=0"]
        env["GLIBC_TUNABLES"] = ":".join(filter(None, tunables))
    if tools.wraps_process or plan.settings.python:
        env |= kept_bytecode()
    if plan.settings.coverage:
        env[coverage.FOLDER_VARIABLE] = f"{startup.LOGS_PLACEHOLDER}/{coverage.FOLDER}"
    libraries = "".join(
        f"{product.root or product.site}/\n{binary.name}\n{binary.path}\n"
        for product in plan.instrumented.products
        for binary in product.binaries
        if binary.kind is BinaryKind.LIBRARY and product.state != "found"
    )
    return env | {"PYTEST_SANITIZE_LIBRARIES": libraries} if libraries else env


def _write_virtual_environment() -> Path:
    """Returns the interpreter of an empty environment that adds the user's packages and calls `startup`.

    That becomes `sys.executable`, because `python -I` and a cleared environment both lose PYTHONPATH. Tests put that
    path into their ids, so it holds nothing of one run, and all runs of this interpreter share it.
    """
    program = Path(sys.executable)
    lines = [f"import site; site.addsitedir({str(entry)!a})\n" for entry in site_folders()]
    packages = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}{'t' * FREE_THREADED}/site-packages"
    files = {
        "pyvenv.cfg": f"home = {sys.base_prefix}/bin\ninclude-system-site-packages = false\n",
        f"{packages}/pytest_sanitize.pth": f"{''.join(lines)}{_IMPORT}; startup.join_run()\n",
    }
    siblings = {entry.name: entry.path for entry in os.scandir(program.parent)}
    real = os.path.realpath(program)
    pythons = (name for name in siblings if re.fullmatch(r"python[\d.]*t?", name))
    names = {name: real for name in (program.name, *pythons) if os.path.realpath(siblings[name]) == real}
    is_system = sys.prefix == sys.base_prefix and program.is_relative_to("/usr/bin")
    with cache.locked_entry(f"python-{cache.digest(str(program), real, files)}") as root:
        _link(root / "bin", names if is_system else siblings | names)  # Tests look for scripts beside the interpreter.
        _link(root / startup.NAMES_FOLDER, names)
        for name, text in files.items():
            if not (root / name).exists() or (root / name).read_bytes() != text.encode(errors="backslashreplace"):
                write_atomically(root / name, text)
    return root / "bin" / program.name


def _link(folder: Path, targets: dict[str, str]) -> None:
    """Makes a folder hold just these links. Those that are right stay, since another run may be using them."""
    folder.mkdir(exist_ok=True)
    present = {entry.name: entry.is_symlink() and os.readlink(entry) for entry in os.scandir(folder)}
    for name, _ in present.items() - targets.items():
        cache.remove(folder / name)
    for name, target in targets.items() - present.items():
        os.symlink(target, os.path.join(folder, name))


def _packages(plan: Plan) -> dict[str, tuple[str, bool, list[str]]]:
    """The top-level names of the built wheels, as `monitor.imports.Packages` describes them."""
    packages = {}
    for product in plan.instrumented.products:
        whole = product.dependency or plan.settings.import_wheel
        plain = [binary.name for binary in product.binaries if binary.kind is not BinaryKind.MODULE]
        for entry in product.site.iterdir() if product.site else ():
            is_module = any(binary.module and binary.name == entry.name for binary in product.binaries)
            name = startup.stem(entry.name) if is_module else entry.name.removesuffix(".py")
            if name.isidentifier() and name != "__pycache__":
                packages[name] = (str(product.site), whole, [path for path in plain if path.startswith(f"{name}/")])
    return packages
