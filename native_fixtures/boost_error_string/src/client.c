#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "connection.h"

static PyObject *send_heartbeat(PyObject *module, PyObject *unused) {
    char description[80];
    size_t length = write_to_closed_peer(description, sizeof description);
    return PyBytes_FromStringAndSize(description, (Py_ssize_t)length);
}

static PyMethodDef methods[] = {
    {"send_heartbeat", send_heartbeat, METH_NOARGS, "Write to a peer that has gone, and describe the outcome."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, MODULE_NAME, NULL, -1, methods};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModule_Create(&definition); }
