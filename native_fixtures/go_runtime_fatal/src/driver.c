/* The Python side of the Go library. Importing it starts the Go runtime and its threads. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "libframes.h"

static PyObject *count_with(long (*count)(void *, int), PyObject *arguments) {
    char *frame;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#", &frame, &size))
        return NULL;
    if (size > INT_MAX)
        return PyErr_Format(PyExc_OverflowError, "the frame is too large");
    return PyLong_FromLong(count(frame, (int)size));
}

static PyObject *count_pixels(PyObject *module, PyObject *arguments) { return count_with(CountPixels, arguments); }

static PyObject *count_pixels_fixed(PyObject *module, PyObject *arguments) {
    return count_with(CountPixelsFixed, arguments);
}

static PyMethodDef methods[] = {
    {"count_pixels", count_pixels, METH_VARARGS, NULL},
    {"count_pixels_fixed", count_pixels_fixed, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "vnc_driver", NULL, -1, methods};

PyMODINIT_FUNC PyInit_vnc_driver(void) { return PyModule_Create(&definition); }
