"""Works out which of the project's binaries a run loaded, and which plain or stale copies of them.

These are the facts from which the Judge decides whether the run has proof.
"""

from collections.abc import Sequence
from pathlib import Path

from pytest_sanitize.analysis.judge import lacking_tools
from pytest_sanitize.frozen import frozen
from pytest_sanitize.instrument.elf.binaries import remembered_info
from pytest_sanitize.instrument.elf.languages import escaped_tools, languages_of
from pytest_sanitize.instrument.elf.libraries import unchecked_note
from pytest_sanitize.instrument.products import BinaryKind, Product, ProjectBinary
from pytest_sanitize.model import Binary
from pytest_sanitize.monitor.startup import read_loaded, read_opened, stem
from pytest_sanitize.run.shared.plan import Plan
from pytest_sanitize.tools.registry import ALL_TOOLS, ToolSet
from pytest_sanitize.wording import listed

_NOTHING = (
    "no test loaded the instrumented code ({}), so this run shows nothing about it\n"
    "  remedy: check that the tests use the native code and not a pure-Python fallback; if the package cannot "
    "be imported from its checkout, try --sanitize-import=wheel"
)
_FAILED = (
    "{} could not be imported, so this run shows nothing about it: {}\n"
    "  remedy: fix that error, which a fallback may have hidden; if the module needs files that its build "
    "generates, try --sanitize-import=wheel"
)
_PLAIN = (
    "{} was loaded, and it is not instrumented with {}\n"
    "  remedy: import it by name rather than loading it by path, delete it, or build it with the sanitizer"
)
_UNBUILT = (
    "{} was loaded, but the build did not make it, and it is not instrumented with {}\n"
    "  remedy: delete it if it is left from an older build; otherwise set the variable or the "
    "--sanitize-config-setting that makes the build include it"
)
_STALE = (
    "{} was loaded, and it is not the build of the current sources\n"
    "  remedy: import it by name rather than loading it by path, delete it, or pass --sanitize-build=never"
)
_OTHER_COPY = (
    "{} was loaded in place of the instrumented {}\n"
    "  remedy: have the project find the library by its name, pkg-config or CMake, and not by a fixed path"
)
_UNUSED = (
    "the project is not linked with the instrumented {}, and no test loaded it, so this run shows nothing about it\n"
    "  remedy: switch on the project's use of that library, in place of a bundled or a static copy"
)
_PLAIN_EXECUTABLE = (
    "{} ran without {}, so its tests show nothing about that\n"
    "  remedy: build it with the matching -fsanitize flag, or name its CMake or Meson project with --sanitize-native"
)


@frozen
class LoadedCode:
    """The arguments of the Judge's `with_proof`, and the binaries for the report."""

    binaries: tuple[Binary, ...]
    why_none: str
    doubts: tuple[str, ...]
    unused: tuple[str, ...]


def examine(plan: Plan) -> LoadedCode:
    names, failed = read_loaded(str(plan.directory))
    loaded = set(map(Path, names))
    tools, products, own = plan.settings.toolset, plan.instrumented.products, plan.instrumented.binaries
    binaries, doubts = [], []
    for product, each in ((it, each) for it in products for each in it.binaries):
        watching = _watching(each.path, each.tools, product, tools)
        binary = Binary(each.name, watching, each.path in loaded, languages_of(each.path, tools))
        binaries.append(binary)
        if binary.loaded and (lacking := ",".join(escaped_tools(each.path, (), lacking_tools(binary, tools)))):
            if each.kind is BinaryKind.MODULE:
                doubts.append(_PLAIN.format(each.path, lacking))
            elif each.kind is BinaryKind.EXECUTABLE and product.native and product.native.build == each.path:
                doubts.append(_PLAIN_EXECUTABLE.format(each.name, lacking))
    for path in sorted(loaded - {each.path for each in own}):
        if outsider := _outsider(path, products, tools):
            binaries.append(outsider[0])
            doubts += outsider[1]
    errors = (_FAILED.format(each.name, failed[str(each.path)]) for each in own if str(each.path) in failed)
    nothing = _NOTHING.format(listed([each.name for each in own], 3))
    unused = (it for it in products if it.unlinked and loaded.isdisjoint(each.path for each in it.binaries))
    why_unused = tuple(_UNUSED.format(product.name) for product in unused)
    return LoadedCode(tuple(binaries), next(errors, nothing), tuple(doubts), why_unused)


