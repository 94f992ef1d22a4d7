/* Keeps the SystemErrors that CPython makes, so that one which a test catches is seen too.
 * run/shared/api_rules.py reads them. The GIL, or in a free-threaded CPython an atomic exchange, guards each place. */
#include "shim.h"
#include <string.h>

enum { TP_ALLOC = 47 }; /* As in typeslots.h. */

static void *(*usual_alloc)(void *, long), *system_error, *kept[16];
static void (*Py_IncRef)(void *), (*Py_DecRef)(void *);
static int has_gil;

/* Whether an error's message has the words that one of the rules in api_rules.py needs. */
static int may_be_broken_rule(void *error) {
    void *(*PyObject_GetAttrString)(void *, const char *), *(*PyTuple_GetItem)(void *, long);
    const char *(*PyUnicode_AsUTF8)(void *);
    void (*PyErr_Clear)(void);
    void *arguments = LOOK_UP(PyObject_GetAttrString)(error, "args");
    void *first = arguments ? LOOK_UP(PyTuple_GetItem)(arguments, 0) : NULL;
    const char *text = first ? LOOK_UP(PyUnicode_AsUTF8)(first) : NULL;
    int has_words = text && (strstr(text, " without ") || strstr(text, " with an e") || strstr(text, "unreported"));
    if (!text) LOOK_UP(PyErr_Clear)();
    Py_DecRef(arguments);
    return has_words || !arguments;
}

/* Lets go of the earlier errors that are of no interest. They would fill the places, and a test that counts objects
 * would take them for a leak. Without the GIL, another thread may still be making one. */
static void release_others(void) {
    for (size_t i = 0; has_gil && i < COUNT(kept); i++) {
        void *error = kept[i];
        if (error && !may_be_broken_rule(error)) kept[i] = NULL, Py_DecRef(error);
    }
}

static void *allocate_and_keep(void *type, long items) {
    if (type == system_error) release_others();
    void *error = usual_alloc(type, items);
    if (!error || type != system_error) return error;
    Py_IncRef(error);
    for (size_t i = 0; i < COUNT(kept); i++)
        if (__sync_bool_compare_and_swap(&kept[i], NULL, error)) return error;
    Py_DecRef(error);
    return error;
}

/* Replaces the type's `tp_alloc`, which is found by its value. */
EXPORT void sanitize_keep_system_errors(void **type) {
    void *(*PyType_GetSlot)(void *, int) = LOOK_UP(PyType_GetSlot);
    if (system_error) return;
    Py_IncRef = LOOK_UP(Py_IncRef), Py_DecRef = LOOK_UP(Py_DecRef);
    has_gil = !dlsym(RTLD_DEFAULT, "_Py_DecRefShared");
    dlerror();
    usual_alloc = PyType_GetSlot(system_error = type, TP_ALLOC);
    while (*type != usual_alloc) type++;
    *type = allocate_and_keep;
}

/* Moves the errors that were kept to a list, and returns how many there were. With no list, only counts them. */
EXPORT int sanitize_take_system_errors(void *list) {
    int count = 0;
    for (size_t i = 0; i < COUNT(kept); i++) {
        void *error = list ? __sync_lock_test_and_set(&kept[i], NULL) : kept[i];
        int (*PyList_Append)(void *, void *);
        if (error && list) LOOK_UP(PyList_Append)(list, error), Py_DecRef(error);
        count += error != NULL;
    }
    return count;
}
