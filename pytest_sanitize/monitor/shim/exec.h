/* Declarations that exec.c, environment.c and programs.c share.
 *
 * Their code also runs in the child of a vfork, and under MSan. It uses no heap and no string function of libc. */
#pragma once
#include "shim.h"

enum { MAX_PATH = 4096, MAX_FIRST_LINE = 256 /* The kernel reads no more of a script. */ };

static inline size_t length_of(const char *text) {
    size_t length = 0;
    while (((const volatile char *)text)[length]) length++;
    return length;
}

/* Returns the rest of the text, or NULL if it does not begin with the prefix. */
static inline const char *after(const char *text, const char *prefix) {
    while (*prefix)
        if (*text++ != *prefix++) return NULL;
    return text;
}

static inline int contains(const char *text, const char *part) {
    for (; *text; text++)
        if (after(text, part)) return 1;
    return 0;
}

static inline size_t count_of(char *const *list) {
    size_t count = 0;
    while (list && list[count]) count++;
    return count;
}

/* Writes the texts to the buffer, one after the other, and returns their length. */
#define JOIN(buffer, size, ...) join(buffer, size, (const char *[]){__VA_ARGS__, NULL})
static inline size_t join(char *buffer, size_t size, const char **parts) {
    size_t used = 0;
    while (*parts) used = append(buffer, size, used, *parts++);
    return used;
}

/* programs.c */
enum linkage {
    NOT_A_PROGRAM, /* The exec will fail. */
    FOREIGN,       /* It cannot load the shim: it is static, set-user-ID, or for another C library or processor. */
    NEEDS_ASAN,    /* That runtime refuses to start after another library, unless an option allows it. */
    ORDINARY,
};
struct program {
    char path[MAX_PATH];
    char interpreter[MAX_FIRST_LINE]; /* From a script's first line, or empty. */
    char *option;                     /* The rest of that line, or NULL. */
    enum linkage linkage;             /* For a script, that of its interpreter. */
};
void examine_program(struct program *program, const char *name, int searches_path);
int names_asan(const char *libraries);
const char *name_in(const char *path);
const char *rest_of_name(const char *path, const char *start);

/* environment.c. Outside a run of pytest, the three paths are empty. */
enum { MAX_ADDED = 24 };
extern char python[], run_python[]; /* How the paths of the user's interpreter begin, and those of the run's links. */
extern char hook[];                 /* The folder that, on PYTHONPATH, makes that interpreter join the run. */
const char *value_of(char *const *env, const char *name);
int is_for_native_test(char *const *env);
size_t room_for_additions(char *const *env);
int add_variables(char **env, char *room, const struct program *program, int names_python);
void list_unfollowed(char *const *words);
