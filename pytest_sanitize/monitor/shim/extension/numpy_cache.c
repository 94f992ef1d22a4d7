/* Stops NumPy from keeping the data and the shapes of dead arrays for reuse, which would hide a use after free.
 *
 * This needs none of NumPy's headers: the layouts and the places in the table of the C API are part of its ABI. */
#include <Python.h>

enum { ARRAY_TYPE_IN_API = 2, DEFAULT_HANDLER_IN_API = 306, TOO_LARGE_TO_KEEP = 1 << 20 };

struct handler { /* A PyDataMem_Handler of version 1. */
    char name[127];
    unsigned char version;
    void *context, *allocate, *allocate_zeroed, *resize;
    void (*release)(void *context, void *block, size_t size);
};

static void (*usual_release)(void *, void *, size_t);

/* The default memory handler keeps a block only if it is told a small size for it. */
static void release(void *context, void *block, size_t size) {
    usual_release(context, block, size < TOO_LARGE_TO_KEEP ? TOO_LARGE_TO_KEEP : size);
}

struct array { /* The start of a PyArrayObject. One block holds the shape, and after it the strides. */
    PyObject_HEAD
    char *data;
    int dimensions;
    Py_ssize_t *shape, *strides;
};

static destructor usual_deallocate;
__attribute__((weak)) int sanitize_is_watching(void); /* In injection/watch.c, which would take our malloc for a site. */

/* NumPy always keeps the block of the shape. So it gets a copy to keep, and the one that others knew is freed. */
static void deallocate(PyObject *object) {
    struct array *array = (struct array *)object;
    Py_ssize_t *known = array->shape, size = 2 * array->dimensions * sizeof *known;
    int is_usual = size && known && array->strides == known + array->dimensions;
    Py_ssize_t *copy = is_usual && !(sanitize_is_watching && sanitize_is_watching()) ? PyMem_RawMalloc(size) : NULL;
    if (copy) array->shape = memcpy(copy, known, size), array->strides = copy + array->dimensions;
    usual_deallocate(object);
    if (copy) PyMem_RawFree(known);
}

/* Takes the capsule `_ARRAY_API` of NumPy 1.22 or later. */
PyObject *bypass_numpy_cache(PyObject *module, PyObject *capsule) {
    PyObject ***api = PyCapsule_GetPointer(capsule, NULL);
    struct handler *handler = api ? PyCapsule_GetPointer(*api[DEFAULT_HANDLER_IN_API], "mem_handler") : NULL;
    if (!handler) return NULL;
    PyTypeObject *type = (PyTypeObject *)api[ARRAY_TYPE_IN_API];
    if (!usual_release) usual_release = handler->release, handler->release = release;
    if (!usual_deallocate) usual_deallocate = type->tp_dealloc, type->tp_dealloc = deallocate;
    Py_RETURN_NONE;
}
