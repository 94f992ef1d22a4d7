"""lldb's stops and backtraces."""

from __future__ import annotations

import re

from pytest_sanitize.model import Finding, Frame, Role
from pytest_sanitize.parse.frames import known, position
from pytest_sanitize.parse.reader import Reader, signal_kind

_FRAME = re.compile(r"frame #?(\d{1,6}): 0x[0-9a-f]+(?: ([^`]{1,300})`(.*)| ?(.*))")
_THREAD = re.compile(r"thread #?(\d+)[,:]|^\s*thread #(\d+)$")
_AT = re.compile(r" at ([^\"()]{1,1000}:\d{1,9})$")
_GLUED = re.compile(r"(\S{1,200}?\.(?:dylib|so))\\?(.*)")  # Markdown ate the backquote.
_TAGS = re.compile(r"(?: \[(?:opt|artificial|inlined)\])+$")
_ARGUMENTS = re.compile(r"\((?:\w+=|=).*| \+ \d+$")
_EXCEPTIONS = {
    "EXC_BAD_ACCESS": "segv",
    "EXC_BAD_INSTRUCTION": "ill",
    "EXC_ARITHMETIC": "fpe",
    "EXC_BREAKPOINT": "trap",
}


class LldbReader(Reader):
    cues = ("stop reason = ",)
    headline = re.compile(
        r"(?:\* )?(?:thread #?(?P<thread>\d+)[,:].{0,600}?)?stop reason = "
        rf"(?P<reason>(?:signal (?P<signal>SIG[A-Z]+)|(?P<exception>{'|'.join(_EXCEPTIONS)})"
        r"|(?P<assertion>hit program assert)|Exception 0xc0000005).*)"
    )
    patience = 60

    def __init__(self, headline: re.Match[str]) -> None:
        super().__init__(headline)
        self._headline = headline
        self._stack = self.begin(Role.ERROR, f"thread {headline['thread']}" if headline["thread"] else "")
        self._number = -1

    def claims(self, text: str) -> bool:
        """`bt` repeats the stop's headline."""
        again = self.headline.search(text)
        return bool(again and again["reason"] == self._headline["reason"])

    def take(self, text: str) -> bool:
        if frame := _FRAME.search(text):
            number = int(frame[1])
            if number == 0:
                self._stack.frames.clear()
            elif number <= self._number:
                return True  # `up` or `frame select`.
            self._number = number
            self._stack.add(_frame(frame[2], frame[3] or frame[4] or ""))
        elif thread := _THREAD.search(text):
            label = f"thread {thread[1] or thread[2]}"
            known_stack = next((stack for stack in self.stacks if stack.label == label), None)
            self._stack = known_stack or self.begin(Role.THREAD, label)
        else:
            return "(lldb)" in text or self.claims(text)
        return True

    def finding(self) -> Finding | None:
        headline = self._headline
        if headline["signal"]:
            kind = signal_kind(headline["signal"])
        else:
            kind = "abort" if headline["assertion"] else _EXCEPTIONS.get(headline["exception"], "segv")
        return self.build("lldb", kind, headline["reason"]) if kind else None


def _frame(module: str | None, text: str) -> Frame:
    if module is None and (glued := _GLUED.match(text)):
        module, text = glued[1], glued[2]
    text = _TAGS.sub("", text)
    file, line, column = position("")
    if at := _AT.search(text[-1100:]):
        file, line, column = position(at[1])
        text = text[: len(text) - len(at[0])]
    function = _ARGUMENTS.sub("", text.rpartition(" [inlined] ")[2])
    return Frame(known(function), file, line, known(module), column)
