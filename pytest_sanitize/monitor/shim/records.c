/* Starts the shim, and writes the records that monitor/shim_records.py reads. */
#include "shim.h"
#include <stdlib.h>
#include <unwind.h>

char log_directory[1024];

size_t append(char *buffer, size_t size, size_t used, const char *text) {
    while (*text && used + 1 < size) buffer[used++] = *text++;
    buffer[used] = 0;
    return used;
}

void *map_pages(size_t size) {
    long pages = syscall(SYS_mmap, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == -1 ? NULL : (void *)pages;
}

void sleep_milliseconds(long count) {
    syscall(SYS_nanosleep, &(struct timespec){count / 1000, count % 1000 * 1000000}, NULL);
}

static const char *digits(char buffer[24], uintptr_t value, unsigned base) {
    char *start = buffer + 23;
    *start = 0;
    do *--start = "0123456789abcdef"[value % base];
    while (value /= base);
    return start;
}

/* Makes the name FOLDER/PREFIX.PID. */
void record_path(char *buffer, size_t size, const char *folder, const char *prefix) {
    char number[24];
    const char *parts[] = {folder, "/", prefix, ".", digits(number, syscall(SYS_getpid), 10)};
    size_t used = 0;
    for (int i = 0; i < 5; i++) used = append(buffer, size, used, parts[i]);
}

int open_record(const char *prefix) {
    char path[1100];
    record_path(path, sizeof path, log_directory, prefix);
    return syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

void write_text(int fd, const char *text) {
    size_t length = 0;
    while (text[length]) length++;
    syscall(SYS_write, fd, text, length);
}

void write_number(int fd, uintptr_t value, unsigned base) {
    char number[24];
    write_text(fd, digits(number, value, base));
}

/* Finds the binary at an address. dladdr is the last resort: it needs the loader's lock,
 * which a thread that is stopped or waits for our report may hold. */
struct link_map *module_at(uintptr_t address) {
#ifdef DLFO_STRUCT_HAS_EH_DBASE /* From glibc 2.35. */
    struct dl_find_object found;
    return _dl_find_object((void *)address, &found) ? NULL : found.dlfo_link_map;
#else
    Dl_info info;
    struct link_map *module = NULL;
    return dladdr1((void *)address, &info, (void **)&module, RTLD_DL_LINKMAP) ? module : NULL;
#endif
}

void write_frame(int fd, uintptr_t address) {
    struct link_map *module = module_at(address);
    char program[1024];
    const char *path = module ? module->l_name : "";
    if (module) address -= module->l_addr;
    if (module && !*path) {
        long length = syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program, sizeof program - 1);
        program[length > 0 ? length : 0] = 0;
        path = program;
    }
    write_number(fd, address, 16);
    write_text(fd, " ");
    write_text(fd, path);
    write_text(fd, "\n");
}

struct walk { int fd, depth; };

static _Unwind_Reason_Code write_step(struct _Unwind_Context *context, void *argument) {
    struct walk *walk = argument;
    int interrupted = 0;
    uintptr_t address = _Unwind_GetIPInfo(context, &interrupted);
    if (interrupted) write_text(walk->fd, "interrupted\n");
    if (address) write_frame(walk->fd, interrupted ? address : address - 1);
    return ++walk->depth < 100 ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static void unwind(void *walk) { _Unwind_Backtrace(write_step, walk); }

void write_native_stack(int fd) { call_with_recovery(unwind, &(struct walk){fd, 0}); }

size_t read_command(char *buffer, size_t size) {
    int fd = syscall(SYS_openat, AT_FDCWD, "/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    long length = syscall(SYS_read, fd, buffer, size - 1);
    syscall(SYS_close, fd);
    if (length < 0) length = 0;
    for (long i = 0; i < length; i++)
        if ((unsigned char)buffer[i] < ' ') buffer[i] = ' ';
    buffer[length] = 0;
    return length;
}

__attribute__((constructor)) static void start(void) {
    const char *directory = getenv("PYTEST_SANITIZE_LOGS");
    is_python = dlsym(RTLD_DEFAULT, "Py_IsInitialized") != NULL;
    dlerror();
    if (only_follows()) {
        start_children();
        start_environment();
        return;
    }
    if (!directory) return;
    append(log_directory, sizeof log_directory, 0, directory);
    start_crash();
    start_hang();
    start_python_stack();
    start_threads();
    start_children();
    start_reports();
    start_allocators();
    start_libraries();
    start_leaks();
    start_environment();
}
