/* An extension module that stops CPython from keeping dead objects for reuse. An object on a free list is never
 * freed, so a tool sees no use after free; and a leaked one has the stack of whoever first allocated its block.
 *
 * The lists are private, so this is compiled against the internal headers of the interpreter that imports it. */
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_context.h>

#define VERSION (PY_MAJOR_VERSION * 100 + PY_MINOR_VERSION)
/* Replaces a type's deallocator, but only once: a program may initialize Python again. */
#define REPLACE_DEALLOCATOR(name, type) \
    if (!usual_##name) usual_##name = (type)->tp_dealloc, (type)->tp_dealloc = deallocate_##name

#if VERSION >= 314

/* All lists are of one type, and a size of -1 switches one off for good. */
static void bypass_lists(void) {
    struct _Py_freelists *all = &PyInterpreterState_Get()->object_state.freelists;
    int enabled = PyGC_Enable();
    PyGC_Collect(); /* Empties the lists. */
    if (!enabled) PyGC_Disable();
    for (struct _Py_freelist *list = (void *)all; list < (struct _Py_freelist *)(all + 1); list++)
        *list = (struct _Py_freelist){.size = -1};
}

#else

/* Most of the older lists cannot be switched off, so they are emptied after each deallocation of their types. */
#define EMPTY_ARRAY(items, count, release) \
    do { \
        while ((count) > 0) release((items)[--(count)]); \
        if (clear_arrays) memset(items, 0, sizeof(items)); \
    } while (0)
#define EMPTY_CHAIN(head, count, link, release) \
    for (void *dead; (dead = (head)); (count)--) (head) = (void *)(head)->link, release(dead)

/* The eval loop frees floats without their deallocator. But a chain that is empty and counts as full stays empty,
 * until a full collection resets the count. */
#define CLOSE_CHAIN(head, count, link, release) \
    do { EMPTY_CHAIN(head, count, link, release); if ((count) >= 0) (count) = INT_MAX; } while (0)

static void empty_lists(int clear_arrays) {
#if VERSION == 313
    struct _Py_object_freelists *all = &PyInterpreterState_Get()->object_state.freelists;
    PySliceObject **slice = &all->slices.slice_cache;
    EMPTY_ARRAY(all->lists.items, all->lists.numfree, PyObject_GC_Del);
    EMPTY_ARRAY(all->dicts.items, all->dicts.numfree, PyObject_GC_Del);
    EMPTY_ARRAY(all->dictkeys.items, all->dictkeys.numfree, PyMem_Free);
    EMPTY_ARRAY(all->async_gens.items, all->async_gens.numfree, PyObject_GC_Del);
    EMPTY_ARRAY(all->async_gen_asends.items, all->async_gen_asends.numfree, PyObject_GC_Del);
    EMPTY_CHAIN(all->contexts.items, all->contexts.numfree, ctx_weakreflist, PyObject_GC_Del);
    CLOSE_CHAIN(all->floats.items, all->floats.numfree, ob_base.ob_type, PyObject_Free);
    for (int i = 0; i < PyTuple_NFREELISTS; i++)
        EMPTY_CHAIN(all->tuples.items[i], all->tuples.numfree[i], ob_item[0], PyObject_GC_Del);
#else
    PyInterpreterState *all = PyInterpreterState_Get();
    PySliceObject **slice = &all->slice_cache;
    EMPTY_ARRAY(all->list.free_list, all->list.numfree, PyObject_GC_Del);
    EMPTY_ARRAY(all->dict_state.free_list, all->dict_state.numfree, PyObject_GC_Del);
    EMPTY_ARRAY(all->dict_state.keys_free_list, all->dict_state.keys_numfree, PyObject_Free);
    EMPTY_ARRAY(all->async_gen.value_freelist, all->async_gen.value_numfree, PyObject_GC_Del);
    EMPTY_ARRAY(all->async_gen.asend_freelist, all->async_gen.asend_numfree, PyObject_GC_Del);
    EMPTY_CHAIN(all->context.freelist, all->context.numfree, ctx_weakreflist, PyObject_GC_Del);
    CLOSE_CHAIN(all->float_state.free_list, all->float_state.numfree, ob_base.ob_type, PyObject_Free);
    for (int i = VERSION == 310; i < PyTuple_MAXSAVESIZE; i++) /* 3.10 keeps the empty tuple at index 0. */
        EMPTY_CHAIN(all->tuple.free_list[i], all->tuple.numfree[i], ob_item[0], PyObject_GC_Del);
#endif
#if VERSION == 310
    EMPTY_CHAIN(all->frame.free_list, all->frame.numfree, f_back, PyObject_GC_Del);
#endif
    if (*slice) PyObject_GC_Del(*slice);
    *slice = NULL;
}

#define DEALLOCATOR(name) \
    static destructor usual_##name; \
    static void deallocate_##name(PyObject *object) { \
        usual_##name(object); \
        empty_lists(0); \
    }

