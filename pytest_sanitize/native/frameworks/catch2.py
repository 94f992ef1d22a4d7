"""Catch2, versions 2 and 3."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from pytest_sanitize.model import Outcome
from pytest_sanitize.native.frameworks.protocol import (
    Arguments,
    Ask,
    Case,
    CaseResult,
    GarbledListing,
    Transcript,
    line_number,
    number,
    take_options,
    text_of,
    written,
    xml_events,
)

_PRESENTATION = ("-r", "--reporter", "-o", "--out", "-d", "--durations", "-v", "--verbosity", "-x", "--abortx")
_SELECTING = ("-f", "--input-file", "--shard-count", "--shard-index")
_VALUED = (
    *("-n", "--name", "-w", "--warn", "-D", "--min-duration", "-c", "--section", "-g", "--generator-index"),
    *("--order", "--rng-seed", "--use-colour", "--colour-mode", "--wait-for-keypress", "--benchmark-samples"),
    *("--benchmark-resamples", "--benchmark-confidence-interval", "--benchmark-warmup-time"),
)
_FLAGS = (
    *("-s", "--success", "-b", "--break", "-e", "--nothrow", "-i", "--invisibles", "-#", "--filenames-as-tags"),
    *("--skip-benchmarks", "--benchmark-no-analysis", "--allow-running-no-tests"),
)


class Catch2:
    name = "Catch2"
    symbols: tuple[bytes, ...] = (b"_ZN5Catch7AutoRegC",)
    type_names: tuple[bytes, ...] = (b"N5Catch12ITestInvokerE",)
    overridden: tuple[str, ...] = ("XML_OUTPUT_FILE", "TESTBRIDGE_TEST_ONLY")
    progress = "results.xml"
    case_start = b"<TestCase "

    def split(self, arguments: Sequence[str]) -> Arguments:
        files, rest = take_options(take_options(arguments, _PRESENTATION, ("-a", "--abort"))[1], _SELECTING)
        others, rest = take_options(rest, _VALUED, _FLAGS)
        specs = []
        for before, argument in zip(["", *rest], rest, strict=False):
            # What follows an option of the project's own is taken for its value.
            if argument.startswith("-") or (before.startswith("-") and "=" not in before):
                others.append(argument)
            else:
                specs.append(argument)
        single = None
        if len(specs) == 1 and not files and re.fullmatch(r'(\\.|[^\\,\[*~"])+', specs[0]):
            single = re.sub(r"\\(.)", r"\1", specs[0])
        return Arguments((*files, *specs), tuple(others), single)

    def list_cases(self, ask: Ask, selection: Sequence[str], scratch: Path) -> list[Case]:
        output = ask([*selection, "--list-test-names-only", "--verbosity", "high"])
        lines = re.findall(r"^(.*)\t@(.*):(\d+)$", output, re.MULTILINE)
        names = [(name[1:-1] if name.startswith('"#') else name, file, line) for name, file, line in lines]
        if not names and output.strip():
            names = _listed_by_version_3(ask([*selection, "--list-tests", "--reporter", "xml"]))
        return [Case(name.strip(), name.strip(), file, line_number(line)) for name, file, line in names]

    def select(self, cases: Sequence[Case]) -> list[str]:
        # Quoted, or a name that begins with a dash would be an option.
        names = ['"' + re.sub(r'([\\,\[\]"])', r"\\\1", case.key) + '"' for case in cases]
        return [",".join(names) or "[pytest-sanitize-selects-nothing]"]

    def record(self, scratch: Path) -> list[str]:
        return ["--reporter", "xml", "--durations", "yes", "--out", str(scratch / self.progress)]

    def read(self, scratch: Path) -> Transcript:
        finished, running = {}, None
        for event, element in xml_events(written(scratch / self.progress)):
            if element.tag == "FatalErrorCondition":  # Catch2 closes the case, and then lets the signal kill it.
                break
            if element.tag == "TestCase" and event == "start":
                running = element.get("name", "").strip()
            elif element.tag == "TestCase" and running is not None:
                finished[running], running = _result(element), None
        return Transcript(finished, running)


def _listed_by_version_3(output: str) -> list[tuple[str, str, str]]:
    for event, element in xml_events(output[max(output.find("<?xml"), 0) :]):
        if event == "end" and element.tag == "MatchingTests":
            return [
                (text_of(case.find("Name")), text_of(case.find("*/File")), text_of(case.find("*/Line")))
                for case in element.iter("TestCase")
            ]
    raise GarbledListing


def _result(case: Element) -> CaseResult:
    overall = case.find("OverallResult")
    if overall is None:
        return CaseResult(Outcome.FAILED, "Catch2 recorded no result")
    output = "\n".join(filter(None, map(text_of, overall)))
    duration = number(overall.get("durationInSeconds"))
    if overall.get("success") != "true":
        return CaseResult(Outcome.FAILED, "\n".join(_failures(case)) or "the case failed", output, duration)
    if (skip := case.find(".//Skip")) is not None:
        return CaseResult(Outcome.SKIPPED, text_of(skip), output, duration)
    return CaseResult(Outcome.PASSED, "", output, duration)


def _failures(parent: Element) -> Iterator[str]:
    for element in parent:
        place = f"{element.get('filename')}:{element.get('line')}"
        if element.tag == "Section":
            if inner := list(_failures(element)):
                yield f"in section {element.get('name')}:"
                yield from inner
        elif element.tag == "Expression" and element.get("success") != "true":
            yield f"{place}: {element.get('type')}( {text_of(element.find('Original'))} ) failed"
            if thrown := text_of(element.find("Exception")):
                yield f"  threw: {thrown}"
            else:
                yield f"  with: {text_of(element.find('Expanded'))}"
        elif element.tag in ("Failure", "Exception"):
            yield f"{place}: {'threw: ' if element.tag == 'Exception' else ''}{text_of(element)}"
        elif element.tag == "Info":
            yield f"info: {text_of(element)}"
