/* Watches dlopen: it loads the instrumented copy of a library that ctypes or cffi opens by name or path, and lists
 * the libraries that native code opens. */
#include "shim.h"
#include <stdlib.h>
#include <string.h>

/* PYTEST_SANITIZE_LIBRARIES has three lines for each library:
 * the project's root, the library's path within its wheel, and the copy's path. */
static char *table, *table_end, *opened_list;

static const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

__attribute__((noinline)) static const char *instrumented_copy(const char *path) {
    for (const char *root = table; path && root < table_end;) {
        const char *name = root + strlen(root) + 1, *copy = name + strlen(name) + 1;
        size_t length = strlen(path), name_length = strlen(name);
        int in_project = path[0] != '/' || !strncmp(path, root, strlen(root));
        int in_package = name != base_name(name) && length > name_length && !strcmp(path + length - name_length, name);
        if (!strcmp(base_name(path), base_name(name)) && (in_project || in_package)) return copy;
        root = copy + strlen(copy) + 1;
    }
    return path;
}

/* Adds "CALLER\nPATH\0" to the list that monitor/startup.py reads. Imports are left out, for they are many. */
__attribute__((noinline)) static void list_opened(const char *path, void *return_address) {
    Dl_info caller;
    if (!opened_list || !path || strstr(path, ".cpython-") || !dladdr(return_address, &caller)) return;
    char entry[4096];
    size_t used = append(entry, sizeof entry, append(entry, sizeof entry, 0, caller.dli_fname), "\n");
    used = append(entry, sizeof entry, used, path);
    int fd = syscall(SYS_openat, AT_FDCWD, opened_list, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    syscall(SYS_write, fd, entry, used + 1);
    syscall(SYS_close, fd);
}

EXPORT void *dlopen(const char *path, int flags) {
    static __typeof__(dlopen) *next;
    if (!next) next = dlsym(RTLD_NEXT, "dlopen");
    path = instrumented_copy(path);
    list_if_outside_run(path);
    list_opened(path, __builtin_return_address(0));
    if (path && !strncmp(base_name(path), "_greenlet.", strlen("_greenlet.")))
        return adapt_to_greenlet(next(path, flags));
    return next(path, flags);
}

static int count_loads(struct dl_phdr_info *module, size_t size, void *count) {
    *(int *)count = module->dlpi_adds;
    return 1;
}

/* Returns a count that grows whenever a library is loaded. */
EXPORT int sanitize_libraries_loaded(void) {
    int count = 0;
    dl_iterate_phdr(count_loads, &count);
    return count;
}

void start_libraries(void) {
    const char *list = getenv("PYTEST_SANITIZE_OPENED");
    opened_list = list ? strdup(list) : NULL;
    const char *lines = getenv("PYTEST_SANITIZE_LIBRARIES");
    if (!lines || !(table = strdup(lines))) return;
    for (table_end = table; *table_end; table_end++)
        if (*table_end == '\n') *table_end = 0;
}