/* CPython's "trashcan" keeps deep nesting from overflowing the stack, but works only in the type's own deallocator. */
#define CONTAINER_DEALLOCATOR(name) \
    static destructor usual_##name; \
    static void deallocate_##name(PyObject *object) { \
        PyObject_GC_UnTrack(object); \
        Py_TRASHCAN_BEGIN(object, deallocate_##name) \
        usual_##name(object); \
        empty_lists(0); \
        Py_TRASHCAN_END \
    }

DEALLOCATOR(float)
DEALLOCATOR(slice)
DEALLOCATOR(context)
DEALLOCATOR(asend)
CONTAINER_DEALLOCATOR(list)
CONTAINER_DEALLOCATOR(dict)
CONTAINER_DEALLOCATOR(tuple)

#if VERSION == 310
/* Each code object also keeps the last of its frames. */
static destructor usual_frame;
static void deallocate_frame(PyObject *frame) {
    PyObject_GC_UnTrack(frame);
    Py_TRASHCAN_BEGIN(frame, deallocate_frame)
    PyCodeObject *code = PyFrame_GetCode((PyFrameObject *)frame);
    usual_frame(frame);
    if (code->co_zombieframe) PyObject_GC_Del(code->co_zombieframe);
    code->co_zombieframe = NULL;
    Py_DECREF(code);
    empty_lists(0);
    Py_TRASHCAN_END
}
#endif

static void bypass_lists(void) {
    REPLACE_DEALLOCATOR(float, &PyFloat_Type);
    REPLACE_DEALLOCATOR(slice, &PySlice_Type);
    REPLACE_DEALLOCATOR(context, &PyContext_Type);
    REPLACE_DEALLOCATOR(asend, &_PyAsyncGenASend_Type);
    REPLACE_DEALLOCATOR(list, &PyList_Type);
    REPLACE_DEALLOCATOR(dict, &PyDict_Type);
    REPLACE_DEALLOCATOR(tuple, &PyTuple_Type);
#if VERSION == 310
    REPLACE_DEALLOCATOR(frame, &PyFrame_Type);
#endif
    empty_lists(0);
}

#endif

/* CPython needs spare MemoryErrors for when memory runs out. So each dead one is freed, and replaced by a new one. */
static destructor usual_memory_error;
static void deallocate_memory_error(PyObject *error) {
    static __thread PyObject *spare;
    PyTypeObject *type = (PyTypeObject *)PyExc_MemoryError;
    if (error == spare || !Py_IS_TYPE(error, type)) return usual_memory_error(error);
    ((PyTypeObject *)PyExc_BaseException)->tp_dealloc(error);
    PyObject *raised[3];
    PyErr_Fetch(&raised[0], &raised[1], &raised[2]);
    spare = type->tp_alloc(type, 0);
    Py_XDECREF(spare);
    spare = NULL;
    PyErr_Restore(raised[0], raised[1], raised[2]);
}

