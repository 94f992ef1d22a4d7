"""The last words of the C and C++ libraries: heap checks, failed assertions and uncaught exceptions."""

from __future__ import annotations

import re

from pytest_sanitize.model import Finding, Frame, Role
from pytest_sanitize.parse.frames import path_start
from pytest_sanitize.parse.reader import Reader

_BACKTRACE_SYMBOL = re.compile(r"([^\s(\[]{1,500}) ?(?:\((\w*)(?:\+0x([0-9a-f]{1,16}))?\))? ?\[0x[0-9a-f]+\]$")


def backtrace_symbol(text: str) -> Frame | None:
    """A line of backtrace_symbols(3): `module(function+0x1a)[0x7f00]`. Its addresses are return addresses."""
    match = _BACKTRACE_SYMBOL.match(text.strip())
    if not match:
        return None
    offset = int(match[3], 16) - 1 if match[3] and not match[2] else None
    return Frame(match[2] or None, module=match[1], offset=offset)


class HeapReader(Reader):
    cues = ("(): ", "corrupt", "*** ")
    headline = re.compile(
        r"(?:\*{0,3} ?(?:Error in [`'][^\n]{0,300}?'|glibc detected \*{0,3} ?[^:]{0,300}): )?(?P<what>"
        r"(?:free|malloc|realloc|calloc|munmap_chunk|mremap_chunk|malloc_consolidate|tcache_thread_shutdown"
        r"|int_mallinfo|_int_memalign)\(\): (?:invalid|corrupted|double free|unaligned|memory corruption|unsorted"
        r"|smallbin|largebin|mismatching|too many chunks)[\w .>-]{0,60}(?:\([\w !]{1,20}\))?"
        r"|double free or corruption(?: \([\w!]{1,10}\))?"
        r"|corrupted size vs\. prev_size(?: in fastbins| while consolidating)?"
        r"|corrupted double-linked list(?: \(not small\))?"
        r"|(?:stack smashing|buffer overflow) detected(?= \*\*\*| ?: )"
        r"|(?<=malloc: \*\*\* )error for object 0x\w+: [\w -]{1,100}"
        r")"
    )
    patience = 4

    def __init__(self, headline: re.Match[str]) -> None:
        super().__init__(headline)
        self._what = headline["what"]
        self._stack = self.begin(Role.ERROR)

    def take(self, text: str) -> bool:
        if frame := backtrace_symbol(text):
            self._stack.add(frame)
        return bool(frame) or "Backtrace:" in text

    def finding(self) -> Finding:
        return self.build("glibc", "double-free" if "double free" in self._what else "heap-corruption", self._what)


class AssertReader(Reader):
    cues = ("ssertion ",)
    headline = re.compile(
        r"(?<=[A-Za-z+]):(?P<line>\d{1,9}): (?:(?P<function>[^`]{1,2000}?):? )??"
        r"(?:Assertion|libc\+\+ Hardening assertion) "
        r"(?P<quote>[`'\"\u2018]?)(?P<test>.{1,1000}?)['`\"\u2019]? failed(?:\.|$|: )"
        r"|Assertion failed: \(?(?P<test2>.{1,1000}?)\)?, (?:function (?P<function2>.{1,300}?), )?"
        r"file (?P<file2>.{1,500}?), line (?P<line2>\d{1,9})"
        r"|Assertion failed: (?P<test3>.{1,1000}) "
        r"\((?P<file3>[^:]{1,500}): (?P<function3>\w{1,200}): (?P<line3>\d{1,9})\)"
        r"|Fatal glibc error: malloc assertion failure in (?P<heap>\w+)"
    )
    patience = 0

    def __init__(self, headline: re.Match[str]) -> None:
        super().__init__(headline)
        self._match = headline
        self.done = True

    def take(self, text: str) -> bool:
        return False

    def finding(self) -> Finding:
        def part(name: str) -> str | None:
            groups = self._match.groupdict()
            return groups.get(name) or groups.get(f"{name}2") or groups.get(f"{name}3")

        if part("heap"):
            return self.build("glibc", "heap-corruption", f"malloc's own assertion failed in {part('heap')}")
        # glibc puts the program's name and a colon before the path.
        _, colon, after_program = self.lead.rpartition(": ")
        file = part("file") or (after_program.strip() if colon else self.lead[path_start(self.lead) :])
        function = part("function")
        if file == "malloc.c" and function in ("sysmalloc", "sYSMALLOc", "_int_malloc", "_int_free", "__libc_malloc"):
            return self.build("glibc", "heap-corruption", f"malloc's own assertion failed in {function}")
        self.begin(Role.ERROR).add(Frame(function, file or None, int(part("line") or 0) or None))
        from_cxx_library = not (
            part("quote") == "`" or part("file3") or (colon and part("line") == self._match["line"])
        )
        return self.build(
            "cxx" if from_cxx_library else "glibc", "assertion-failed", f"assertion `{part('test')}` failed"
        )


class TerminateReader(Reader):
    cues = ("terminat",)
    headline = re.compile(
        r"terminate called (?:after throwing an instance of ['\u2018]?(?P<type>[^'\u2019]*)"
        r"|(?P<how>without an active exception|recursively|throwing an exception))"
        r"|(?:libc\+\+abi(?:\.dylib)?: )?terminating (?:with|due to) (?:uncaught|unexpected) "
        r"(?:exception of type (?P<rest>.*)|foreign exception)"
    )
    patience = 4

    def __init__(self, headline: re.Match[str]) -> None:
        super().__init__(headline)
        self._message = headline["type"] or headline["rest"] or headline[0]
        self.done = not headline["type"]

    def claims(self, text: str) -> bool:
        return "terminate called recursively" in text or "what():" in text

    def take(self, text: str) -> bool:
        _, found, what = text.partition("what():")
        if found:
            self._message += f": {what.strip()}"
            self.done = True
        return bool(found) or self.claims(text)

    def finding(self) -> Finding:
        return self.build("cxx", "uncaught-exception", self._message)
