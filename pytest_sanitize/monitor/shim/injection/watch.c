/* Lists the paths by which the project's code allocates, or fails the first allocation on one of them.
 * monitor/injection.py starts it, and reads the record. Each line of that is a word, and the calls of a path. */
#include "injection.h"
#include <stdlib.h>

enum { SEEN_BITS = 20, PROBES = 64 };

int watching;
static long process;
static char record[4096];
static uintptr_t target[MAX_FRAMES]; /* The offsets of the innermost calls of the path that is to fail. */
static int target_depth;
static uint64_t *seen, watches; /* The hashes of the paths that are listed. Each watch has hashes of its own. */
static __thread __attribute__((tls_model("initial-exec"))) volatile int inside;

void *map_pages(size_t size) {
    return (void *)syscall(SYS_mmap, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static char *put_number(char *end, char before, uintptr_t number) {
    if (number > 9) end = put_number(end, before, number / 10);
    else *end++ = before;
    *end = '0' + number % 10;
    return end + 1;
}

static void write_line(const char *word, const struct path *path) {
    char line[32 * MAX_FRAMES], *end = line;
    while (*word) *end++ = *word++;
    for (int i = 0; path && i < path->depth; i++) {
        uintptr_t offset = 0;
        end = put_number(end, ' ', binary_at(path->calls[i] - 1, &offset));
        end = put_number(end, '+', offset);
    }
    *end++ = '\n';
    int fd = syscall(SYS_openat, AT_FDCWD, record, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    syscall(SYS_write, fd, line, end - line);
    syscall(SYS_close, fd);
}

/* Whether this watch has not seen the path before. A path that finds no room in the table is listed again. */
static int is_new(const struct path *path) {
    uint64_t hash = watches;
    for (int i = 0; i < path->depth; i++) hash = (hash ^ hash >> 31 ^ path->calls[i]) * 0x9e3779b97f4a7c15;
    uint64_t mark = hash << 24 | watches % (1 << 24), *first = &seen[hash >> (64 - SEEN_BITS)];
    for (uint64_t *entry = first; entry < first + PROBES && *entry != mark; entry++)
        if ((*entry ^ mark) % (1 << 24)) return *entry = mark, 1; /* Empty, or left from an earlier watch. */
        else if (entry + 1 == first + PROBES) return 1;
    return 0;
}

static int is_target(const struct path *path) {
    uintptr_t offset;
    for (int i = 0; i < target_depth; i++)
        if (i >= path->depth || binary_at(path->calls[i] - 1, &offset) < 0 || offset != target[i]) return 0;
    return 1;
}

/* `pytest-sanitize debug` has a breakpoint here. */
EXPORT __attribute__((noinline)) void sanitize_allocation_fails(void) { __asm__ volatile(""); }

/* Forks are left alone: a test's child processes are not the ones that it is checked in. */
int must_fail(void) {
    struct path path;
    if (inside) return 0;
    int usual_errno = errno, fails = 0;
    inside = 1;
    guess_path(&path, __builtin_frame_address(0));
    if (path.depth && is_new(&path) && syscall(SYS_getpid) == process) {
        unwind_path(&path);
        if (!target_depth) write_line("reached", &path);
        else if ((fails = is_target(&path) && __sync_lock_test_and_set(&watching, 0))) write_line("failed", &path);
    }
    if (fails) check_exception_soon(), sanitize_allocation_fails();
    inside = 0;
    errno = usual_errno;
    return fails;
}

static int read_numbers(const char *text, uintptr_t *numbers, int most) {
    int count = 0;
    for (; *text && count < most; count++, text += *text == ',')
        for (numbers[count] = 0; *text >= '0'; text++) numbers[count] = numbers[count] * 10 + *text - '0';
    return count;
}

/* Begins a watch that writes to the file `path`. `binaries` and `offsets` are numbers with commas between them. */
EXPORT void sanitize_watch_allocations(const char *path, const char *binaries, const char *offsets) {
    static int has_malloc;
    size_t length = 0;
    if (!seen) {
        seen = map_pages(sizeof *seen * ((1 << SEEN_BITS) + PROBES));
        has_malloc = sees_malloc();
        start_paths();
        wrap_python_allocators();
        start_exception_check();
        dlerror();
    }
    while (*path && length + 1 < sizeof record) record[length++] = *path++;
    record[length] = 0;
    inode_count = read_numbers(binaries, inodes, MAX_BINARIES);
    target_depth = read_numbers(offsets, target, MAX_FRAMES);
    process = syscall(SYS_getpid);
    watches++;
    write_line(has_malloc ? "watched" : "blind", NULL);
    watching = 1;
}

EXPORT void sanitize_end_watch(void) { watching = 0; }

EXPORT int sanitize_is_watching(void) { return watching; }

/* A native test is watched from its start. */
__attribute__((constructor)) static void start(void) {
    const char *path = getenv("PYTEST_SANITIZE_INJECT_RECORD"), *binaries = getenv("PYTEST_SANITIZE_INJECT_BINARIES");
    const char *offsets = getenv("PYTEST_SANITIZE_INJECT_TARGET");
    if (path && binaries && offsets) sanitize_watch_allocations(path, binaries, offsets);
}
