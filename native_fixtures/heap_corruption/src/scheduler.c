/* A scheduler that handles each request on a thread. glibc gives those threads a heap apart from Python's, so damage
   to it lies unnoticed until the scheduler's next request. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#ifdef FIXED
#define TERMINATOR 1
#else
#define TERMINATOR 0 /* The bug. */
#endif

enum { LONGEST_NAME = 4096, SLOTS = 1024 };

typedef struct Node {
    struct Node *next;
    char *name;
    int *slots;
} Node;

static Node *nodes;

static void *checked(void *block) {
    if (block == NULL)
        abort();
    return block;
}

static void *add_node(void *request) {
    size_t length = strnlen(request, LONGEST_NAME);
    Node *node = checked(malloc(sizeof(Node)));
    char *buffer = checked(malloc(LONGEST_NAME));
    node->slots = checked(calloc(SLOTS, sizeof(int)));
    memcpy(buffer, request, length);
    node->name = checked(realloc(buffer, length + TERMINATOR));
    node->name[length] = '\0';
    node->next = nodes;
    nodes = node;
    return NULL;
}

/* Nothing is wrong here, yet this is where a plain build aborts. */
static void *plan_round(void *request) {
    int *tasks = request;
    int *slots = checked(malloc(SLOTS * sizeof(int)));
    int placed = 0;
    for (; placed < *tasks && placed < SLOTS; placed++)
        slots[placed] = placed + 1;
    *tasks = placed ? slots[placed - 1] : 0;
    free(slots);
    return NULL;
}

static int handle(void *(*handler)(void *), void *request) {
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, handler, request)) || (errno = pthread_join(thread, NULL))) {
        PyErr_SetFromErrno(PyExc_OSError);
        return 0;
    }
    return 1;
}

static PyObject *register_node(PyObject *module, PyObject *arguments) {
    char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name) || !handle(add_node, name))
        return NULL;
    return PyUnicode_FromString(nodes->name);
}

static PyObject *schedule(PyObject *module, PyObject *arguments) {
    int tasks;
    if (!PyArg_ParseTuple(arguments, "i", &tasks) || !handle(plan_round, &tasks))
        return NULL;
    return PyLong_FromLong(tasks);
}

static PyMethodDef methods[] = {
    {"register_node", register_node, METH_VARARGS, NULL},
    {"schedule", schedule, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, MODULE_NAME, NULL, -1, methods};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModule_Create(&definition); }
