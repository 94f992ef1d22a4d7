/* Adds what the run needs to a new program's environment. The shim in that program takes it out again, so the program
 * sees just the environment that it was given. There are two kinds of addition:
 *
 * - The kept variables, for an environment that lacks them. Without the tools' options a report goes to standard error,
 *   which a test may throw away. The sanitizers still find these options, since they read /proc/self/environ.
 * - The trail, for a program that would otherwise have no shim, such as a shell. There the shim only follows: it
 *   reports no crash, and is there to bring the Pythons that the program starts into the run. */
#include "exec.h"
#include <sys/resource.h>

#define PRELOAD "LD_PRELOAD="
#define LOGS "PYTEST_SANITIZE_LOGS="
#define STARTED STARTED_LIST_VARIABLE "="
#define READY "PYTEST_SANITIZE_READY="               /* Set for an interpreter that is under the tools. */
#define KEPT_PRELOAD "PYTEST_SANITIZE_KEPT_PRELOAD=" /* Goes with the kept variables. If it is empty, the trail does. */
#define ADDED "PYTEST_SANITIZE_ADDED=1"              /* Comes with the kept variables. */
#define TRAIL "PYTEST_SANITIZE_TRAIL="               /* Has a line for each of `paths`. */
#define SHIM_NAME "libpytest_sanitize.so"

enum { MAX_COMMAND = 400 };
enum { MAX_KEPT = MAX_ADDED - 4 }; /* The others are LD_PRELOAD, PYTHONPATH, the trail and the list's end. */

char python[MAX_PATH], run_python[MAX_PATH], hook[MAX_PATH];
static const struct { const char *variable; char *value; } paths[] = {
    {"PYTEST_SANITIZE_PYTHON=", python}, {"PYTEST_SANITIZE_RUN_PYTHON=", run_python}, {"PYTEST_SANITIZE_HOOK=", hook}};

static char *kept[MAX_KEPT + 1]; /* Copies, because a program may overwrite its first environment with a title. */
static const char *kept_preload = "", *shim = "";
static char trail[sizeof TRAIL + COUNT(paths) * MAX_PATH];
static int is_outside_run; /* Whether this is a Python that has not joined the run. */

/* Returns the variable's place in the environment, or the environment's end. The name includes its "=". */
static char **place_of(char **env, const char *name) {
    while (*env && !after(*env, name)) env++;
    return env;
}

/* Returns NULL if the variable is not set. getenv would not do, since bash has one of its own. */
const char *value_of(char *const *env, const char *name) {
    const char *entry = env ? *place_of((char **)env, name) : NULL;
    return entry ? after(entry, name) : NULL;
}

static void set(char **env, const char *name, char *entry) {
    char **place = place_of(env, name);
    if (!*place) place[1] = NULL;
    *place = entry;
}

/* For a native test, native/processes.py decides which Python joins the run, and checks what ran. */
int is_for_native_test(char *const *env) {
    return value_of(env, STARTED) || (!value_of(env, LOGS) && value_of(kept, STARTED));
}

