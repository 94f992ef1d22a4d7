"""Starts the hooks that lie beside it. Every Python of a build runs this as its `sitecustomize`."""

import os
import sys


def _install_hooks(folder: str) -> None:
    for name in os.listdir(folder):
        if name.endswith("_hook.py"):
            __import__(name[: -len(".py")]).install()


def _run_hidden_sitecustomize(folder: str) -> None:
    """Runs the interpreter's own `sitecustomize`, if it has one."""
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec(__name__, [other for other in sys.path if other != folder])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    _install_hooks(os.path.dirname(__file__))
    _run_hidden_sitecustomize(os.path.dirname(__file__))
