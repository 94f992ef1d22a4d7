"""The program that a build runs as its compiler: it rewrites the arguments, and keeps objects for the next build.

It starts once for each source file, without site-packages, so it imports next to nothing, and nothing of ours.
"""

import marshal
import os
import sys

SOURCES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".cp", ".C")
_HEADERS = (".h", ".hh", ".hpp", ".hxx")
_FORTRAN = (".f", ".for", ".ftn", ".f90", ".f95", ".f03", ".f08")
_OTHER_SOURCES = (".S", ".s", ".sx", ".i", ".ii", ".cppm", *_HEADERS, *_FORTRAN, *map(str.upper, _FORTRAN))
_WITH_VALUE = {
    *("-o", "-x", "-I", "-D", "-U", "-L", "-l", "-u", "-z", "-T", "-B", "-MF", "-MT", "-MQ", "-include", "-imacros"),
    *("-isystem", "-iquote", "-idirafter", "-isysroot", "-include-pch", "-target", "--sysroot", "--param"),
    *("-Xlinker", "-Xclang", "-Xassembler", "-Xpreprocessor", "-mllvm", "-J"),
}
_DROPPED = {
    *("-s", "-g0", "-g1", "-gline-tables-only", "-gsplit-dwarf", "-fwrapv", "-fwrapv-pointer", "-ftrapv"),
    *("-fno-strict-overflow", "-fuse-linker-plugin", "-fno-fat-lto-objects", "-fwhole-program-vtables"),
    *("-shared-libsan", "-shared-libasan", "-static-libsan", "-static-libasan", "-static-libubsan", "-static-libtsan"),
    *("-fno-asynchronous-unwind-tables", "-fno-unwind-tables"),
}
_DROPPED_PREFIXES = (
    *("-flto", "-fsanitize=", "-fsanitize-trap", "-fsanitize-undefined-trap", "-fsanitize-minimal-runtime"),
    *("-fno-sanitize-recover", "-D_FORTIFY_SOURCE", "-Wp,-D_FORTIFY_SOURCE", "-Wp,-U_FORTIFY_SOURCE"),
    *("-fdebug-prefix-map=", "-ffile-prefix-map=", "-fprofile-use"),
)
_DROPPED_LINKER = {"-s", "-S", "-x", "--strip-all", "--strip-debug", "--discard-all", "--no-undefined", "-zdefs"}
_DROPPED_LINKER |= {"--no-allow-shlib-undefined", "--fatal-warnings", "--icf=all", "--icf=safe"}
_PROBE_PLACES = ("/CMakeScratch/", "/CMakeTmp/", "/CompilerId", "/FortranCInterface/", "/meson-private/", "/conftest.")
# These read or write files that the compiler's list of dependencies leaves out.
_UNCACHEABLE = (
    *("-include-pch", "-fmodule", "--coverage", "-fprofile", "-ftest-coverage", "-save-", "-Wp,-M"),
    *("-fplugin", "-fsanitize-ignorelist", "-fsanitize-blacklist", "-specs", "@"),
)
_PRECOMPILED = "objects/precompiled"  # This file exists once the build has precompiled a header.


class Settings:
    """The settings that `CompilerWrapper.install` wrote. A dataclass would double the start-up time."""

    directory: str
    compilers: dict[str, list[str]]  # The real commands for "c", "c++" and "fortran".
    compile: list[str]  # Our flags for compiling, and then for the two kinds of link.
    link_shared: list[str]
    link_executable: list[str]
    debug_paths: list[str]  # Flags that make debug information name the checkout, and not its copy.
    user: list[str]  # From --sanitize-cflags.
    rtti: list[str]  # Flags for code that has RTTI.
    generated: list[tuple[str, str]]  # Each is a generator of C, and a flag for what it wrote.
    marks: list[str]  # Flags that record that a source has its language's own checks.
    switches: list[str]  # The names of whole sanitizers in `-fsanitize=`, which a project may not switch off.
    sanitizing: bool
    roots: tuple[str, ...]  # The directories that hold the project's sources.
    salt: str | None  # A kept object is reused only under the same salt. None: keep no objects and no journal.

    def __init__(self, directory: str, language: str) -> None:
        with open(os.path.join(directory, "settings"), "rb") as stream:
            common = marshal.load(stream)
        vars(self).update(common, directory=directory, **common.get(language, {}))