/* Adds "COMMAND\nPATH\0" to the list that run/shared/outsiders.py reads. */
static void list_outsider(char *command, const char *path) {
    struct rlimit limit; /* To write past it would end the process. */
    if (syscall(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit) || limit.rlim_cur != RLIM_INFINITY) return;
    char text[MAX_PATH], folder[MAX_PATH] = "";
    JOIN(text, sizeof text, hook, "/../outsiders");
    int fd = syscall(SYS_openat, AT_FDCWD, text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return;
    if (*path && *path != '/') syscall(SYS_getcwd, folder, sizeof folder);
    for (char *letter = command; *letter; letter++)
        if (*letter == '\n') *letter = ' ';
    syscall(SYS_write, fd, text, JOIN(text, sizeof text, command, "\n", folder, *folder ? "/" : "", path) + 1);
    syscall(SYS_close, fd);
}

/* Lists a library that a Python outside the run opens. It may be a copy of the project's code. */
void list_if_outside_run(const char *path) {
    if (!is_outside_run || !path || !contains(path, "/") || contains(path, "/lib-dynload/")) return;
    if (syscall(SYS_faccessat, AT_FDCWD, path, R_OK)) return;
    char command[MAX_COMMAND];
    read_command(command, sizeof command);
    list_outsider(command, path);
}

/* Lists a command that names the user's interpreter, and whose program the shim cannot follow. */
void list_unfollowed(char *const *words) {
    char command[MAX_COMMAND] = "";
    for (size_t used = 0; *words; words++) used += JOIN(command + used, sizeof command - used, *words, " ");
    list_outsider(command, "");
}

/* The size of the buffer that `add_variables` needs for its new entries. */
size_t room_for_additions(char *const *env) {
    size_t old = length_of(value_of(env, PRELOAD) ?: "") + length_of(value_of(env, "PYTHONPATH=") ?: "");
    return old + length_of(kept_preload) + length_of(shim) + length_of(hook) + 32;
}

static void add_kept(char **env) {
    for (char **entry = kept; *entry; entry++) {
        char name[64];
        JOIN(name, sizeof name, *entry);
        for (char *letter = name; *letter; letter++)
            if (*letter == '=') letter[1] = 0;
        /* A program's own options for a sanitizer stay, and reports.c redirects its reports. */
        if (!value_of(env, name)) set(env, name, *entry);
    }
}

/* Puts libraries before those of LD_PRELOAD. The colon tells `without_preload` that the variable was set. */
static size_t add_preload(char **env, const char *libraries, char *room) {
    const char *old = value_of(env, PRELOAD);
    if (old && contains(old, libraries)) return 0;
    set(env, PRELOAD, room);
    return JOIN(room, SIZE_MAX, PRELOAD, libraries, old ? ":" : "", old ?: "") + 1;
}

static int can_preload_shim(char **env, const struct program *program) {
    if (program->linkage == NOT_A_PROGRAM || program->linkage == FOREIGN) return 0;
    if (program->linkage == NEEDS_ASAN || names_asan(value_of(env, PRELOAD) ?: "")) {
        const char *options = value_of(env, "ASAN_OPTIONS=");
        if (!options && !value_of(env, LOGS)) options = value_of(kept, "ASAN_OPTIONS=");
        if (!contains(options ?: "", "verify_asan_link_order=0")) return 0;
    }
    /* With this variable the loader would print the shim's name. For another user it might not find the file. */
    return !value_of(env, "LD_TRACE_LOADED_OBJECTS=") && !syscall(SYS_faccessat, AT_FDCWD, shim, R_OK);
}

/* Adds to an environment with MAX_ADDED free places. Returns 0 if the shim loses sight of what the program starts. */
int add_variables(char **env, char *room, const struct program *program, int names_python) {
    if (*kept_preload && !value_of(env, LOGS)) {
        add_kept(env);
        room += add_preload(env, kept_preload, room);
    }
    if (!*hook || is_for_native_test(env)) return 1;
    const char *search = value_of(env, "PYTHONPATH=") ?: "";
    if (names_python && !contains(search, hook)) {
        set(env, "PYTHONPATH=", room);
        room += JOIN(room, SIZE_MAX, "PYTHONPATH=", hook, *search ? ":" : "", search) + 1;
    }
    if (contains(value_of(env, PRELOAD) ?: "", SHIM_NAME)) /* Valgrind is static, and passes it on to an interpreter. */
        return program->linkage != FOREIGN || value_of(env, READY);
    if (!can_preload_shim(env, program)) return program->linkage == NOT_A_PROGRAM;
    if (!value_of(env, LOGS)) add_kept(env);
    add_preload(env, shim, room);
    set(env, TRAIL, trail);
    return 1;
}

static int is_kept(const char *entry) {
    const char *names[] = {LOGS, KEPT_PRELOAD, STARTED, FORKS_VARIABLE "=", "PYTEST_SANITIZE_COVERAGE="};
    for (size_t i = 0; i < COUNT(names); i++)
        if (after(entry, names[i])) return 1;
    for (size_t i = 0; i < COUNT(paths); i++)
        if (after(entry, paths[i].variable)) return 1;
    const char *options = after(entry, "UBSAN_OPTIONS=") ?: *entry ? after(entry + 1, "SAN_OPTIONS=") : NULL;
    return options && contains(options, value_of(environ, LOGS) ?: "");
}

static char *new_entry(const char *name, const char *value) {
    size_t size = length_of(name) + length_of(value) + 1;
    char *entry = map_pages(size);
    if (entry) JOIN(entry, size, name, value);
    return entry;
}

/* Undoes `add_preload`. Returns any other entry as it is, and NULL for one that was not there before. */
static char *without_preload(char *entry, const char *libraries) {
    const char *value = after(entry, PRELOAD), *rest = value ? after(value, libraries) : NULL;
    if (rest && !*rest) return NULL;
    return rest && *rest == ':' ? new_entry(PRELOAD, rest + 1) : entry;
}

/* Takes the additions out. The kernel's list keeps its end, since Go and others look for more data behind that. A list
 * that setenv has made keeps its start, since setenv may free it. */
static void hide(const char *libraries, int has_kept) {
    size_t count = count_of(environ), first = count;
    char *visible[count + 1];
    for (size_t i = count; i--;) {
        int was_added = after(environ[i], TRAIL) || (has_kept && (is_kept(environ[i]) || after(environ[i], ADDED)));
        char *entry = was_added ? NULL : without_preload(environ[i], libraries);
        if (entry) visible[--first] = entry;
    }
    int is_kernels = (void *)environ > __builtin_frame_address(0);
    for (size_t i = 0; is_kernels && i < first; i++) *environ++ = ""; /* Go reads from the start, and skips these. */
    for (size_t i = first; i < count; i++) environ[i - first] = visible[i];
    environ[count - first] = NULL;
}

static void read_paths(void) {
    const char *lines = value_of(environ, TRAIL) ?: "";
    size_t used = JOIN(trail, sizeof trail, TRAIL);
    for (size_t i = 0; i < COUNT(paths); i++) {
        size_t length = 0;
        while (lines[length] && lines[length] != '\n') length++;
        const char *own = value_of(environ, paths[i].variable);
        JOIN(paths[i].value, own || length >= MAX_PATH ? MAX_PATH : length + 1, own ?: lines);
        lines += length + !!lines[length];
        used += JOIN(trail + used, sizeof trail - used, paths[i].value, "\n");
    }
}

static void read_kept(void) {
    if (!value_of(environ, LOGS)) return;
    int count = 0;
    kept[count++] = ADDED;
    for (char **entry = environ; *entry && count < MAX_KEPT; entry++)
        if (is_kept(*entry) && (kept[count] = new_entry("", *entry))) count++;
    kept_preload = value_of(kept, KEPT_PRELOAD) ?: "";
}

/* Whether the shim is in this process only to follow it. */
int only_follows(void) { return value_of(environ, TRAIL) && !value_of(environ, READY); }

void start_environment(void) {
    const struct link_map *module = module_at((uintptr_t)start_environment);
    shim = module ? module->l_name : "";
    read_paths();
    read_kept();
    is_outside_run = *hook && is_python && !value_of(environ, READY) && !is_for_native_test(environ);
    int has_kept = *kept && value_of(environ, ADDED);
    if (value_of(environ, TRAIL)) hide(shim, has_kept);
    else if (has_kept) hide(kept_preload, has_kept);
}
