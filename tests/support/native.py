"""Runs pytest on CMake and Meson projects as a user would, and reads its JSON report."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent
from typing import Any

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "native_fixtures"
PROBE = FIXTURES / "meson_tests" / "probe.c"


@dataclass(frozen=True)
class Result:
    status: int
    output: str
    report: dict[str, Any]

    @property
    def ids(self) -> list[str]:
        return [test["nodeid"] for test in self.report["tests"]]

    @property
    def outcomes(self) -> dict[str, str]:
        return {test["nodeid"].rpartition("::")[2]: test["outcome"] for test in self.report["tests"]}

    def test(self, ending: str) -> dict[str, Any]:
        found = [test for test in self.report.get("tests", ()) if test["nodeid"].endswith(ending)]
        assert len(found) == 1, self.output
        return found[0]

    def findings(self, ending: str) -> list[dict[str, Any]]:
        return [found for found in self.report["findings"] if found["fingerprint"] in self.test(ending)["findings"]]

    def kinds(self, ending: str) -> list[str]:
        return [found["kind"] for found in self.findings(ending)]


@dataclass(frozen=True)
class Sandbox:
    """A cache that several runs share, so that a project is built once."""

    directory: Path

    def environment(self, **variables: str) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GITHUB_"))}
        plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p sanitize", "COLUMNS": "160"}
        compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.directory / "bytecode")}
        return {**inherited, **plain, **compiled, "XDG_CACHE_HOME": str(self.directory / "cache"), **variables}

    def _run(self, command: list[str], cwd: Path, report: Path, input: str, **variables: str) -> Result:
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=cwd,
            env=self.environment(**variables),
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=600,
        )
        return Result(done.returncode, done.stdout, json.loads(report.read_bytes()) if report.exists() else {})

    def pytest(self, cwd: Path, tools: str, *arguments: str, **variables: str) -> Result:
        report = Path(tempfile.mkdtemp(dir=self.directory), "report.json")
        options = [f"--sanitize={tools}", f"--sanitize-report={report}", "-Werror"]
        if not any("--sanitize-repeat" in argument for argument in arguments):
            options.append("--sanitize-reruns=0")
        return self._run(["pytest", *options, *arguments], cwd, report, "", **variables)

    def collected(self, cwd: Path, tools: str, *arguments: str) -> list[str]:
        output = self.pytest(cwd, tools, "--collect-only", "-q", *arguments).output
        return [line for line in output.splitlines() if "::" in line]

    def command(self, cwd: Path, verb: str, *arguments: str, input: str = "") -> Result:
        report = Path(tempfile.mkdtemp(dir=self.directory), "report.json")
        options = [f"--report={report}"] if verb == "run" else []
        return self._run(["pytest_sanitize", verb, *options, *arguments], cwd, report, input)

    def copy(self, fixture: str) -> Path:
        return Path(shutil.copytree(FIXTURES / fixture, self.directory / fixture))

    def project(self, name: str, cmake: str, files: dict[str, str] | None = None, language: str = "C") -> Path:
        """A CMake project that has probe.c among its files."""
        root = self.directory / name
        opening = f"cmake_minimum_required(VERSION 3.22)\nproject(sample {language})\nenable_testing()\n"
        texts = {"CMakeLists.txt": opening + dedent(cmake), "probe.c": PROBE.read_text(), **(files or {})}
        for relative, text in texts.items():
            (root / relative).parent.mkdir(parents=True, exist_ok=True)
            (root / relative).write_text(dedent(text), encoding="utf-8")
            (root / relative).chmod(0o755 if relative.endswith(".sh") else 0o644)
        return root
