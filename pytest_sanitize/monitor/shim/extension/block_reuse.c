/* Reuses dead blocks while one of the plugin's own interpreters imports pytest, which makes a million of them.
 *
 * A tool's malloc and free are slow, and its quarantine fills pages that each fork and exit pay for again. Reuse hides
 * a use after free, so it ends before any of the project's code can run. It leaves nothing behind: each living object
 * has a block of the tool's, of exactly its size, and the dead blocks go back to the tool. The GIL guards all this. */
#include <Python.h>

enum { LARGEST = 1024, RECENT = 1 << 14, ALIGNMENT = 16 };

static struct domain {
    PyMemAllocatorDomain name;
    PyMemAllocatorEx usual, ours; /* Not on the stack, where MSan might take them for unset. */
    void *dead[LARGEST + 1]; /* A chain of blocks for each size. */
    /* The sizes of recent blocks, by a hash of their address. A block that lost its place is freed as usual. */
    struct recent { void *block; size_t size; } recent[RECENT];
} *domains;

static struct recent *place_of(struct domain *domain, void *block) {
    return &domain->recent[(uintptr_t)block / ALIGNMENT * 0x9e3779b97f4a7c15 / (UINT64_MAX / RECENT + 1)];
}

static void *remember(struct domain *domain, void *block, size_t size) {
    if (block && size >= sizeof(void *) && size <= LARGEST) *place_of(domain, block) = (struct recent){block, size};
    return block;
}

/* Returns the block's size, or 0 if it is not known. */
static size_t forget(struct domain *domain, void *block) {
    struct recent *place = place_of(domain, block);
    if (!block || place->block != block) return 0;
    place->block = NULL;
    return place->size;
}

/* The block is zeroed, since a leak check would take a pointer that was left in it for a live one. */
static void *take_dead(struct domain *domain, size_t size) {
    void **block = size <= LARGEST ? domain->dead[size] : NULL;
    if (!block) return NULL;
    domain->dead[size] = *block;
    return memset(block, 0, size);
}

static void *allocate(void *context, size_t size) {
    struct domain *domain = context;
    return remember(domain, take_dead(domain, size) ?: domain->usual.malloc(domain->usual.ctx, size), size);
}

static void *allocate_zeroed(void *context, size_t count, size_t each) {
    struct domain *domain = context;
    size_t size = count * each; /* CPython has refused an overflow. */
    return remember(domain, take_dead(domain, size) ?: domain->usual.calloc(domain->usual.ctx, count, each), size);
}

static void release(void *context, void *block) {
    struct domain *domain = context;
    size_t size = forget(domain, block);
    if (!size) return domain->usual.free(domain->usual.ctx, block);
    *(void **)block = domain->dead[size];
    domain->dead[size] = block;
}

static void *resize(void *context, void *block, size_t size) {
    struct domain *domain = context;
    if (!block) return allocate(domain, size);
    size_t old_size = forget(domain, block);
    if (!old_size) return remember(domain, domain->usual.realloc(domain->usual.ctx, block, size), size);
    void *moved = allocate(domain, size);
    if (!moved) return NULL;
    memcpy(moved, block, Py_MIN(old_size, size));
    release(domain, remember(domain, block, old_size));
    return moved;
}

PyObject *start_block_reuse(PyObject *module, PyObject *unused) {
    if (!(domains = calloc(2, sizeof *domains))) return PyErr_NoMemory();
    domains[0].name = PYMEM_DOMAIN_MEM, domains[1].name = PYMEM_DOMAIN_OBJ;
    for (struct domain *domain = domains; domain < domains + 2; domain++) {
        PyMem_GetAllocator(domain->name, &domain->usual);
        domain->ours = (PyMemAllocatorEx){domain, allocate, allocate_zeroed, resize, release};
        PyMem_SetAllocator(domain->name, &domain->ours);
    }
    Py_RETURN_NONE;
}

PyObject *end_block_reuse(PyObject *module, PyObject *unused) {
    for (struct domain *domain = domains; domain < domains + 2; domain++) {
        PyMem_SetAllocator(domain->name, &domain->usual);
        for (size_t size = 0; size <= LARGEST; size++)
            for (void *block; (block = take_dead(domain, size));) domain->usual.free(domain->usual.ctx, block);
    }
    free(domains);
    domains = NULL;
    Py_RETURN_NONE;
}
