/* Leak checks in a stock CPython: which test allocated each block, and from where. */
#include "shim.h"
#include <unwind.h>

enum { DEPTH = 24, MAX_TRACES = 1 << 17, MAX_SIZES = 4096, TRACED = 1u << 31, REGION_BITS = 24, GRAIN_BITS = 5 };

/* All of this is in mapped memory, which LSan does not scan. ASan's blocks start at least 32 bytes apart. */
static uint32_t **regions;
static struct trace { uint32_t tag, depth; uintptr_t frames[DEPTH]; } *traces;
static uint32_t current_tag, traced_size_count;
static size_t traced_sizes[MAX_SIZES];
static __thread __attribute__((tls_model("initial-exec"))) int unwinding;

static uint32_t *mark_of(uintptr_t block, int create) {
    uint32_t **region = &regions[block >> REGION_BITS];
    if (!*region && create) __sync_bool_compare_and_swap(region, NULL, map_pages(4 << (REGION_BITS - GRAIN_BITS)));
    return *region ? *region + ((block & ((1 << REGION_BITS) - 1)) >> GRAIN_BITS) : NULL;
}

static _Unwind_Reason_Code trace_step(struct _Unwind_Context *context, void *argument) {
    struct trace *trace = argument;
    trace->frames[trace->depth++] = _Unwind_GetIP(context) - 1;
    return trace->depth < DEPTH ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static int is_traced(size_t size) {
    for (uint32_t i = 0; i < traced_size_count; i++)
        if (traced_sizes[i] == size) return 1;
    return 0;
}

/* Equal stacks share a record, found by its hash. */
static uint32_t trace_here(uint32_t tag) {
    struct trace here = {.tag = tag};
    unwinding = 1;
    _Unwind_Backtrace(trace_step, &here);
    unwinding = 0;
    uintptr_t hash = tag;
    for (uint32_t i = 0; i < here.depth; i++) hash = hash * 1000003 + here.frames[i];
    for (uint32_t probe = 0; probe < 64; probe++) {
        uint32_t index = ((hash ^ hash >> 29) + probe) % MAX_TRACES, same = 0;
        if (__sync_bool_compare_and_swap(&traces[index].tag, 0, tag)) traces[index] = here;
        while (same < here.depth && traces[index].frames[same] == here.frames[same]) same++;
        if (same == here.depth && traces[index].tag == tag) return TRACED | index;
    }
    return tag;
}

static void on_malloc(const volatile void *block, size_t size) {
    uint32_t tag = current_tag, *mark = mark_of((uintptr_t)block, tag != 0);
    if (mark) *mark = tag && traced_size_count && !unwinding && is_traced(size) ? trace_here(tag) : tag;
}

static void on_free(const volatile void *block) {}

/* Blocks allocated from now on carry this tag, and those of the given sizes their stack too. */
EXPORT void sanitize_tag(uint32_t tag, const size_t *sizes, uint32_t count) {
    int (*__sanitizer_install_malloc_and_free_hooks)(void *, void *);
    if (!regions) {
        regions = map_pages(sizeof *regions << (48 - REGION_BITS));
        traces = map_pages(sizeof *traces * MAX_TRACES);
        __sanitizer_install_malloc_and_free_hooks = LOOK_UP(__sanitizer_install_malloc_and_free_hooks);
        __sanitizer_install_malloc_and_free_hooks(on_malloc, on_free);
    }
    for (traced_size_count = 0; traced_size_count < count && traced_size_count < MAX_SIZES; traced_size_count++)
        traced_sizes[traced_size_count] = sizes[traced_size_count];
    current_tag = tag;
}

EXPORT uint32_t sanitize_tag_of(uintptr_t block) {
    uint32_t *mark = regions ? mark_of(block, 0) : NULL;
    return !mark ? 0 : *mark & TRACED ? traces[*mark & ~TRACED].tag : *mark;
}

/* The number of a block's stack, or -1. */
EXPORT int sanitize_trace_of(uintptr_t block) {
    uint32_t *mark = mark_of(block, 0);
    return mark && *mark & TRACED ? (int)(*mark & ~TRACED) : -1;
}

EXPORT void sanitize_put_trace(int fd, int index) {
    for (uint32_t i = 0; i < traces[index].depth; i++) put_frame(fd, traces[index].frames[i]);
}

/* Valgrind's client request: a sequence of rotations that does nothing on a real processor. */
static uintptr_t ask_valgrind(uintptr_t request, uintptr_t first, uintptr_t second) {
    volatile uintptr_t arguments[6] = {request, first, second};
    uintptr_t result = 0;
#if defined(__x86_64__)
    __asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi; xchgq %%rbx, %%rbx"
                     : "+d"(result) : "a"(arguments) : "cc", "memory");
#elif defined(__aarch64__)
    __asm__ volatile("mov x3, #0; mov x4, %1; ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51;"
                     "ror x12, x12, #61; orr x10, x10, x10; mov %0, x3"
                     : "=r"(result) : "r"(arguments) : "cc", "memory", "x3", "x4");
#endif
    return result;
}

EXPORT int sanitize_under_valgrind(void) { return ask_valgrind(0x1001, 0, 0) != 0; }

/* The collector's lists reach every container, leaked or not, so containers leave them for the check.
 * The caller holds the GIL, and no Python code runs meanwhile. */
EXPORT int sanitize_check_leaks(void *get_objects) {
    void *(*PyObject_CallNoArgs)(void *) = LOOK_UP(PyObject_CallNoArgs);
    long (*PyList_Size)(void *) = LOOK_UP(PyList_Size);
    void *(*PyList_GetItem)(void *, long) = LOOK_UP(PyList_GetItem);
    void (*Py_IncRef)(void *) = LOOK_UP(Py_IncRef), (*Py_DecRef)(void *) = LOOK_UP(Py_DecRef);
    void (*PyObject_GC_Track)(void *) = LOOK_UP(PyObject_GC_Track);
    void (*PyObject_GC_UnTrack)(void *) = LOOK_UP(PyObject_GC_UnTrack);
    int (*__lsan_do_recoverable_leak_check)(void) = LOOK_UP(__lsan_do_recoverable_leak_check);

    void *list = PyObject_CallNoArgs(get_objects);
    if (!list) return -1;
    long count = PyList_Size(list);
    uintptr_t *hidden = map_pages((count + 1) * sizeof *hidden); /* Inverted: Valgrind scans mapped memory. */
    for (long i = 0; i < count; i++) {
        void *object = PyList_GetItem(list, i);
        Py_IncRef(object);
        PyObject_GC_UnTrack(object);
        hidden[i] = ~(uintptr_t)object;
    }
    Py_DecRef(list);
    int found = 0;
    if (sanitize_under_valgrind()) ask_valgrind(('M' << 24 | 'C' << 16) + 6, 0, 1); /* Only what was added. */
    else found = __lsan_do_recoverable_leak_check();
    for (long i = 0; i < count; i++) PyObject_GC_Track((void *)~hidden[i]);
    for (long i = 0; i < count; i++) Py_DecRef((void *)~hidden[i]);
    syscall(SYS_munmap, hidden, (count + 1) * sizeof *hidden);
    return found;
}