class Call:
    """A compiler's command line, split into its inputs, its output and its kind of work."""

    def __init__(self, arguments: list[str]) -> None:
        self.arguments = arguments
        self.inputs: list[str] = []
        self.values: dict[str, str] = {}
        self.linked: dict[str, list[str]] = {"-L": [], "-l": []}
        words = iter(arguments)
        for word in words:
            if word[:2] in self.linked:
                self.linked[word[:2]].append(word[2:] or next(words, ""))
            elif word in _WITH_VALUE:
                self.values[word] = next(words, "")
            elif word.startswith(("-o", "-MF")):
                option = "-o" if word.startswith("-o") else "-MF"
                self.values[option] = word[len(option) :]
            elif word == "-" or not word.startswith("-"):
                self.inputs.append(word)
        self.output = self.values.get("-o", "")
        self.sources = [name for name in self.inputs if "-x" in self.values or name.endswith(SOURCES + _OTHER_SOURCES)]
        stops = {"-c", "-S", "-E", "-M", "-MM", "-fsyntax-only", "-r"}.intersection(arguments)
        self.links = not stops and not self.values.get("-x", "").endswith("-header")
        headers = self.values.get("-x", "").endswith("-header") or any(name.endswith(_HEADERS) for name in self.inputs)
        self.precompiles = headers and stops <= {"-c"}
        self.makes_object = stops == {"-c"}

    def libraries(self) -> list[str]:
        """The files that `-l` may stand for, outside the system's own directories."""
        folders = [*self.linked["-L"], *filter(None, os.environ.get("LIBRARY_PATH", "").split(":"))]
        names = [name[1:] for name in self.linked["-l"] if name.startswith(":")]
        names += [f"lib{name}{suffix}" for name in self.linked["-l"] for suffix in (".so", ".a")]
        return list(filter(os.path.isfile, (os.path.join(folder, name) for folder in folders for name in names)))


def _expanded(arguments: list[str]) -> list[str]:
    """The arguments with response files read in, except a file so large that it would not fit on a command line."""
    words: list[str] = []
    for word in arguments:
        if word.startswith("@") and os.path.isfile(word[1:]) and os.path.getsize(word[1:]) < 500_000:
            import shlex

            words += shlex.split(os.fsdecode(_read(word[1:])))
        else:
            words.append(word)
    return words


def _read(path: str, size: int = -1) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read(size)
    except OSError:
        return b""


def _for_linker(words: list[str]) -> list[str]:
    """The parts of a `-Wl,` option, without those that strip symbols or refuse undefined ones."""
    joined = "\0".join(["", *words, ""]).replace("\0-z\0defs\0", "\0")
    return [word for word in joined.split("\0")[1:-1] if word not in _DROPPED_LINKER]


def _generator(source: str) -> str | None:
    """The program that wrote a source file, if it is one that we know."""
    if os.path.basename(source).startswith("__native"):
        return "mypyc"
    return "cython" if b"Generated by Cython" in _read(source, 200) else None


def _gets_checks(source: str, language: str) -> bool:
    """Whether a source's language can check its indexing. Cython's output does only if `cython_hook` saw it."""
    if _generator(source) == "cython":
        return b"__Pyx_CheckedIndex" in _read(source)
    if source.lower().endswith(_FORTRAN):
        return language == "fortran"
    return source.endswith(SOURCES) and (language == "c++" or not source.endswith(".c"))