def opened_libraries_note(plan: Plan) -> list[str]:
    """Names the libraries without the tools that the project's binaries opened with dlopen."""
    own = {binary.path for binary in plan.instrumented.binaries}
    opened: dict[Path, list[str]] = {}
    for caller, library in read_opened(str(plan.directory)):
        if (path := Path(caller).resolve()) in own:
            opened.setdefault(path, []).append(library)
    return unchecked_note(opened, own, plan.settings.toolset, "loaded")


def originals_of(path: Path, products: Sequence[Product]) -> list[ProjectBinary]:
    """The project's binaries that a file is, or is a copy of."""
    binaries = ((product, each) for product in products for each in product.binaries)
    namesakes = ((product, each) for product, each in binaries if stem(each.path.name) == stem(path.name))
    return [each for product, each in namesakes if path == each.path or _is_copy(path, each, product)]


def _watching(path: Path, compiled: Sequence[str], product: Product | None, tools: ToolSet) -> tuple[str, ...]:
    """The sanitizers that watch a binary: those compiled in, and those that only need their runtime in the process.

    Python has that runtime preloaded. An executable has it only if it was linked with it, and so have its libraries.
    """
    names = [name for name in compiled if name in tools.names or name not in ALL_TOOLS.language_checks]
    if tools.runtime_only:
        info = remembered_info(path)
        if info and info.kind is BinaryKind.EXECUTABLE:
            hosts = [info]
        elif product and product.native and not any(each.module for each in product.binaries):
            infos = filter(None, (remembered_info(each.path) for each in product.binaries))
            hosts = [each for each in infos if each.kind is BinaryKind.EXECUTABLE]
        else:
            hosts = []
        linked = [ToolSet(host.runtimes).with_included().names for host in hosts]
        names += [name for name in tools.runtime_only if not hosts or any(name in each for each in linked)]
    if tools.counts_references and (info := remembered_info(path)) and info.calls_hooks:
        names += tools.counts_references if info.kind is not BinaryKind.EXECUTABLE else ()
    return tuple(map(str, dict.fromkeys(names)))


def _outsider(path: Path, products: Sequence[Product], tools: ToolSet) -> tuple[Binary, list[str]] | None:
    """A loaded file that is none of the run's binaries, and what speaks against it. None if it is not the project's."""
    namesakes = [
        (product, each) for product in products for each in product.binaries if stem(each.path.name) == stem(path.name)
    ]
    if library := next((product for product, _ in namesakes if product.prefix), None):
        other = remembered_info(path)
        return Binary(str(path), other.tools if other else (), True), [_OTHER_COPY.format(path, library.name)]
    originals = [(product, each) for product, each in namesakes if _is_copy(path, each, product)]
    if namesakes and not originals:
        return None
    info = remembered_info(path)
    binary = Binary(str(path), _watching(path, info.tools if info else (), None, tools), True)
    if lacking := ",".join(escaped_tools(path, (), lacking_tools(binary, tools))):
        return binary, [(_PLAIN if originals else _UNBUILT).format(path, lacking)]
    built = [remembered_info(each.path) for product, each in originals if product.site]
    if info and built and not any(each and each.build_id == info.build_id for each in built):
        return binary, [_STALE.format(path)]
    return binary, []


def _is_copy(path: Path, binary: ProjectBinary, product: Product) -> bool:
    """Another package may have a module of the same name, so the place must fit too."""
    if product.root and path.is_relative_to(product.root) and "site-packages" not in path.parts:
        return True
    folders = binary.module.split(".")[:-1] if binary.module else Path(binary.name).parent.parts[-1:]
    if folders:
        return path.parent.parts[-len(folders) :] == tuple(folders)
    # A library of the system may have the name of one that a wheel ships at its top.
    return not (path.parent / "__init__.py").exists() and (bool(binary.module) or path.parent.name == "site-packages")
