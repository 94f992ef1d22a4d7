"""Brings an interpreter under the run's tools, and keeps the list of the project's binaries that it loads.

`begin` runs first in every interpreter of the run, from `sitecustomize` or a `.pth` file, so this module imports
little. LD_PRELOAD stays out of the environment, where it would break shells and compilers. An interpreter that was
started without it executes itself again, with it.
"""

from __future__ import annotations

import gc
import marshal
import os
import sys
from io import FileIO  # Not open(), which a test may have mocked.

from pytest_sanitize.monitor import imports, pools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import TypedDict

    class Config(TypedDict):
        """What the launcher writes to CONFIG_FILE in the run's directory."""

        env: dict[str, str]  # To add. In this and the next, LOGS_PLACEHOLDER stands for the log directory.
        wrapper: list[str]  # Goes before the command.
        preload: list[str]
        library_path: list[str]  # The folders of the libraries that were built for the project.
        inherited_preload: str  # The LD_PRELOAD of the programs that tests start.
        free_list_module: str
        reference_module: str
        interpreter: tuple[str, str, str]  # `sys.executable`, `sys.prefix` and `sys.exec_prefix`.
        interpreter_finds_races: bool
        lists_extensions: bool
        modules: dict[str, str]  # The instrumented file of each extension module.
        packages: imports.Packages
        binary_names: set[str]  # The `stem` of each of the project's binaries.


CONFIG_FILE, HOOK_FOLDER, OPENED_FILE = "startup-config", "hook", "opened"
NAMES_FOLDER = "names"  # Beside the folder of `sys.executable`. It holds only `python`, `python3` and the like.
RUN = "PYTEST_SANITIZE_RUN"  # The run's directory. If it is empty, a Python stays out of the run.
KEPT_PRELOAD = "PYTEST_SANITIZE_KEPT_PRELOAD"  # For a new environment's LD_PRELOAD: shim/environment.c.
LOGS = "PYTEST_SANITIZE_LOGS"
LOGS_PLACEHOLDER = "/@logs@"
READY = "PYTEST_SANITIZE_READY"  # Set for an interpreter that has the preload. Holds the user's own LD_PRELOAD.
OWN_LOGS = "PYTEST_SANITIZE_OWN_LOGS"  # Set for a controller under xdist, which gets a log directory to itself.
_PYTHON_STACK_FD, _THIS_THREAD_SIGNAL, _ALL_THREADS_SIGNAL = 951, 57, 58  # As in shim/shim.h.
_RUNTIMES = ("libasan", "libubsan", "libtsan", "liblsan", "libclang_rt")  # A user's preload of these gives way to ours.

directory: str | None = None  # The run's, once this interpreter belongs to one.
free_list_module: ModuleType | None = None  # shim/extension/free_lists.c, if it is loaded.
reference_module: ModuleType | None = None  # shim/references/, if it is loaded.
_binary_names: set[str] = set()
_noted: set[str] = set()


def read_config(run_directory: str) -> Config:
    with open(os.path.join(run_directory, CONFIG_FILE), "rb") as file:
        config: Config = marshal.load(file)
    return config


def python_path(run_directory: str) -> str:
    """The PYTHONPATH that makes an interpreter call `begin`, when it is started by name or by a script's first line."""
    return os.pathsep.join(filter(None, [os.path.join(run_directory, HOOK_FOLDER), os.environ.get("PYTHONPATH")]))


def names_folder(executable: str) -> str:
    """The folder that goes on PATH, so that `python` is the run's interpreter whatever PYTHONPATH is."""
    return os.path.join(os.path.dirname(os.path.dirname(executable)), NAMES_FOLDER)


