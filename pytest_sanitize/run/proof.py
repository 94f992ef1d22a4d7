"""A pass needs proof: instrumented code was loaded, and no plain copy of it was."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_sanitize.instrument.products import BinaryKind, Product, ProjectBinary
from pytest_sanitize.model import Binary, Tool
from pytest_sanitize.run.plan import Plan
from pytest_sanitize.run.startup import stem

_COMPILED_IN = {Tool.ASAN, Tool.UBSAN, Tool.TSAN, Tool.MSAN}


@dataclass(frozen=True)
class Proof:
    binaries: tuple[Binary, ...]
    nothing_loaded: str | None = None
    plain_copies: tuple[str, ...] = ()


def examine(plan: Plan) -> Proof:
    record = plan.directory / "loaded"
    names = record.read_bytes().split(b"\0") if record.exists() else []
    loaded = {Path(os.path.realpath(os.fsdecode(name))) for name in names if name}
    tools = set(plan.settings.tools)
    needed = tools & _COMPILED_IN
    runtime_only = tuple(tools & {Tool.LSAN})
    own = plan.instrumented.binaries
    binaries = [
        Binary(each.name, tuple(map(str, dict.fromkeys((*each.tools, *runtime_only)))), each.path in loaded)
        for each in own
    ]
    plain = [
        each.path
        for each in own
        if each.path in loaded and each.kind is BinaryKind.MODULE and not _has(each.tools, needed)
    ]
    for path in sorted(loaded - {each.path for each in own}):
        if any(_is_copy(path, each, product) for product in plan.instrumented.products for each in product.binaries):
            from pytest_sanitize.instrument.elf import inspect

            elf = inspect(path)
            found = elf.tools if elf else ()
            binaries.append(Binary(str(path), tuple(map(str, found)), True))
            plain += [] if _has(found, needed) else [path]
    proved = any(each.loaded and _has(tuple(map(Tool, each.instrumented)), needed) for each in binaries)
    nothing = None
    if not proved and own and not plain:
        listed = ", ".join(each.name for each in own[:3]) + ", ..." * (len(own) > 3)
        nothing = (
            f"no test loaded the instrumented code ({listed}), so this run shows nothing about it\n"
            "  remedy: check that the tests use the native code and not a pure-Python fallback; if the package cannot "
            "be imported from its checkout, try --sanitize-import=wheel"
        )
    copies = tuple(
        f"{path} was loaded, and it is not instrumented\n"
        "  remedy: import it by name rather than loading it by path, delete it, or build it with the sanitizer"
        for path in plain
    )
    return Proof(tuple(binaries), nothing, copies)


def is_required(plan: Plan) -> bool:
    return bool(set(plan.settings.tools) & {*_COMPILED_IN, Tool.LSAN})


def is_narrowed(config: pytest.Config, plan: Plan) -> bool:
    """By the user, that is: a selection that the project's own configuration makes is its whole suite."""
    words = [*plan.args, *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    by_option = any(re.match(r"-[vqxsl]*[km]", word) for word in words) and (
        config.option.keyword or config.option.markexpr
    )
    by_path = any(each in words and ("::" in each or (plan.invocation_dir / each).is_file()) for each in config.args)
    return bool(by_option or by_path or config.getoption("lf", False) or plan.settings.shard)


def _has(tools: tuple[Tool, ...], needed: set[Tool]) -> bool:
    return not needed or bool(needed & set(tools))


def _is_copy(path: Path, binary: ProjectBinary, product: Product) -> bool:
    """Another package may have a module of the same name, so the place must fit too."""
    if stem(path.name) != stem(binary.path.name):
        return False
    if binary.module:
        package = binary.module.split(".")[:-1]
        if (
            list(path.parent.parts[-len(package) :]) == package
            if package
            else not (path.parent / "__init__.py").exists()
        ):
            return True
    elif "/" in binary.name and path.parent.parts[-1:] == Path(binary.name).parent.parts[-1:]:
        return True
    return product.root is not None and path.is_relative_to(product.root) and "site-packages" not in path.parts
