/* Records a fatal signal or an exit in mid-test: the cause, the native and Python stacks, and the end of stderr. */
#include "shim.h"
#include <string.h>

enum { SIGNAL_STACK_SIZE = 1 << 20, STDERR_TAIL = 1 << 16 };
enum { FRAME_BELOW = 1 << 12, FRAME_ABOVE = 1 << 16 }; /* How far from the stack pointer a new frame may reach. */

static const int fatal_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
static struct sigaction runtime_actions[NSIG];
static int (*__asan_report_present)(void); /* NULL without ASan, which reports faults itself. */
static struct { unsigned size; char text[]; } **__abort_msg; /* glibc's message for a failed assert or heap check. */
static void *signal_stack;
static char text[STDERR_TAIL];

static void write_stderr_tail(int fd) {
    long end = syscall(SYS_lseek, 2, 0, SEEK_CUR);
    long start = end >= STDERR_TAIL ? end - STDERR_TAIL + 1 : 0;
    long length = end > 0 ? syscall(SYS_pread64, 2, text, end - start, start) : 0;
    if (length > 0) syscall(SYS_write, fd, text, length);
}

/* Whether a fault is where a function's new frame lies, which means that the stack has run out. */
static int is_at_stack_pointer(const siginfo_t *info, const ucontext_t *context) {
#if defined __x86_64__
    uintptr_t pointer = context->uc_mcontext.gregs[REG_RSP];
#elif defined __aarch64__
    uintptr_t pointer = context->uc_mcontext.sp;
#else
    uintptr_t pointer = -FRAME_ABOVE;
#endif
    return info->si_signo == SIGSEGV && (uintptr_t)info->si_addr - (pointer - FRAME_BELOW) < FRAME_BELOW + FRAME_ABOVE;
}

static void record_end(int signal, const char *cause, uintptr_t detail) {
    int fd = open_record("crash");
    if (fd < 0 && errno == EMFILE && !syscall(SYS_close, 0)) fd = open_record("crash");
    write_text(fd, "\036signal\n");
    write_number(fd, signal, 10);
    write_text(fd, cause);
    write_number(fd, detail, 10);
    write_text(fd, "\n\036command\n");
    read_command(text, 400);
    write_text(fd, text);
    write_text(fd, "\n\036message\n");
    if (*last_words) write_text(fd, last_words);
    else if (signal == SIGABRT && __abort_msg && *__abort_msg) write_text(fd, (*__abort_msg)->text);
    write_text(fd, "\n\036stderr\n");
    write_stderr_tail(fd);
    if (faulthandler_has_shut_down()) write_text(fd, "\n\036python-shut-down\n");
    write_text(fd, "\n\036python\n");
    read_python_stack(THIS_THREAD_SIGNAL, text, sizeof text);
    write_text(fd, text);
    write_text(fd, "\036native\n");
    write_native_stack(fd);
    write_text(fd, "\036end\n");
    syscall(SYS_close, fd);
}

/* Leaves a fault to ASan if it is there. Otherwise the first thread to get here records the signal, and dies of it. */
static void on_fatal_signal(int signal, siginfo_t *info, void *context) {
    static long first_thread;
    const struct sigaction *runtime = &runtime_actions[signal];
    int is_fault = info->si_code > 0 && (signal == SIGSEGV || signal == SIGBUS || signal == SIGFPE);
    if (is_fault && __asan_report_present && (runtime->sa_flags & SA_SIGINFO) && runtime->sa_sigaction) {
        runtime->sa_sigaction(signal, info, context);
        return;
    }
    /* Another thread is in the middle of an ASan report. That is the first finding, and it ends the process. */
    if (__asan_report_present && __asan_report_present()) sleep_milliseconds(WAIT_FOR_REPORT);
    long self = syscall(SYS_gettid), earlier = __sync_val_compare_and_swap(&first_thread, 0, self);
    if (!earlier && info->si_code > 0)
        record_end(signal, is_at_stack_pointer(info, context) ? " overflow " : " fault ", (uintptr_t)info->si_addr);
    else if (!earlier) record_end(signal, info->si_pid == getpid() ? " self " : " sent ", info->si_pid);
    else if (earlier != self) sleep_milliseconds(WAIT_FOR_REPORT); /* The first thread ends the process. */
    struct sigaction fatal = {.sa_handler = SIG_DFL};
    sigaction(signal, &fatal, NULL);
    syscall(SYS_tgkill, getpid(), self, signal);
}

/* The id of a process that is running a test, and must not exit. */
static long guarded_process;
static void (*next_exit)(int), (*next_bare_exit)(int);

/* Has an exit of this process recorded like a crash. A pid of 0 switches that off. */
EXPORT void sanitize_guard_exit(long pid) {
    guarded_process = pid;
    remember_faulthandler();
}

static void record_and_exit(int status, void (*next)(int), int is_defect) {
    static int recorded;
    is_defect |= guarded_process && guarded_process == syscall(SYS_getpid);
    if (is_defect && !__sync_lock_test_and_set(&recorded, 1)) record_end(0, " exit ", status & 255);
    next(status);
}

/* Whether Fortran is ending an interpreter, as STOP does. In a program of its own, STOP is the usual way to end. */
static int is_fortran_in_python(void *caller) {
    const struct link_map *module = is_python ? module_at((uintptr_t)caller) : NULL;
    return module && strstr(module->l_name, "/libgfortran");
}

EXPORT void exit(int status) {
    int is_defect = *log_directory && (*last_words || is_fortran_in_python(__builtin_return_address(0)));
    record_and_exit(status, next_exit ?: dlsym(RTLD_NEXT, "exit"), is_defect);
    __builtin_unreachable();
}

EXPORT void _exit(int status) {
    list_before_bare_exit();
    record_and_exit(status, next_bare_exit ?: dlsym(RTLD_NEXT, "_exit"), 0);
    __builtin_unreachable();
}

/* Enlarges the main thread's signal stack. ASan's handler overflows faulthandler's 16 KB without a report. */
EXPORT int sigaltstack(const stack_t *wanted, stack_t *old) {
    stack_t larger = {.ss_sp = signal_stack, .ss_size = SIGNAL_STACK_SIZE};
    int too_small = wanted && !(wanted->ss_flags & SS_DISABLE) && wanted->ss_size < SIGNAL_STACK_SIZE;
    if (too_small && signal_stack && syscall(SYS_gettid) == getpid()) wanted = &larger;
    return syscall(SYS_sigaltstack, wanted, old);
}

/* Looked up early, because the child of a vfork must not use dlsym. */
__attribute__((constructor(101))) static void look_up_exits(void) {
    next_exit = dlsym(RTLD_NEXT, "exit");
    next_bare_exit = dlsym(RTLD_NEXT, "_exit");
}

void start_crash(void) {
    __asan_report_present = LOOK_UP(__asan_report_present);
    __abort_msg = LOOK_UP(__abort_msg);
    signal_stack = mmap(NULL, SIGNAL_STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (signal_stack == MAP_FAILED) signal_stack = NULL;
    else sigaltstack(&(stack_t){0}, NULL);
    struct sigaction action = {.sa_sigaction = on_fatal_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    for (size_t i = 0; i < COUNT(fatal_signals); i++)
        sigaction(fatal_signals[i], &action, &runtime_actions[fatal_signals[i]]);
}
