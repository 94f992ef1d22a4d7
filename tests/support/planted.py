"""Small programs with planted defects, and what real tools print about them. Each is built and run once."""

from __future__ import annotations

import atexit
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

CLANG = shutil.which("clang") or "clang-19"
COMPILERS = ("gcc", CLANG)

# A comment marks the line that each defect must be reported at.
BUGS = r"""
#include <assert.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int shared, table[4];
volatile int one = 1, sink;
void *volatile kept;
pthread_mutex_t first = PTHREAD_MUTEX_INITIALIZER, second = PTHREAD_MUTEX_INITIALIZER;

static void *writer(void *unused) {
    shared = 1; /* race */
    return unused;
}

static void lock_both(pthread_mutex_t *outer, pthread_mutex_t *inner) {
    pthread_mutex_lock(outer);
    pthread_mutex_lock(inner); /* locks */
    pthread_mutex_unlock(inner);
    pthread_mutex_unlock(outer);
}

static void *lose(void *unused) {
    kept = malloc(24); /* leak */
    kept = NULL;
    return unused;
}

static int recurse(int depth) { return recurse(depth + one) + 1; } /* recursion */

#define WHEN(name) if (!strcmp(argv[1], name))

int main(int argc, char **argv) {
    char *block = kept = malloc(16); /* allocation */
    char local[8] = "";
    pthread_t a, b;
    WHEN("overflow") block[15 + one] = 1; /* overflow */
    WHEN("memcpy") memcpy(block, BUFSIZ + (char *)calloc(2, BUFSIZ), 16 + one); /* memcpy */
    WHEN("stack") local[7 + one] = 1; /* stack */
    WHEN("global") table[3 + one] = 1; /* global */
    WHEN("segv") *(int *)(long)(one - 1) = 1; /* segv */
    WHEN("bad-free") free(block + one); /* bad-free */
    WHEN("too-big") kept = malloc(-(size_t)one); /* too-big */
    WHEN("assert") assert(argc == 7); /* assert */
    WHEN("recursion") sink = recurse(0);
    WHEN("uninitialised") if (block[3] == 5) puts("five"); /* uninitialised */
    WHEN("locks") { lock_both(&first, &second); lock_both(&second, &first); }
    WHEN("leak") { pthread_create(&a, NULL, lose, NULL); pthread_join(a, NULL); }
    WHEN("race") {
        pthread_create(&a, NULL, writer, NULL);
        pthread_create(&b, NULL, writer, NULL);
        pthread_join(a, NULL);
        pthread_join(b, NULL);
    }
    WHEN("undefined") {
        union { char byte; _Bool flag; } odd = {2};
        sink = INT_MAX + one; /* signed */
        sink = -(INT_MIN + one - 1);
        sink = 1 << (31 + one);
        sink = -one << one;
        sink = *(int *)(block + one);
        sink = (int)(1e30 * one);
        sink = __builtin_ctz(one - 1);
        sink = *(volatile _Bool *)&odd;
        sink = table[3 + one];
        memcpy(local, one ? NULL : block, one - 1);
        sink = 1 / (one - 1);
    }
    free(block); /* free */
    WHEN("use-after-free") sink = block[3]; /* use-after-free */
    WHEN("double-free") free(block); /* double-free */
    return 0;
}
"""


def line_of(mark: str, source: str = BUGS) -> int:
    return next(number for number, line in enumerate(source.split("\n"), 1) if f"/* {mark} */" in line)


@cache
def workplace() -> Path:
    top = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, top)
    directory = Path(top).resolve() / "my café"
    directory.mkdir()
    (directory / "bugs.c").write_text(BUGS)
    return directory


def output(*command: str | Path, cwd: Path | None = None, **env: str) -> str:
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **env}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=120
    )
    return done.stdout.decode(errors="replace")


def compile_program(source: Path, *flags: str, compiler: str = "gcc", name: str = "program") -> Path:
    command = [compiler, "-g", "-w", "-pthread", *flags, source.name, "-o", name]
    subprocess.run(command, cwd=source.parent, check=True)
    return source.parent / name


@cache
def program(sanitizer: str = "", compiler: str = "gcc") -> Path:
    flags = [f"-fsanitize={sanitizer}"] if sanitizer else []
    flags += ["-fsanitize-memory-track-origins"] if sanitizer == "memory" else []
    name = f"bugs-{sanitizer or 'plain'}-{Path(compiler).name}"
    return compile_program(workplace() / "bugs.c", *flags, compiler=compiler, name=name)


@cache
def sanitized(sanitizer: str, bug: str, compiler: str = "gcc", options: str = "symbolize=0") -> str:
    names = ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS", "MSAN_OPTIONS")
    return output(program(sanitizer, compiler), bug, **dict.fromkeys(names, options))


@cache
def under(tool: str, bug: str, *options: str) -> str:
    separator = ["--args"] if tool == "gdb" else []
    return output(tool, *options, *separator, program(), bug, DEBUGINFOD_URLS="")
