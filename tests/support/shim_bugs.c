/* Defects that try the shim itself. A line that must be reported ends in a comment with its name. */
#include <Python.h>
#include <signal.h>
#include <unistd.h>

#define FUNCTION(name) static PyObject *name(PyObject *self, PyObject *arg)

static PyObject *held;
static volatile long sink;

FUNCTION(hold) {
    held = arg;
    Py_RETURN_NONE;
}

FUNCTION(hold_address) {
    held = PyLong_AsVoidPtr(arg);
    Py_RETURN_NONE;
}

FUNCTION(touch) {
    sink = (long)held->ob_type; /* touch */
    Py_RETURN_NONE;
}

FUNCTION(store_long) {
    *(long *)PyLong_AsVoidPtr(arg) = 1; /* store_long */
    Py_RETURN_NONE;
}

FUNCTION(touch_elsewhere) {
    sink = (long)held->ob_type; /* touch_elsewhere */
    Py_RETURN_NONE;
}

FUNCTION(release_and_touch) {
    held = PyObject_CallNoArgs(arg);
    Py_DECREF(held); /* released */
    return touch(self, NULL);
}

FUNCTION(leak_result) {
    PyObject_CallNoArgs(arg); /* leak_result */
    Py_RETURN_NONE;
}

FUNCTION(leak_block) {
    sink = calloc(1, PyLong_AsLong(arg)) != NULL; /* leak_block */
    Py_RETURN_NONE;
}

/* Loses a block at the end of the path of calls that the bits of `path` spell. */
static void descend(long path, int steps) {
    if (!steps) sink = malloc(24) != NULL;
    else if (path & 1) descend(path >> 1, steps - 1);
    else descend(path >> 1, steps - 1);
}

FUNCTION(leak_from_many_stacks) {
    for (long path = 0; path < PyLong_AsLong(arg); path++) descend(path, 13);
    Py_RETURN_NONE;
}

FUNCTION(give_up) {
    Py_FatalError("the table is corrupt"); /* give_up */
}

FUNCTION(overflow) {
    char *block = malloc(16);
    block[16] = 1; /* overflow */
    Py_RETURN_NONE;
}

FUNCTION(fail) {
    abort(); /* fail */
}

/* Whoever now prints the Python stack faults on the file name of this code object. */
FUNCTION(damage_code) {
    ((PyCodeObject *)arg)->co_filename = (PyObject *)8;
    Py_RETURN_NONE;
}

static void wait_for_ever(int number) {
    for (;;) pause();
}

/* The shim takes this signal's handler for faulthandler's. */
FUNCTION(block_python_stack) {
    signal(57, wait_for_ever);
    Py_RETURN_NONE;
}

#define PLAIN(name) {#name, name, METH_NOARGS}
#define UNARY(name) {#name, name, METH_O}
static PyMethodDef methods[] = {
    UNARY(hold), PLAIN(touch), PLAIN(touch_elsewhere), UNARY(release_and_touch), UNARY(leak_result), UNARY(leak_block),
    UNARY(leak_from_many_stacks), PLAIN(give_up), PLAIN(overflow), PLAIN(fail), UNARY(damage_code),
    PLAIN(block_python_stack), UNARY(hold_address), UNARY(store_long), {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast", NULL, 0, methods};
PyMODINIT_FUNC PyInit__fast(void) { return PyModuleDef_Init(&module); }
