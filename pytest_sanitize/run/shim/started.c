/* Lists the programs that a native test or command starts, as proof that instrumented code ran behind a script. */
#include "shim.h"
#include <stdlib.h>

__attribute__((constructor)) static void note_start(void) {
    static char program[4096];
    const char *list = getenv("PYTEST_SANITIZE_STARTED");
    long length = list ? syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program, sizeof program - 1) : 0;
    int fd = length > 0 ? syscall(SYS_openat, AT_FDCWD, list, O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
    if (fd < 0) return;
    syscall(SYS_write, fd, program, length + 1);
    syscall(SYS_close, fd);
}
