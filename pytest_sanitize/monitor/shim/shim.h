/* Declarations that the parts of the shim share. Much of the shim runs in signal handlers or inside a sanitizer's
 * report, so it uses raw system calls and no heap. It needs no header of Python, a sanitizer or Valgrind. */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define LOOK_UP(name) ((__typeof__(name))dlsym(RTLD_DEFAULT, #name))
#define COUNT(array) (sizeof(array) / sizeof *(array))
/* Other kinds of thread-local variable may call malloc on first use. */
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

#define STARTED_LIST_VARIABLE "PYTEST_SANITIZE_STARTED" /* Set for a native test or a command. */
#define FORKS_VARIABLE "PYTEST_SANITIZE_FORKS"           /* The folder that lists the forks that TSan gave up on. */

/* records.c: the files that monitor/shim_records.py reads. */
extern char log_directory[];
int open_record(const char *prefix);
void record_path(char *buffer, size_t size, const char *folder, const char *prefix);
void write_text(int fd, const char *text);
void write_number(int fd, uintptr_t value, unsigned base);
struct link_map *module_at(uintptr_t address);
void write_frame(int fd, uintptr_t address);
void write_native_stack(int fd);
size_t read_command(char *buffer, size_t size);
size_t append(char *buffer, size_t size, size_t used, const char *text);
void *map_pages(size_t size);
void sleep_milliseconds(long count);

/* python_stack.c. monitor/startup.py registers faulthandler with these three numbers. */
enum { PYTHON_STACK_FD = 951, THIS_THREAD_SIGNAL = 57, ALL_THREADS_SIGNAL = 58 };
extern int is_python;
void remember_faulthandler(void);
int faulthandler_has_shut_down(void);
void read_python_stack(int signal, char *buffer, size_t size);

/* last_words.c */
enum { WAIT_FOR_REPORT = 15000 }; /* Milliseconds for another thread to end the process. */
extern char last_words[];

/* loaded_binaries.c */
void list_before_bare_exit(void);
void list_executed(const char *path);

/* environment.c */
int only_follows(void);
void list_if_outside_run(const char *path);

/* threads.c */
void forget_unchecked_fork(void);

/* recovery.c */
void call_with_recovery(void (*step)(void *), void *argument);

/* heap_blocks.c */
void record_block_history(void);

/* stack_copies.c */
void *adapt_to_greenlet(void *handle);

/* leaks.c. The numbers are those of valgrind.h and memcheck.h. */
enum { UNDER_VALGRIND = 0x1001, SILENCE_ERRORS = 0x1801, CHECK_LEAKS = ('M' << 24 | 'C' << 16) + 6 };
uintptr_t ask_valgrind(uintptr_t request, uintptr_t first, uintptr_t second);

/* Called once, in this order, when the shim is loaded into a process of a run. */
void start_crash(void);
void start_hang(void);
void start_python_stack(void);
void start_threads(void);
void start_children(void);
void start_reports(void);
void start_allocators(void);
void start_libraries(void);
void start_leaks(void);
void start_environment(void); /* Last, because it may take our variables out of the environment. */
