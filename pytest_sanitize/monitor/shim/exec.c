/* Keeps a new program in the run, whatever environment and options it is started with.
 *
 * This file stands in for each of libc's ways to start a program. environment.c adds the run's variables, and where no
 * variable would reach the user's interpreter, the run's link to it is started instead. */
#include "exec.h"
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum way { EXECVE, EXECVPE, FEXECVE, SPAWN, SPAWNP, SYSTEM, POPEN, WAYS };

struct call {
    enum way way;
    const char *path;
    char *const *words;
    int fd;
    pid_t *pid;
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
};

static void *next[WAYS];

/* Looked up early, because the child of a vfork must not use dlsym. */
__attribute__((constructor(101))) static void look_up(void) {
    const char *names[WAYS] = {"execve", "execvpe", "fexecve", "posix_spawn", "posix_spawnp", "system", "popen"};
    for (int way = 0; way < WAYS; way++) next[way] = dlsym(RTLD_NEXT, names[way]);
}

/* The binary that will run: the program itself, or a script's interpreter. */
static const char *binary_of(const struct program *program) {
    return *program->interpreter ? program->interpreter : program->path;
}

/* Whether one of the words, or the first line of the script, holds the path of the user's interpreter. */
static int mentions_python(const struct program *program, char *const *words) {
    if (!*python || !words) return 0;
    for (size_t i = 0; i < count_of(words); i++)
        if (contains(words[i], python)) return 1;
    return program->option && contains(program->option, python);
}

/* Fills `env`, which has room for MAX_ADDED more entries than `given`, with the environment that a program gets. */
static void prepare(char **env, char *room, char *const *given, const struct program *program, char *const *words) {
    size_t count = count_of(given);
    for (size_t i = 0; i < count; i++) env[i] = given[i];
    env[count] = NULL;
    int is_mentioned = mentions_python(program, words);
    int is_followed = add_variables(env, room, program, is_mentioned || rest_of_name(binary_of(program), python));
    /* An instrumented interpreter may get no shim from here, and joins the run by itself. */
    if (is_mentioned && !is_followed && !after(name_in(binary_of(program)), "python")) list_unfollowed(words);
}

static int start(const struct call *call, const struct program *program, char *const *given) {
    char *env[count_of(given) + MAX_ADDED], room[room_for_additions(given)];
    prepare(env, room, given, program, call->words);
    list_executed(call->path);
    if (call->way == SPAWN || call->way == SPAWNP) {
        __typeof__(posix_spawn) *spawn = next[call->way];
        return spawn(call->pid, call->path, call->actions, call->attributes, call->words, env);
    }
    forget_unchecked_fork();
    if (call->way == FEXECVE) return ((__typeof__(fexecve) *)next[FEXECVE])(call->fd, call->words, env);
    return ((__typeof__(execve) *)next[call->way])(call->path, call->words, env);
}

/* Whether Python's options make it ignore PYTHONPATH, but still let it read the .pth files of its environment. */
static int ignores_python_path(char *const *words) {
    int ignores = 0;
    for (char *const *word = words + 1; *word && **word == '-' && (*word)[1]; word++) {
        for (const char *letter = *word + 1; *letter && *letter != '-'; letter++) {
            if (*letter == 'S') return 0;
            if (*letter == 'c' || *letter == 'm') return ignores;
            ignores |= *letter == 'I' || *letter == 'E';
            if (*letter == 'W' || *letter == 'X') { /* The rest of the word is its value, or else the next word is. */
                word += !letter[1] && word[1];
                break;
            }
        }
    }
    return ignores;
}

/* Starts the user's interpreter, or a script for it. If the hook on PYTHONPATH would not reach it, starts the run's
 * link to it instead, which joins the run through a .pth file. The hook knows only the interpreter's usual path. */
static int start_python(struct call call, const struct program *program, const char *version, char *const *given) {
    char link[length_of(run_python) + length_of(version) + 1];
    JOIN(link, sizeof link, run_python, version);
    size_t count = count_of(call.words), used = 0;
    char *words[count + 4];
    words[used++] = link; /* Python finds its environment from its first word. */
    if (program->option) words[used++] = program->option;
    if (*program->interpreter) words[used++] = (char *)program->path;
    for (size_t i = 1; i < count; i++) words[used++] = call.words[i];
    words[used] = NULL;
    int has_other_path = !after(binary_of(program), python) && !is_for_native_test(given);
    if ((has_other_path || ignores_python_path(words)) && !syscall(SYS_faccessat, AT_FDCWD, link, X_OK))
        call.path = link, call.words = words;
    return start(&call, program, given);
}

static int run(struct call call, char *const *given) {
    if (!next[call.way]) look_up();
    struct program program;
    examine_program(&program, call.path, call.way == EXECVPE || call.way == SPAWNP);
    const char *version = program.linkage == NOT_A_PROGRAM ? NULL : rest_of_name(binary_of(&program), python);
    return version ? start_python(call, &program, version, given) : start(&call, &program, given);
}