/* Up to 3.13 the iterators of asyncio's futures have a list of their own, private to `_asyncio`. */
static void deallocate_future_iterator(PyObject *iterator) {
    PyTypeObject *type = Py_TYPE(iterator);
    PyObject_GC_UnTrack(iterator);
    Py_XDECREF(*(PyObject **)(iterator + 1)); /* Its one field: the future. */
    PyObject_GC_Del(iterator);
    if (PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) Py_DECREF(type);
}

static PyObject *bypass_future_iterators(PyObject *module, PyObject *type) {
    if (VERSION < 314) ((PyTypeObject *)type)->tp_dealloc = deallocate_future_iterator;
    Py_RETURN_NONE;
}

/* Clears memory in which CPython leaves pointers to objects that it is done with. A leak check takes them for live. */
static PyObject *clear_stale_pointers(PyObject *module, PyObject *unused) {
#if VERSION < 314
    empty_lists(1);
#endif
#if VERSION >= 311 /* Frames lie on a stack of chunks. What is above the top of each belongs to dead frames. */
    PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    for (; thread; thread = PyThreadState_Next(thread)) {
        for (_PyStackChunk *chunk = thread->datastack_chunk; chunk; chunk = chunk->previous) {
            void *top = chunk == thread->datastack_chunk ? thread->datastack_top : chunk->data + chunk->top;
            memset(top, 0, (char *)chunk + chunk->size - (char *)top);
        }
#ifdef HAS_CACHED_CHUNK
        _PyStackChunk *spare = thread->datastack_cached_chunk;
        if (spare) memset(spare->data, 0, spare->size - offsetof(_PyStackChunk, data));
#endif
    }
#endif
    Py_RETURN_NONE;
}

PyObject *bypass_numpy_cache(PyObject *module, PyObject *capsule);
PyObject *separate_ctypes_buffers(PyObject *module, PyObject *class);
PyObject *restore_ctypes_buffer(PyObject *module, PyObject *object);
PyObject *start_block_reuse(PyObject *module, PyObject *unused);
PyObject *end_block_reuse(PyObject *module, PyObject *unused);

/* Up to 3.11 each empty entry of the types' attribute cache refers to None. After the cache is cleared, a test that
 * reads None's count would see it fall with each lookup. So those entries are made to refer to this module. */
static PyObject *fill_type_cache(PyObject *module, PyObject *unused) {
#if VERSION < 312
    struct type_cache *cache = &PyInterpreterState_Get()->type_cache;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(cache->hashtable); i++)
        if (cache->hashtable[i].name == Py_None) Py_SETREF(cache->hashtable[i].name, Py_NewRef(module));
#endif
    Py_RETURN_NONE;
}

static int execute(PyObject *module) {
    bypass_lists();
    REPLACE_DEALLOCATOR(memory_error, (PyTypeObject *)PyExc_MemoryError);
    return 0;
}

PyMODINIT_FUNC PyInit_free_lists(void) {
    static PyMethodDef methods[] = {
        {"bypass_future_iterators", bypass_future_iterators, METH_O},
        {"bypass_numpy_cache", bypass_numpy_cache, METH_O},
        {"separate_ctypes_buffers", separate_ctypes_buffers, METH_O},
        {"restore_ctypes_buffer", restore_ctypes_buffer, METH_O},
        {"clear_stale_pointers", clear_stale_pointers, METH_NOARGS},
        {"fill_type_cache", fill_type_cache, METH_NOARGS},
        {"start_block_reuse", start_block_reuse, METH_NOARGS},
        {"end_block_reuse", end_block_reuse, METH_NOARGS},
        {NULL}};
    static PyModuleDef_Slot slots[] = {{Py_mod_exec, execute}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "free_lists", .m_methods = methods, .m_slots = slots};
    return PyModuleDef_Init(&definition);
}
