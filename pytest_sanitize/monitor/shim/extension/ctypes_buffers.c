/* Gives each small ctypes value a block of its own. ctypes keeps values of up to 16 bytes in a field of their object,
 * where a tool does not see that native code stores a `long` in a `c_int`, or overflows a short string buffer. */
#include <Python.h>

struct data_object { /* ctypes' CDataObject, which has no public header. */
    PyObject_HEAD
    char *buffer;
    int owns_buffer;
    PyObject *base;
    Py_ssize_t size, length, index;
    PyObject *kept;
    union { char bytes[16]; long double aligned; } field;
};

static newfunc usual_new;

/* ctypes frees a buffer that is not its field. On a CPython with another layout, the test of `buffer` fails. */
static PyObject *new_with_own_block(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    struct data_object *data = (void *)usual_new(type, arguments, keywords);
    char *block = data && data->buffer == data->field.bytes && data->size ? PyMem_Calloc(1, data->size) : NULL;
    if (block) data->buffer = block, data->field.bytes[0] = 1; /* The field is free to mark a moved value. */
    return (PyObject *)data;
}

/* Takes `Array`, and then each other class of ctypes. Those that are made as `Array` is are changed. */
PyObject *separate_ctypes_buffers(PyObject *module, PyObject *class) {
    PyTypeObject *type = (PyTypeObject *)class;
    if (!usual_new) usual_new = type->tp_new;
    if (type->tp_new == usual_new) type->tp_new = new_with_own_block;
    Py_RETURN_NONE;
}

/* Takes an instance of such a class, and moves its value back, since `ctypes.resize` counts on the room in the field.
 * Returns None, or a capsule of the old block. That is never freed, since older pointers would have stayed valid. */
PyObject *restore_ctypes_buffer(PyObject *module, PyObject *object) {
    struct data_object *data = (void *)object;
    if (data->buffer != data->field.bytes && data->field.bytes[0] && data->size <= (Py_ssize_t)sizeof data->field) {
        char *block = data->buffer;
        data->buffer = memcpy(data->field.bytes, block, data->size);
        return PyCapsule_New(block, NULL, NULL);
    }
    Py_RETURN_NONE;
}
