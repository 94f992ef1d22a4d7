/* CPython's allocators, set before it starts, so that the tools see every object. */
#include "shim.h"
#include <stdlib.h>
#include <string.h>

enum { MEM_DOMAIN = 1, OBJECT_DOMAIN = 2, ONE_DIGIT_INT = 28 };

/* CPython 3.11 reads the unset digit of a zero, and under Valgrind that taints whatever the number reaches. */
static void *allocate(void *context, size_t size) { return size == ONE_DIGIT_INT ? calloc(1, size) : malloc(size ?: 1); }
static void *allocate_zeroed(void *context, size_t count, size_t size) { return count && size ? calloc(count, size) : malloc(1); }
static void *resize(void *context, void *block, size_t size) { return realloc(block, size ?: 1); }
static void release(void *context, void *block) { free(block); }
static void *allocate_arena(void *context, size_t size) { return calloc(1, size); }

void start_allocators(void) {
    void (*PyMem_SetAllocator)(int, void *) = LOOK_UP(PyMem_SetAllocator);
    void (*PyObject_SetArenaAllocator)(void *) = LOOK_UP(PyObject_SetArenaAllocator);
    const char *tools = getenv("PYTEST_SANITIZE");
    /* Unlike PYTHONMALLOC, this also reaches `python -I`. */
    if (getenv("PYTEST_SANITIZE_MALLOC") && PyMem_SetAllocator)
        for (int domain = MEM_DOMAIN; domain <= OBJECT_DOMAIN; domain++)
            PyMem_SetAllocator(domain, (void *[]){NULL, allocate, allocate_zeroed, resize, release});
    /* CPython maps the memory that holds its frames, and LSan would not look there. */
    if (tools && strstr(tools, "lsan") && PyObject_SetArenaAllocator)
        PyObject_SetArenaAllocator((void *[]){NULL, allocate_arena, release});
}
