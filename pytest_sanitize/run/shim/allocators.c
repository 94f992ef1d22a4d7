/* CPython's allocators, set before it starts, so that the tools see every object. */
#include "shim.h"
#include <stdlib.h>
#include <string.h>

enum { MEM_DOMAIN = 1, OBJECT_DOMAIN = 2, ONE_DIGIT_INT = 28 };

/* pymalloc is many times quicker than a tool's malloc, and hides errors. It serves only where no test will
 * look: while pytest is imported, and in the controller while it reports. It passes on blocks not its own. */
static struct allocator {
    void *context, *(*allocate)(void *, size_t), *(*allocate_zeroed)(void *, size_t, size_t);
    void *(*resize)(void *, void *, size_t), (*release)(void *, void *);
} pymalloc;
static int pooling;

EXPORT void sanitize_pool(int on) { pooling = on && pymalloc.allocate; }

static void *allocate(void *context, size_t size) {
    if (pooling) return pymalloc.allocate(pymalloc.context, size);
    /* CPython 3.11 reads the unset digit of a zero, and under Valgrind that taints whatever the number reaches. */
    return size == ONE_DIGIT_INT ? calloc(1, size) : malloc(size ?: 1);
}

static void *allocate_zeroed(void *context, size_t count, size_t size) {
    if (pooling) return pymalloc.allocate_zeroed(pymalloc.context, count, size);
    return count && size ? calloc(count, size) : malloc(1);
}

static void *resize(void *context, void *block, size_t size) {
    if (!block) return allocate(context, size);
    return pymalloc.resize ? pymalloc.resize(pymalloc.context, block, size) : realloc(block, size ?: 1);
}

static void release(void *context, void *block) { free(block); }
static void *allocate_arena(void *context, size_t size) { return calloc(1, size); }

void start_allocators(void) {
    void (*PyMem_GetAllocator)(int, void *) = LOOK_UP(PyMem_GetAllocator);
    void (*PyMem_SetAllocator)(int, void *) = LOOK_UP(PyMem_SetAllocator);
    void (*PyObject_SetArenaAllocator)(void *) = LOOK_UP(PyObject_SetArenaAllocator);
    const char *tools = getenv("PYTEST_SANITIZE"), *mode = getenv("PYTEST_SANITIZE_MALLOC");
    if (!PyMem_SetAllocator) return;
    struct allocator ours = {NULL, allocate, allocate_zeroed, resize, release};
    if (mode && !strcmp(mode, "pool-first")) {
        PyMem_GetAllocator(OBJECT_DOMAIN, &pymalloc);
        ours.context = pymalloc.context, ours.release = pymalloc.release, pooling = 1;
    }
    /* Unlike PYTHONMALLOC, this also reaches `python -I`. */
    for (int domain = MEM_DOMAIN; mode && domain <= OBJECT_DOMAIN; domain++) PyMem_SetAllocator(domain, &ours);
    /* CPython maps the memory that holds its frames, and LSan would not look there. */
    if (tools && strstr(tools, "lsan")) PyObject_SetArenaAllocator((void *[]){NULL, allocate_arena, release});
}
