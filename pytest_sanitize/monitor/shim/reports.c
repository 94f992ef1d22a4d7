/* Adds the Python stack and the command to a sanitizer's report. Also re-arms UBSan, so that a place which it has
 * reported also fails the next test. */
#include "shim.h"
#include <stdlib.h>

typedef void print_line(const char *);

static print_line *fatal_printer;
static int reports;

static const char *(*sanitize_racing_stack)(unsigned long); /* In races/python_stacks.c, if that is preloaded. */

static void print_context(print_line *print) {
    static char text[1 << 15];
    record_block_history();
    const char *later = sanitize_racing_stack ? sanitize_racing_stack(0) : NULL;
    const char *earlier = sanitize_racing_stack ? sanitize_racing_stack(1) : NULL;
    if (later) append(text, sizeof text, append(text, sizeof text, 0, "Stack (most recent call first):\n"), later);
    else read_python_stack(THIS_THREAD_SIGNAL, text, sizeof text);
    if (earlier) {
        size_t end = 0;
        while (((volatile char *)text)[end]) end++;
        if (!end) end = append(text, sizeof text, 0, "Stack (most recent call first):\n");
        append(text, sizeof text, append(text, sizeof text, end, "Previous access (most recent call first):\n"), earlier);
    }
    for (char *line = text, *end = text; *end; end++) {
        if (*end != '\n') continue;
        *end = 0;
        print(line);
        line = end + 1;
    }
    size_t used = append(text, sizeof text, 0, "\036command ");
    read_command(text + used, 400);
    print(text);
}

static void *symbol_of(const char *library, const char *name) {
    void *(*real_dlopen)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    void *handle = real_dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    return handle ? dlsym(handle, name) : NULL;
}

static void send_reports_to(void (*set_report_path)(const char *), const char *name) {
    char path[1100];
    append(path, sizeof path, append(path, sizeof path, 0, log_directory), name);
    if (set_report_path) set_report_path(path);
}

/* gcc's UBSan is a second runtime with a log of its own. A runtime's own hook prints a line to that log. */
static print_line *gcc_ubsan_printer, *first_printer;
static void (*set_gcc_ubsan_path)(const char *); /* NULL after its first report. */

/* Every sanitizer calls this hook at the end of a report. */
EXPORT void __sanitizer_report_error_summary(const char *summary) {
    if (!first_printer) first_printer = dlsym(RTLD_NEXT, "__sanitizer_report_error_summary");
    int from_ubsan = summary[0] && summary[9] == 'U'; /* SUMMARY: UndefinedBehaviorSanitizer */
    print_line *print = from_ubsan && gcc_ubsan_printer ? gcc_ubsan_printer : first_printer;
    if (!print) return;
    int usual_errno = errno; /* The program goes on after a report of UBSan or TSan. */
    reports++;
    print(summary);
    if (*log_directory) print_context(print);
    errno = usual_errno;
}

/* An interpreter with MSan's static runtime calls this with all that the runtime prints: see msan_hooks.c in
 * instrument/cpython. MSan goes on after a report and repeats it without end, so a flood in one test is made fatal. */
enum { FLOOD = 500 };
static int reports_before_test;
static void (*__msan_set_keep_going)(int);

EXPORT void sanitize_on_print(const char *text) {
    for (const char *start = "SUMMARY: "; *start;)
        if (*text++ != *start++) return;
    if (!fatal_printer) return;
    int usual_errno = errno;
    if (++reports - reports_before_test > FLOOD && __msan_set_keep_going) __msan_set_keep_going(0);
    print_context(fatal_printer);
    errno = usual_errno;
}

/* How many reports the sanitizers have made in this process. */
EXPORT int sanitize_reports(void) { return reports; }

/* A runtime that is linked into the interpreter keeps its own hook, but still calls this before it dies. */
static void on_death(void) {
    if (!reports && fatal_printer) print_context(fatal_printer);
}

/* UBSan reports a place once: it overwrites the column in the place's static description with all ones. */
struct place { const char *file; uint32_t line, column; };
enum { MAX_DISARMED = 1 << 20 };
static struct { struct place *place, as_reported; } *disarmed; /* Mapped on first use. */
static int disarmed_count, lost_track;
static void (*__ubsan_get_current_report_data)(const char **, const char **, const char **, unsigned *, unsigned *,
                                               char **);

