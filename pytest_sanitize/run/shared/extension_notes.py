"""Says which extension modules limit what a run could see: those without its sanitizer, and those that need the GIL."""

from collections.abc import Iterator
from pathlib import Path

from pytest_sanitize.monitor import extensions
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.tools.registry import ToolSet

_PLAIN = (
    "warning: these extension modules are not instrumented with {tools}, so they can hide or fake a report: {modules}; "
    "{remedy} builds them with it"
)
_GIL = (
    "{} switched the GIL back on, so this run looked for no races that the GIL hides\n"
    "  remedy: declare Py_MOD_GIL_NOT_USED in that module, or set PYTHON_GIL=0 to run it without the GIL all the same"
)


def notes(plan: Plan) -> Iterator[str]:
    tools = ToolSet(plan.instrumented.interpreter_tools)
    own = {binary.module for binary in plan.instrumented.binaries}
    loaded = sorted(extensions.read(str(plan.directory))[0].items())
    if plain := {name: Path(file) for name, file in loaded if name not in own and _lacks(tools, file)}:
        remedy = " ".join(dict.fromkeys(f"--sanitize-source={_distribution(*each)}" for each in plain.items()))
        yield _PLAIN.format(tools=tools, modules=", ".join(plain), remedy=remedy)
    if not tools.finds_races:
        yield from ("warning: " + text.partition("\n")[0] for text in _gil_texts(plan))


def problems(plan: Plan) -> list[str]:
    """An instrumented free-threaded interpreter is there to find the races that the GIL hides."""
    return _gil_texts(plan) if ToolSet(plan.instrumented.interpreter_tools).finds_races else []


def _lacks(tools: ToolSet, file: str) -> bool:
    from pytest_sanitize.analysis.symbols.runtimes import is_interpreter_module
    from pytest_sanitize.instrument.elf.binaries import remembered_info

    info = None if is_interpreter_module(file) else remembered_info(Path(file))
    return info is not None and not set(tools.exclusive) <= set(info.tools)


def _gil_texts(plan: Plan) -> list[str]:
    culprits = extensions.read(str(plan.directory))[1] if plan.settings.toolset.finds_races else []
    return [_GIL.format(", ".join(culprits))] if culprits else []


def _distribution(module: str, file: Path) -> str:
    """The name under which a module's file was installed, which may differ from its package's: PyYAML has `yaml`."""
    site = file.parents[min(module.count("."), len(file.parents) - 1)]
    line = f"\n{file.relative_to(site)},".encode()
    owners = (record.parent.name for record in site.glob("*.dist-info/RECORD") if line in b"\n" + record.read_bytes())
    return next(owners, module).partition("-")[0].partition(".")[0]
