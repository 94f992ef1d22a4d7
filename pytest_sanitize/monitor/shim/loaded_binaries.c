/* Lists the binaries that a native test or a command runs, as proof that instrumented code ran behind a script.
 * monitor/process.py names the list and reads it. Each path in it ends with a zero byte. */
#include "shim.h"
#include <stdlib.h>

static char started_list[4096], exited_list[4096], executed_list[4096], program[4096];
static long first_process; /* The one that the shim was loaded into, as opposed to its forks. */

/* Appends a path to a list. It calls no library function: MSan's interceptors would call the strings uninitialised. */
static void add_to(const char *list, const char *path) {
    size_t length = 0;
    for (const volatile char *letter = path; *letter; letter++) length++;
    int fd = length ? syscall(SYS_openat, AT_FDCWD, list, O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
    if (fd < 0) return;
    syscall(SYS_write, fd, path, length + 1);
    syscall(SYS_close, fd);
}

static int add_library(struct dl_phdr_info *library, size_t size, void *unused) {
    add_to(started_list, library->dlpi_name);
    return 0;
}

/* This runs first, because environment.c may take the variable out of the environment. */
__attribute__((constructor(101))) static void list_at_start(void) {
    const char *list = getenv(STARTED_LIST_VARIABLE);
    if (!list) return;
    first_process = syscall(SYS_getpid);
    append(started_list, sizeof started_list, 0, list);
    append(exited_list, sizeof exited_list, append(exited_list, sizeof exited_list, 0, list), ".exited");
    append(executed_list, sizeof executed_list, append(executed_list, sizeof executed_list, 0, list), ".executed");
    syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program, sizeof program - 1);
    add_to(started_list, program);
    dl_iterate_phdr(add_library, NULL);
}

/* Adds the libraries that were opened since. A program that never gets here had no leak check at its exit. */
__attribute__((destructor)) static void list_at_exit(void) {
    if (!started_list[0]) return;
    dl_iterate_phdr(add_library, NULL);
    add_to(exited_list, program);
}

/* Does the same for _exit, except in a fork, where a thread that is gone may hold the loader's lock. */
void list_before_bare_exit(void) {
    if (first_process == syscall(SYS_getpid)) dl_iterate_phdr(add_library, NULL);
}

/* Lists a program that is about to be executed. If it never lists itself, it ran without the shim. */
void list_executed(const char *path) {
    char whole[4096] = "";
    if (!executed_list[0] || syscall(SYS_faccessat, AT_FDCWD, path, X_OK)) return;
    long length = *path == '/' ? 1 : syscall(SYS_getcwd, whole, sizeof whole); /* It counts the zero byte. */
    if (length <= 0) return;
    append(whole, sizeof whole, append(whole, sizeof whole, length - 1, "/"), path + (*path == '/'));
    add_to(executed_list, whole);
}

/* ASan calls this as it starts. If that is after the shim's own start, a library has brought the runtime in too late
 * to be checked. That library is listed at once, since the process may end without its exit handlers. */
EXPORT const char *__asan_default_options(void) {
    if (started_list[0]) dl_iterate_phdr(add_library, NULL);
    /* These apply even if a script replaces ASAN_OPTIONS. ASan would otherwise refuse to start after the shim. */
    return "verify_asan_link_order=0:handle_abort=1";
}