/* glibc's functions call each other directly, so each must be replaced. */
EXPORT int execve(const char *path, char *const words[], char *const env[]) {
    return run((struct call){EXECVE, path, words}, env);
}

EXPORT int execvpe(const char *name, char *const words[], char *const env[]) {
    return run((struct call){EXECVPE, name, words}, env);
}

EXPORT int fexecve(int fd, char *const words[], char *const env[]) {
    return run((struct call){FEXECVE, "", words, fd}, env);
}

EXPORT int execv(const char *path, char *const words[]) { return run((struct call){EXECVE, path, words}, environ); }

EXPORT int execvp(const char *name, char *const words[]) { return run((struct call){EXECVPE, name, words}, environ); }

EXPORT int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const words[], char *const env[]) {
    return run((struct call){SPAWN, path, words, -1, pid, actions, attributes}, env);
}

EXPORT int posix_spawnp(pid_t *pid, const char *name, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const words[], char *const env[]) {
    return run((struct call){SPAWNP, name, words, -1, pid, actions, attributes}, env);
}

/* Runs a command whose words are arguments that end with NULL. With `has_env`, the environment follows them. */
static int run_listed(enum way way, const char *path, const char *first, va_list others, int has_env) {
    size_t count = 0;
    va_list counted;
    va_copy(counted, others);
    for (const char *word = first; word; word = va_arg(counted, char *)) count++;
    va_end(counted);
    char *words[count + 1];
    words[0] = (char *)first;
    for (size_t i = 1; i <= count; i++) words[i] = va_arg(others, char *);
    return run((struct call){way, path, words}, has_env ? va_arg(others, char **) : environ);
}

#define LISTED(name, way, has_env)                                  \
    EXPORT int name(const char *path, const char *first, ...) {     \
        va_list others;                                             \
        va_start(others, first);                                    \
        int result = run_listed(way, path, first, others, has_env); \
        va_end(others);                                             \
        return result;                                              \
    }
LISTED(execl, EXECVE, 0)
LISTED(execlp, EXECVPE, 0)
LISTED(execle, EXECVE, 1)

/* Appends a word in the shell's quotes, with a space before it. Each byte takes at most four. */
static size_t append_quoted(char *buffer, size_t used, const char *word) {
    used += JOIN(buffer + used, SIZE_MAX, " '");
    for (; *word; word++) used += JOIN(buffer + used, SIZE_MAX, *word == '\'' ? "'\\''" : (char[]){*word, 0});
    return used + JOIN(buffer + used, SIZE_MAX, "'");
}

struct wrapped { char *text; size_t size; };

/* system and popen pass `environ` on by calls that cannot be replaced, and to change it would disturb other threads. So
 * their shell gets a command that sets the run's variables, and then becomes a shell for the given command.
 * The result's text is NULL if there is nothing to set. */
static struct wrapped wrap(const char *command) {
    enum { MAX_WORD = 128 << 10 }; /* The kernel's limit. */
    struct wrapped wrapped = {NULL};
    if (!command) return wrapped;
    struct program shell;
    examine_program(&shell, "/bin/sh", 0);
    char **given = environ, *words[] = {"sh", "-c", (char *)command, NULL};
    size_t count = count_of(given), added = 0;
    char *env[count + MAX_ADDED], room[room_for_additions(given)];
    prepare(env, room, given, &shell, words);
    for (size_t i = 0; env[i]; i++)
        if (i >= count || env[i] != given[i]) wrapped.size += 4 * length_of(env[added++] = env[i]) + 3;
    wrapped.size += 4 * length_of(command) + 64;
    if (!added || !(wrapped.text = map_pages(wrapped.size))) return wrapped;
    size_t used = JOIN(wrapped.text, wrapped.size, "export");
    for (size_t i = 0; i < added; i++) used = append_quoted(wrapped.text, used, env[i]);
    used += JOIN(wrapped.text + used, SIZE_MAX, "; exec /bin/sh -c --");
    used = append_quoted(wrapped.text, append_quoted(wrapped.text, used, command), "sh");
    if (used < MAX_WORD) return wrapped;
    syscall(SYS_munmap, wrapped.text, wrapped.size);
    if (*hook) list_unfollowed(words);
    return (struct wrapped){NULL};
}

static void release(struct wrapped *wrapped) {
    if (wrapped->text) syscall(SYS_munmap, wrapped->text, wrapped->size);
}

EXPORT int system(const char *command) {
    if (!next[SYSTEM]) look_up();
    __attribute__((cleanup(release))) struct wrapped wrapped = wrap(command);
    return ((__typeof__(system) *)next[SYSTEM])(wrapped.text ?: command);
}

EXPORT FILE *popen(const char *command, const char *mode) {
    if (!next[POPEN]) look_up();
    __attribute__((cleanup(release))) struct wrapped wrapped = wrap(command);
    return ((__typeof__(popen) *)next[POPEN])(wrapped.text ?: command, mode);
}
