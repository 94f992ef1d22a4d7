/* Reads the Python stack as text, from the signal handlers that monitor/startup.py has faulthandler install. */
#include "shim.h"
#include <stdlib.h>

/* This flag has no effect on our two signals. It marks their actions from before faulthandler, which faulthandler puts
 * back when it shuts down, as in Py_FatalError. Its handlers crash if they are called after that. */
enum { WITHOUT_FAULTHANDLER = SA_NOCLDSTOP };

int is_python;
static int has_startup_hook;
static void (*remembered[2])(int);

/* A test may ignore or handle every signal, so the handlers are looked up before the first test. */
void remember_faulthandler(void) {
    struct sigaction action;
    for (int i = 0; i < 2; i++)
        if (!remembered[i] && !sigaction(THIS_THREAD_SIGNAL + i, NULL, &action)) remembered[i] = action.sa_handler;
}

/* In an interpreter that is about to abort, this tells Py_FatalError from os.abort(). */
int faulthandler_has_shut_down(void) {
    struct sigaction action;
    return has_startup_hook && !sigaction(THIS_THREAD_SIGNAL, NULL, &action) && action.sa_flags & WITHOUT_FAULTHANDLER;
}

struct call { void (*handler)(int); int signal; };

static void call_handler(void *argument) {
    const struct call *call = argument;
    call->handler(call->signal);
}

/* Fills the buffer with the stack. The handler is called directly, since the signal may be blocked or deferred. */
void read_python_stack(int signal, char *buffer, size_t size) {
    struct sigaction action;
    buffer[0] = 0;
    if (!is_python || sigaction(signal, NULL, &action) || action.sa_flags & WITHOUT_FAULTHANDLER) return;
    struct call call = {remembered[signal - THIS_THREAD_SIGNAL] ?: action.sa_handler, signal};
    if (call.handler == SIG_DFL || call.handler == SIG_IGN) return;
    int memory = syscall(SYS_memfd_create, "python-stack", 1 /* MFD_CLOEXEC */);
    int output = syscall(SYS_fcntl, memory, F_DUPFD_CLOEXEC, PYTHON_STACK_FD);
    if (output == PYTHON_STACK_FD) call_with_recovery(call_handler, &call);
    long length = syscall(SYS_pread64, memory, buffer, size - 1, 0);
    buffer[length > 0 ? length : 0] = 0;
    if (output >= 0) syscall(SYS_close, output);
    if (memory >= 0) syscall(SYS_close, memory);
}

void start_python_stack(void) {
    struct sigaction action;
    has_startup_hook = is_python && getenv("PYTEST_SANITIZE_READY");
    for (int signal = THIS_THREAD_SIGNAL; is_python && signal <= ALL_THREADS_SIGNAL; signal++) {
        if (sigaction(signal, NULL, &action)) continue;
        action.sa_flags |= WITHOUT_FAULTHANDLER;
        sigaction(signal, &action, NULL);
    }
}