def launch(config: Config, logs: str, base: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Returns the command prefix and the whole environment of an interpreter under the tools."""
    env = base | {name: value.replace(LOGS_PLACEHOLDER, logs) for name, value in config["env"].items()}
    env[READY] = base.get("LD_PRELOAD", "")
    others = [path for path in env[READY].replace(":", " ").split() if not stem(path).startswith(_RUNTIMES)]
    env["LD_PRELOAD"] = ":".join(dict.fromkeys([*config["preload"], *others]))
    if config["library_path"]:
        env["LD_LIBRARY_PATH"] = ":".join(filter(None, [*config["library_path"], base.get("LD_LIBRARY_PATH")]))
    return [word.replace(LOGS_PLACEHOLDER, logs) for word in config["wrapper"]], env


def join_run() -> None:
    """Calls `begin` for the run that started this interpreter, if any did. All runs share its virtual environment."""
    run_directory = os.environ[RUN] if RUN in os.environ else _ancestor_run()
    if run_directory and os.path.exists(os.path.join(run_directory, CONFIG_FILE)):
        begin(run_directory)


def _ancestor_run() -> str | None:
    """The directory of the nearest run above this process, for a child whose environment was cleared."""
    if not _is_main_interpreter():  # The reaper's module needs ctypes, which a sub-interpreter may refuse.
        return None
    from pytest_sanitize.system import reaper

    pid: int | None = os.getppid()
    while pid and not (found := reaper.directory_of(pid)):
        pid = reaper.parent_of(pid)
    return found if pid else None


def begin(run_directory: str) -> None:
    """Makes this interpreter a part of the run. One that lacks the preload is first executed again, with it."""
    global directory, free_list_module, reference_module
    if directory is not None:
        return
    config = read_config(run_directory)
    is_main = _is_main_interpreter()
    if is_main:
        if READY not in os.environ:
            _execute_again(run_directory, config)
        _prepare_process(config)
    directory = run_directory
    sys.executable, sys.prefix, sys.exec_prefix = config["interpreter"]

    import atexit

    imports.redirect(config["modules"], config["packages"], note_loaded)
    if config["lists_extensions"]:
        from pytest_sanitize.monitor import extensions

        extensions.watch(run_directory)
    _binary_names.update(config["binary_names"])
    atexit.register(note_mapped)
    if is_main and config["free_list_module"]:
        free_list_module = pools.bypass(config["free_list_module"])
    if is_main and config["reference_module"]:
        reference_module = imports.load_extension("references", config["reference_module"])
        vars(reference_module)["older"] = gc.get_objects()  # It finds later objects by their blocks.


def _is_main_interpreter() -> bool:
    """False in a sub-interpreter, which runs `site` and so `begin` again, in a process that is set up already.

    Only the main interpreter may set a signal's handler, and CPython checks that before it looks at the handler.
    """
    try:
        __import__("_signal").signal(_THIS_THREAD_SIGNAL, None)
    except ValueError:
        return False
    except TypeError:
        pass
    return True


def _prepare_process(config: Config) -> None:
    """Takes the loader's variables out of the environment, and lets the shim ask for Python's stacks."""
    import faulthandler

    os.environ.pop("LD_PRELOAD", None)
    if preload := os.environ.pop(READY) or config["inherited_preload"]:
        os.environ["LD_PRELOAD"] = preload
    if config["library_path"]:  # The loader has read it, and other programs have no runtime for these libraries.
        folders = os.environ.pop("LD_LIBRARY_PATH", "").split(":")
        if own := ":".join(folder for folder in folders if folder not in config["library_path"]):
            os.environ["LD_LIBRARY_PATH"] = own
    faulthandler.register(_THIS_THREAD_SIGNAL, _PYTHON_STACK_FD, all_threads=False)
    faulthandler.register(_ALL_THREADS_SIGNAL, _PYTHON_STACK_FD, all_threads=True)


def is_xdist_worker() -> bool:
    return os.environ.get(LOGS, "").endswith(f"logs-{os.getpid()}")


def begin_imports(run_directory: str) -> None:
    """Has one of our own interpreters import pytest quickly: it collects no garbage, and reuses dead blocks."""
    gc.disable()
    begin(run_directory)
    if free_list_module:
        free_list_module.start_block_reuse()


def finish_imports() -> None:
    """Undoes `begin_imports`. It must come before a plugin, a conftest or any other code of the user's."""
    if free_list_module:
        free_list_module.end_block_reuse()
    gc.freeze()  # None of this is the project's, so no collection need visit it, in a fork or at shutdown.
    gc.enable()


def _execute_again(run_directory: str, config: Config) -> None:
    # Our own interpreters start with the preload. This is a test that runs `sys.orig_argv`, as a reloader does.
    if run_directory in sys.orig_argv:
        sys.stderr.write("sanitize: a test ran the command of pytest's own process again, which would never end\n")
        sys.stderr.flush()
        os._exit(1)
    base = dict(os.environ)
    if is_controller := base.pop(OWN_LOGS, None):
        os.mkdir(logs := os.path.join(run_directory, f"logs-{os.getpid()}"))
    else:
        logs = base.get(LOGS) or _ancestor_logs(run_directory)
    wrapper, env = launch(config, logs, base)
    command = [*([] if is_controller else wrapper), sys.executable, *sys.orig_argv[1:]]
    os.execve(command[0], command, env)


def _ancestor_logs(run_directory: str) -> str:
    """The log directory of the nearest controller above this process, for a child whose environment was cleared."""
    from pytest_sanitize.system import reaper

    pid: int | None = os.getppid()
    while pid and not os.path.isdir(os.path.join(run_directory, f"logs-{pid}")):
        pid = reaper.parent_of(pid)
    return os.path.join(run_directory, f"logs-{pid}" if pid else "logs")


def note_loaded(path: str, outcome: str = "") -> None:
    """Records that a binary of the project, or a file of the same name, was loaded.

    A module is noted again when its import ends, with `imports.IMPORTED` or the error as the outcome.
    """
    if directory is None or (note := f"{path}\n{outcome}\0") in _noted:
        return
    _noted.add(note)
    try:
        with FileIO(f"{directory}/loaded", "a") as file:
            file.write(os.fsencode(note))
    except OSError:
        pass  # The run is over, or it ends without this proof.


def read_loaded(run_directory: str) -> tuple[set[str], dict[str, str]]:
    """Returns the binaries that the run loaded, and the error of each module whose every import failed."""
    with FileIO(f"{run_directory}/loaded", "a+") as file:
        file.seek(0)
        notes = [note.partition("\n") for note in os.fsdecode(file.readall()).split("\0") if note]
    outcomes = [(os.path.realpath(path), outcome) for path, _, outcome in notes]
    failed = {path: outcome for path, outcome in outcomes if outcome and (path, imports.IMPORTED) not in outcomes}
    return {path for path, _ in outcomes} - failed.keys(), failed


def read_opened(run_directory: str) -> list[tuple[str, str]]:
    """Returns each binary that called dlopen, with what it asked for. The shim's libraries.c writes the list."""
    with FileIO(f"{run_directory}/{OPENED_FILE}", "a+") as file:
        file.seek(0)
        return [entry.partition("\n")[::2] for entry in set(os.fsdecode(file.readall()).split("\0")) if entry]


def mapped() -> list[tuple[int, int, str]]:
    """The start, end and file of each executable mapping that bears the name of one of the project's binaries."""
    with FileIO("/proc/self/maps") as maps:
        lines = [line.split(None, 5) for line in maps.readall().splitlines() if b" r-xp " in line]
    found = [(fields[0].split(b"-"), os.fsdecode(fields[5])) for fields in lines if len(fields) == 6]
    return [(int(span[0], 16), int(span[1], 16), path) for span, path in found if stem(path) in _binary_names]


def stem(path: str) -> str:
    """A binary's name without its ABI tag or version. libtool puts one before `.so` too, as in libyaml-0.so.2."""
    name = os.path.basename(path).partition(".")[0]
    bare, _, release = name.rpartition("-")
    return bare if name.startswith("lib") and release.isdigit() else name


def note_mapped() -> None:
    """Records the binaries that were loaded other than by an import: by ctypes, or as another's dependency."""
    for _, _, path in mapped():
        note_loaded(path)
