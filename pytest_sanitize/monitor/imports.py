"""Redirects imports: native modules come from the instrumented build, and Python code from where it always does."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType

    # For each top-level name: the unpacked wheel, whether all of it comes from there, and its binaries that are
    # not modules.
    Packages = dict[str, tuple[str, bool, list[str]]]
    NoteLoaded = Callable[[str, str], None]  # Takes a module's file, and the outcome of its import so far.

IMPORTED = "imported"  # The outcome of an import that succeeded.
before_import: dict[str, Callable[[], None]] = {}  # What to call when a module is about to be imported.


def redirect(modules: dict[str, str], packages: Packages, note_loaded: NoteLoaded) -> None:
    _NotingLoader.note_loaded = note_loaded
    sys.meta_path.insert(0, InstrumentedFinder(modules, packages))
    sys.meta_path.append(WheelFinder(packages))


def load_extension(name: str, path: str) -> ModuleType:
    """Loads one of the plugin's own extension modules, and leaves it out of `sys.modules`."""
    loader = ExtensionFileLoader(name, path)
    module = loader.create_module(ModuleSpec(name, loader, origin=path))
    loader.exec_module(module)
    return module


def _distributions(sites: Iterable[str], context: DistributionFinder.Context | None) -> Iterable[Distribution]:
    from importlib.metadata import DistributionFinder, MetadataPathFinder

    if context is not None and context.path is not sys.path:
        return ()
    wanted = DistributionFinder.Context(name=context.name if context else None, path=sorted(set(sites)))
    return MetadataPathFinder.find_distributions(wanted)


class _NotingLoader(ExtensionFileLoader):
    """Loads an extension module, and records how its import ended."""

    note_loaded: NoteLoaded

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        try:
            return super().create_module(spec)
        except Exception as error:
            _NotingLoader.note_loaded(self.path, repr(error))
            raise

    def exec_module(self, module: ModuleType) -> None:
        _NotingLoader.note_loaded(self.path, "")
        try:
            super().exec_module(module)
        except Exception as error:
            _NotingLoader.note_loaded(self.path, repr(error))
            raise
        _NotingLoader.note_loaded(self.path, IMPORTED)


class InstrumentedFinder:
    """Finds the project's native modules in the build. It comes before the finders of editable installs."""

    def __init__(self, modules: dict[str, str], packages: Packages) -> None:
        self._modules = modules
        self._packages = packages
        # Plain libraries at the top of a wheel, which its Python code finds beside itself, or with `find_spec`.
        sites = {site for site, _, _ in packages.values()}
        shared = ((file.partition(".")[0], site) for site in sites for file in os.listdir(site) if file.endswith(".so"))
        self._top_libraries = {name: site for name, site in shared if name not in modules}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in before_import:
            before_import[name]()
        if name in self._modules and os.path.exists(self._modules[name]):  # A test may hide it, to try a fallback.
            return self._native(name, self._modules[name])
        *parents, _ = parts = name.split(".")
        if parts[0] not in self._packages:
            return PathFinder.find_spec(name, [self._top_libraries[name]]) if name in self._top_libraries else None
        site, whole, libraries = self._packages[parts[0]]
        if any(os.path.exists(os.path.join(site, *parts[:count], "__init__.py")) for count in range(1, len(parts))):
            return self._unbuilt(name, path) if os.path.isdir(os.path.join(site, *parents)) else None
        built = PathFinder.find_spec(name, [os.path.join(site, *parents)])
        if built is None or built.origin is None:
            return None  # A namespace, which other distributions share. Each package in it comes here again.
        if whole or site in self._top_libraries.values():
            return built
        own = [library for library in libraries if library.startswith("/".join([*parts, ""]))]
        return None if self._usual_package_suffices(name, path, own) else built

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        return _distributions((site for site, whole, _ in self._packages.values() if whole), context)

    def _unbuilt(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Finds an extension module that lies in the package but was not built, so that its import is noted too."""
        usual = PathFinder.find_spec(name, path)
        loader = usual and usual.loader
        return self._native(name, loader.path) if isinstance(loader, ExtensionFileLoader) else None

    def _native(self, name: str, file: str) -> ModuleSpec:
        loader = _NotingLoader(name, file)
        spec = ModuleSpec(name, loader, origin=file)
        spec.has_location = True
        if loader.is_package(name):
            spec.submodule_search_locations = [os.path.dirname(file)]
        return spec

    def _usual_package_suffices(self, name: str, path: Sequence[str] | None, libraries: list[str]) -> bool:
        """Whether the other finders find this package, with these libraries in it."""
        others = (each for each in sys.meta_path if not isinstance(each, InstrumentedFinder | WheelFinder))
        usual = next(filter(None, (each.find_spec(name, path) for each in others if hasattr(each, "find_spec"))), None)
        if usual is None or usual.origin is None:
            return False
        # A package that opens a library beside itself first looks whether the file is there.
        folder = os.path.dirname(usual.origin)
        return all(os.path.exists(os.path.join(folder, library[len(name) + 1 :])) for library in libraries)


class WheelFinder:
    """Finds what only the build has, such as a generated `_version.py`, or only the checkout. It comes last."""

    def __init__(self, packages: Packages) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        *parents, _ = parts = name.split(".")
        if parts[0] not in self._packages:
            return None
        site, whole, _ = self._packages[parts[0]]
        # Tests that lie inside a package are often left out of its wheel.
        roots = [site, *sys.path] if whole and any(part.startswith(("test", "conftest")) for part in parts) else [site]
        return PathFinder.find_spec(name, [os.path.join(root, *parents) for root in roots])

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        return _distributions((site for site, whole, _ in self._packages.values() if not whole), context)