/* Searches the writable data of a binary for the description of the place that was just reported. */
static int remember_place(struct dl_phdr_info *module, size_t size, void *argument) {
    const struct place *reported = argument;
    int holds_file_name = 0;
    for (int i = 0; i < module->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
        holds_file_name |= (uintptr_t)reported->file - module->dlpi_addr - segment->p_vaddr < segment->p_memsz;
    }
    for (int i = 0; holds_file_name && i < module->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W)) continue;
        uintptr_t start = module->dlpi_addr + segment->p_vaddr, end = start + segment->p_filesz;
        for (uintptr_t at = (start + 7) & ~(uintptr_t)7; at + sizeof(struct place) <= end; at += 8) {
            struct place *place = (struct place *)at;
            if (place->file != reported->file || place->line != reported->line || ~place->column) continue;
            int known = 0;
            for (int k = 0; k < disarmed_count; k++) known |= disarmed[k].place == place;
            if (known || disarmed_count == MAX_DISARMED) continue;
            disarmed[disarmed_count].place = place;
            disarmed[disarmed_count++].as_reported = *reported;
        }
    }
    return holds_file_name;
}

EXPORT void __ubsan_on_report(void) {
    const char *kind, *message;
    char *address;
    struct place reported;
    int before = disarmed_count;
    /* Only now has gcc's UBSan read its options. Beside another runtime, it applies log_path to that one. */
    send_reports_to(set_gcc_ubsan_path, "/sanitizer-ubsan");
    set_gcc_ubsan_path = NULL;
    if (!disarmed) disarmed = map_pages(MAX_DISARMED * sizeof *disarmed);
    if (disarmed && __ubsan_get_current_report_data) {
        __ubsan_get_current_report_data(&kind, &message, &reported.file, &reported.line, &reported.column, &address);
        dl_iterate_phdr(remember_place, &reported);
    }
    lost_track |= disarmed_count == before;
}

static void rearm(void *argument) {
    __typeof__(disarmed) entry = argument;
    if (entry->place->file == entry->as_reported.file) entry->place->column = entry->as_reported.column;
}

/* Returns how many places will report again, or -1 if one will not. A place's library may have been unloaded. */
EXPORT int sanitize_rearm(void) {
    int count = disarmed_count;
    for (int i = 0; i < count; i++) call_with_recovery(rearm, &disarmed[i]);
    disarmed_count = 0;
    reports_before_test = reports;
    return lost_track ? -1 : count;
}

void start_reports(void) {
    void (*__sanitizer_set_death_callback)(void (*)(void)) = LOOK_UP(__sanitizer_set_death_callback);
    if (!__sanitizer_set_death_callback) return;
    print_line *visible = dlsym(RTLD_DEFAULT, "__sanitizer_report_error_summary");
    Dl_info ours, theirs;
    if (dladdr(on_death, &ours) && dladdr(visible, &theirs) && ours.dli_fbase != theirs.dli_fbase) {
        fatal_printer = visible;
        __sanitizer_set_death_callback(on_death);
    }
    first_printer = dlsym(RTLD_NEXT, "__sanitizer_report_error_summary");
    __ubsan_get_current_report_data = LOOK_UP(__ubsan_get_current_report_data);
    __msan_set_keep_going = LOOK_UP(__msan_set_keep_going);
    sanitize_racing_stack = LOOK_UP(sanitize_racing_stack);
    gcc_ubsan_printer = symbol_of("libubsan.so.1", "__sanitizer_report_error_summary");
    set_gcc_ubsan_path = symbol_of("libubsan.so.1", "__sanitizer_set_report_path");
    /* A script may have replaced the runtime's options, and log_path with them. */
    if (getenv(STARTED_LIST_VARIABLE) || !dlsym(RTLD_DEFAULT, "Py_IsInitialized"))
        send_reports_to(dlsym(RTLD_DEFAULT, "__sanitizer_set_report_path"), "/sanitizer-native");
    send_reports_to(set_gcc_ubsan_path, "/sanitizer-ubsan");
    dlerror();
}
