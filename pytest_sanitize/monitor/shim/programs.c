/* Finds the file that an exec will start, and tells whether the shim can be preloaded into it. */
#include "exec.h"
#include <sys/stat.h>

enum { MAX_SCRIPT_DEPTH = 4 /* As in the kernel. */, MAX_NAME = 256 };

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden"))); /* The shim's own header. */

static int get_status(const char *path, struct stat *status) {
    return !syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
}

static int is_same_file(const char *first, const char *second) {
    struct stat one, other;
    return get_status(first, &one) && get_status(second, &other) && one.st_ino == other.st_ino &&
           one.st_dev == other.st_dev;
}

static int is_executable(const char *path, struct stat *status) {
    return get_status(path, status) && S_ISREG(status->st_mode) && !syscall(SYS_faccessat, AT_FDCWD, path, X_OK);
}

static int read_at(int fd, void *buffer, size_t size, size_t offset) {
    return syscall(SYS_pread64, fd, buffer, size, offset) == (long)size;
}

static char *read_text_at(int fd, char *buffer, size_t size, size_t offset) {
    long length = syscall(SYS_pread64, fd, buffer, size - 1, offset);
    buffer[length > 0 ? length : 0] = 0;
    return buffer;
}

/* Whether the text, a library's name or a list of them, has gcc's or clang's runtime of ASan. */
int names_asan(const char *libraries) { return contains(libraries, "libasan") || contains(libraries, "clang_rt.asan"); }

static int find_segment(int fd, const ElfW(Ehdr) *header, unsigned type, uintptr_t address, ElfW(Phdr) *segment) {
    for (int i = 0; i < header->e_phnum; i++) {
        if (!read_at(fd, segment, sizeof *segment, header->e_phoff + i * sizeof *segment)) return 0;
        if (segment->p_type == type && (!address || address - segment->p_vaddr < segment->p_filesz)) return 1;
    }
    return 0;
}

static int needs_asan(int fd, const ElfW(Ehdr) *header) {
    ElfW(Phdr) segment;
    ElfW(Dyn) entries[128];
    if (!find_segment(fd, header, PT_DYNAMIC, 0, &segment)) return 0;
    size_t size = segment.p_filesz < sizeof entries ? segment.p_filesz : sizeof entries;
    size_t count = read_at(fd, entries, size, segment.p_offset) ? size / sizeof *entries : 0, names = 0;
    for (size_t i = 0; i < count; i++)
        if (entries[i].d_tag == DT_STRTAB && find_segment(fd, header, PT_LOAD, entries[i].d_un.d_ptr, &segment))
            names = segment.p_offset + entries[i].d_un.d_ptr - segment.p_vaddr;
    char name[MAX_NAME];
    for (size_t i = 0; names && i < count; i++) {
        if (entries[i].d_tag != DT_NEEDED) continue;
        if (names_asan(read_text_at(fd, name, sizeof name, names + entries[i].d_un.d_val))) return 1;
    }
    return 0;
}

/* The shim is safe only with the loader, and so the C library, that has loaded it here. */
static int has_our_loader(int fd, const ElfW(Ehdr) *header) {
    ElfW(Phdr) segment;
    char loader[MAX_NAME];
    if (!find_segment(fd, header, PT_INTERP, 0, &segment)) return 0;
    for (const struct link_map *module = _r_debug.r_map; module; module = module->l_next)
        if (module->l_addr == _r_debug.r_ldbase)
            return is_same_file(read_text_at(fd, loader, sizeof loader, segment.p_offset), module->l_name);
    return 0;
}

static enum linkage linkage_of_binary(int fd) {
    ElfW(Ehdr) header;
    if (!read_at(fd, &header, sizeof header, 0) || header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS] ||
        header.e_machine != __ehdr_start.e_machine || !has_our_loader(fd, &header))
        return FOREIGN;
    return needs_asan(fd, &header) ? NEEDS_ASAN : ORDINARY;
}

static int is_blank(char letter) { return letter == ' ' || letter == '\t'; }

/* Leaves only the interpreter of a "#!" line in the buffer. Returns all that follows it, as one word, or NULL. */
static char *split_first_line(char *line) {
    char *from = line + 2, *to = line, *end = line;
    while (*end && *end != '\n') end++;
    while (is_blank(end[-1])) end--;
    *end = 0;
    while (is_blank(*from)) from++;
    while (*from && !is_blank(*from)) *to++ = *from++;
    *to = 0;
    while (is_blank(*from)) from++;
    return *from ? from : NULL;
}

static enum linkage linkage_of(const char *path, char interpreter[MAX_FIRST_LINE], char **option, int depth) {
    struct stat status;
    if (depth > MAX_SCRIPT_DEPTH || !is_executable(path, &status)) return NOT_A_PROGRAM;
    int fd = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return FOREIGN;
    int is_binary = after(read_text_at(fd, interpreter, MAX_FIRST_LINE, 0), ELFMAG) != NULL;
    enum linkage linkage = is_binary && !(status.st_mode & (S_ISUID | S_ISGID)) ? linkage_of_binary(fd) : FOREIGN;
    syscall(SYS_close, fd);
    if (after(interpreter, "#!")) *option = split_first_line(interpreter);
    else *interpreter = 0;
    if (is_binary) return linkage;
    char next[MAX_FIRST_LINE], *next_option;
    /* execvp gives a script with no such line to the shell. */
    return linkage_of(*interpreter ? interpreter : "/bin/sh", next, &next_option, depth + 1);
}

/* Searches PATH as execvp does. */
static void search(char path[MAX_PATH], const char *name) {
    struct stat status;
    for (const char *folders = value_of(environ, "PATH=") ?: "/bin:/usr/bin";; folders++) {
        size_t used = 0;
        for (; *folders && *folders != ':'; folders++)
            if (used < MAX_PATH - 1) path[used++] = *folders;
        JOIN(path + used, MAX_PATH - used, used ? "/" : "./", name);
        if (is_executable(path, &status)) return;
        if (!*folders) break;
    }
    *path = 0;
}

void examine_program(struct program *program, const char *name, int searches_path) {
    if (searches_path && !contains(name, "/")) search(program->path, name);
    else JOIN(program->path, MAX_PATH, name);
    program->interpreter[0] = 0;
    program->option = NULL;
    program->linkage = linkage_of(program->path, program->interpreter, &program->option, 0);
}

const char *name_in(const char *path) {
    const char *name = path;
    while (*path)
        if (*path++ == '/') name = path;
    return name;
}

/* For the `start` "/venv/bin/python" and a path to "python3" in that folder, however it is spelled, returns "3".
 * Returns NULL for a file in another folder, or with another name. */
const char *rest_of_name(const char *path, const char *start) {
    const char *rest = *start ? after(name_in(path), name_in(start)) : NULL;
    if (!rest) return NULL;
    char folder[name_in(path) - path + 1], wanted[name_in(start) - start + 1];
    JOIN(folder, sizeof folder, path);
    JOIN(wanted, sizeof wanted, start);
    return is_same_file(*folder ? folder : ".", wanted) ? rest : NULL;
}