def _files_named(name: str, folder: str) -> list[str]:
    """The paths of that name below a folder. `os.walk` would follow links, and so mark every neighbour as visited."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return []
    below = (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
    found = [entry.path for entry in entries if entry.name == name]
    return found + [path for each in below for path in _files_named(name, each)]


def _paths_of_copies(sources: list[str], roots: tuple[str, ...]) -> list[str]:
    """Flags that make debug information name the original of a source that was copied to TMPDIR, as by `f2py -c`."""
    flags = []
    for source in sources if roots and os.environ.get("TMPDIR") else ():
        path, name = os.path.abspath(source), os.path.basename(source)
        if path.startswith(os.environ["TMPDIR"]) and not path.startswith(roots):
            namesakes = _files_named(name, roots[0])
            flags += [f"-fdebug-prefix-map={source}={each}" for each in namesakes if _read(each) == _read(path)][:1]
    return flags


def rewrite(call: Call, settings: Settings, language: str) -> list[str]:
    """The project's flags without those that hide defects, then ours, then the user's."""
    # A setup script that tries a flag on a small file outside the project relies on -Werror.
    is_probe = (
        settings.salt is not None
        and bool(call.sources)
        and not any(
            os.path.abspath(name).startswith(settings.roots) or len(_read(name, 2048)) == 2048 for name in call.sources
        )
    )
    kept: list[str] = []
    checks_left_out: list[str] = []
    whole_sanitizers = ("all", *settings.switches)
    words = iter(call.arguments)
    for word in words:
        if word in _WITH_VALUE:
            value = next(words, "")
            if not (word == "-Xlinker" and value in _DROPPED_LINKER) and (word, value) != ("-z", "defs"):
                kept += [word, value]
        elif word.startswith("-Wl,"):
            if parts := _for_linker(word.split(",")[1:]):
                kept.append(",".join(["-Wl", *parts]))
        elif word.startswith("-fno-sanitize="):
            if checks := [name for name in word.partition("=")[2].split(",") if name not in whole_sanitizers]:
                checks_left_out.append("-fno-sanitize=" + ",".join(checks))
        elif word.startswith("-fsanitize=") and "fuzzer" in word.partition("=")[2].split(","):
            kept += ["-fsanitize=fuzzer", "-lm"]  # It brings `main`, and with a shared runtime not the libm it needs.
        elif word == "-MMD":  # It leaves out the headers of `-isystem` folders, which may be the project's.
            kept.append("-MD")
        elif word.startswith("-Werror"):
            if is_probe or "implicit-function" in word:
                kept.append(word)
        elif not (
            word in _DROPPED or word.startswith(_DROPPED_PREFIXES) or (settings.sanitizing and word == "-static")
        ):
            kept.append(word)
    if call.sources or not call.links:
        kept += settings.compile + settings.debug_paths + _paths_of_copies(call.sources, settings.roots)
    else:
        kept = [word for word in kept if word != "-fno-rtti"]  # Some of the objects may have it.
    if call.links:
        kept += settings.link_shared if "-shared" in kept or "--shared" in kept else settings.link_executable
    # clang refuses the check of dynamic types without RTTI. A link needs it too, to get that check's runtime.
    compiler = settings.compilers[language]
    rtti = [word for word in (*compiler, *kept, *settings.user) if word in ("-frtti", "-fno-rtti")]
    if rtti[-1:] != ["-fno-rtti"]:
        kept += settings.rtti
    kept += [flag for generator, flag in settings.generated if generator in map(_generator, call.sources)]
    if settings.marks and any(_gets_checks(name, language) for name in call.sources):
        kept += settings.marks
    return kept + checks_left_out + settings.user


def _run(command: list[str]) -> tuple[int, bytes]:
    """Runs the compiler, and returns its status and its diagnostics. The build is shown those too."""
    reader, writer = os.pipe()
    pid = os.posix_spawn(command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 2)])
    os.close(writer)
    with open(reader, "rb") as stream:
        text = stream.read()
    sys.stderr.buffer.write(text)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return (128 - status if status < 0 else status), text


def _prerequisites(rule: bytes) -> list[str]:
    """The absolute paths of the inputs in a make rule, as `-MD` writes it."""
    text = os.fsdecode(rule).replace("\\\n", " ").partition("\n")[0].partition(": ")[2]
    names = text.replace("\\ ", "\0").replace("\\#", "#").replace("$$", "$").split()
    return [os.path.join(os.getcwd(), name.replace("\0", " ")) for name in names]


def _hash(data: bytes) -> str:
    try:
        from _blake2 import blake2b  # hashlib takes longer to load OpenSSL than all the rest takes to run.
    except ImportError:
        from hashlib import blake2b
    return blake2b(data, digest_size=16).hexdigest()


def _state(path: str, settings: Settings) -> str:
    """A value that changes when the file does. The project's files are copied for each build, so those are hashed."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return _hash(_read(path)) if path.startswith(settings.roots) else f"{status.st_size}:{status.st_ctime_ns}"


def _write(path: str, data: bytes) -> None:
    draft = f"{path}.{os.getpid()}"
    with open(draft, "wb") as stream:
        stream.write(data)
    os.replace(draft, path)


def _compile(command: list[str], call: Call, settings: Settings) -> tuple[int, bytes, list[str]]:
    """Makes one object, or restores it if its inputs are unchanged. Returns the status, diagnostics and inputs."""
    included = [os.environ.get(name) for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")]
    slot = os.path.join(settings.directory, "objects", _hash(ascii((command, os.getcwd(), included)).encode()))
    own_rule = "-MD" in command
    rule_file = (
        call.values.get("-MF", os.path.splitext(call.output)[0] + ".d") if own_rule else f"{slot}.{os.getpid()}d"
    )
    # gcc uses a precompiled header with no flag to show it, and then lists none of the headers in it.
    precompiled = os.path.exists(os.path.join(settings.directory, _PRECOMPILED))
    cacheable = not precompiled and not any(word.startswith(_UNCACHEABLE) for word in command)
    try:
        salt, states, rule, code, check = marshal.loads(_read(slot))
    except (EOFError, ValueError, TypeError):
        pass
    else:
        if salt == settings.salt and check == _hash(code) and all(_state(p, settings) == s for p, s in states.items()):
            _write(call.output, code)
            if own_rule:
                _write(rule_file, rule)
            os.utime(slot)
            return 0, b"", list(states)
    _write(f"{slot}.started", b"")
    started = os.stat(f"{slot}.started").st_ctime_ns
    os.unlink(f"{slot}.started")
    status, text = _run(command if own_rule else [*command, "-MD", "-MF", rule_file])
    rule = _read(rule_file)
    if not own_rule and os.path.exists(rule_file):
        os.unlink(rule_file)
    read = _prerequisites(rule)
    states = {path: _state(path, settings) for path in read}
    if status == 0 and cacheable and read and all(states.values()):
        code = _read(call.output)
        settled = all(os.stat(path).st_ctime_ns <= started for path in read)
        if code and settled and not any(b".incbin" in _read(p) for p in read if p.startswith(settings.roots)):
            _write(slot, marshal.dumps((settings.salt, states, rule, code, _hash(code))))
    return status, text, read


def begin_call(directory: str, arguments: list[str]) -> Call:
    """Takes the wrapper off PATH, since the real compiler may itself be a wrapper that looks for the next one there."""
    ours = os.path.join(directory, "bin")
    os.environ["PATH"] = ":".join(part for part in os.environ.get("PATH", os.defpath).split(":") if part != ours)
    return Call(_expanded(arguments))


def is_configure_probe(call: Call) -> bool:
    """A runtime defines the functions that it intercepts, so an instrumented probe would find some that libc lacks."""
    places = [os.path.abspath(name) for name in (*call.inputs, call.output) if name]
    return not call.inputs or any(mark in place for place in places for mark in _PROBE_PLACES)


def _is_for_cargo_itself() -> bool:
    """Whether a crate's build script is compiling C for another build script or a macro, which must stay plain."""
    output = os.environ.get("OUT_DIR", "") if "CARGO_CFG_TARGET_OS" in os.environ else ""
    return bool(output) and os.environ.get("CARGO_BUILD_TARGET", "") not in output


def main(directory: str, language: str, arguments: list[str]) -> int:
    settings, call = Settings(directory, language), begin_call(directory, arguments)
    compiler = settings.compilers.get(language)
    if not compiler:
        message = b"c++: error: no C++ compiler matches the C compiler; install it, or set CXX\n"
        sys.stderr.buffer.write(message)
        return _add_to_journal(settings, call, [], 127, message, [])
    if is_configure_probe(call) or _is_for_cargo_itself():
        os.execv(compiler[0], [*compiler, *arguments])
    command = [*compiler, *rewrite(call, settings, language)]
    if settings.salt is None:
        os.execv(command[0], command)
    if call.precompiles:
        _write(os.path.join(directory, _PRECOMPILED), b"")
    if call.makes_object and call.output and len(call.inputs) == 1 and call.inputs[0].endswith(SOURCES):
        status, text, read = _compile(command, call, settings)
    else:
        status, text = _run(command)
        read = [os.path.abspath(name) for name in (*call.inputs, *call.libraries())]
        if call.links and call.sources and status == 0:
            read += _headers(command, call)
    return _add_to_journal(settings, call, command, status, text, read)


def _add_to_journal(
    settings: Settings, call: Call, command: list[str], status: int, text: bytes, read: list[str]
) -> int:
    """Adds the call to the journal, in one write, since compilers run side by side."""
    sources = [os.path.abspath(name) for name in call.sources]
    output, shared = os.path.abspath(call.output), "-shared" in call.arguments
    entry = (status, sources, output, shared, text if status else b"", read, command if status else [], os.getcwd())
    with open(os.path.join(settings.directory, "journal"), "ab", buffering=0) as journal:
        journal.write(marshal.dumps(entry))
    return status


def _headers(command: list[str], call: Call) -> list[str]:
    """The files that were included by a command that compiled and linked in one step."""
    import subprocess

    listing = [word for word in command if word not in ("-o", call.output, f"-o{call.output}", "-MD")]
    rules = subprocess.run([*listing, "-M"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    return [path for rule in rules.replace(b"\\\n", b" ").splitlines() for path in _prerequisites(rule)]
