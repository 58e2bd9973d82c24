/* A Dispatcher finds the cache entry for a call's key, and asks Python when there is none. See dispatch_cache.py. */

enum { TARGET, GUARDS, ASSIGNMENTS, DETAILS }; /* the items of a cache entry */

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* roles;  /* bytes, one for each position */
  PyObject* places; /* a dict: the position of each name */
  PyObject* cache;  /* a dict of entries, by key */
  PyObject* learn;  /* (key or None, the call's arguments...) */
  PyObject* traced; /* what Dynamo traces in its place */
  PyObject *last_key, *last_entry;
} Dispatcher;

static inline int check_guard(PyObject* guard) {
  PyObject *container = PyTuple_GET_ITEM(guard, 0), *key = PyTuple_GET_ITEM(guard, 1);
  PyObject* expected = PyTuple_GET_ITEM(guard, 2);
  int is_list = PyList_Check(container);
  if (!is_list && !PyDict_Check(container)) return 0;
  if (key == Py_Ellipsis)
    return (is_list ? PyList_GET_SIZE(container) : PyDict_GET_SIZE(container)) == PyLong_AsSsize_t(expected);
  if (is_list) return PyList_GET_SIZE(container) > 0 && PyList_GET_ITEM(container, 0) == expected;
  PyObject* found = PyDict_GetItemWithError(container, key);
  if (found == NULL) PyErr_Clear();
  return (found == NULL ? Py_Ellipsis : found) == expected;
}

static int check_guards(PyObject* entry) {
  PyObject* guards = PyTuple_GET_ITEM(entry, GUARDS);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(guards); i++)
    if (!check_guard(PyTuple_GET_ITEM(guards, i))) return 0;
  return 1;
}

static int make_assignments(PyObject* entry) {
  PyObject* assignments = PyTuple_GET_ITEM(entry, ASSIGNMENTS);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(assignments); i++) {
    PyObject** assignment = ((PyTupleObject*)PyTuple_GET_ITEM(assignments, i))->ob_item;
    if (PyDict_SetItem(assignment[0], assignment[1], assignment[2]) < 0) return -1;
  }
  return 0;
}

/* Returns a new reference, or NULL with no exception set. `*stored` is then the key as a Python value, or None. */
static PyObject* find_entry(Dispatcher* dispatcher, const Key* key, PyObject** stored) {
  if (dispatcher->last_key != NULL && is_same_key(key, dispatcher->last_key)) {
    PyObject* entry = Py_NewRef(dispatcher->last_entry);
    *stored = Py_NewRef(dispatcher->last_key);
    if (check_guards(entry)) return entry;
    Py_DECREF(entry);
  } else {
    *stored = key->is_void ? NULL : stored_key(key);
  }
  PyObject* entry = *stored == NULL ? NULL : Py_XNewRef(PyDict_GetItemWithError(dispatcher->cache, *stored));
  if (*stored == NULL || PyErr_Occurred()) {
    PyErr_Clear();
    Py_XSETREF(*stored, Py_NewRef(Py_None));
  }
  if (entry != NULL && !check_guards(entry)) Py_CLEAR(entry);
  if (entry == NULL) return NULL;
  PyObject *old_key = dispatcher->last_key, *old_entry = dispatcher->last_entry; /* freeing them can run any code */
  dispatcher->last_key = Py_NewRef(*stored);
  dispatcher->last_entry = Py_NewRef(entry);
  Py_XDECREF(old_key);
  Py_XDECREF(old_entry);
  return entry;
}

/* Calls `function` with `first` before the arguments. */
static PyObject* call_after(PyObject* function, PyObject* first, PyObject* const* args, Py_ssize_t count,
                            PyObject* keywords) {
  PyObject* method = PyMethod_New(function, first);
  PyObject* result = method == NULL ? NULL : PyObject_Vectorcall(method, args, count, keywords);
  Py_XDECREF(method);
  return result;
}

static int dispatcher_traverse(Dispatcher* dispatcher, visitproc visit, void* arg) {
  Py_VISIT(dispatcher->cache);
  Py_VISIT(dispatcher->learn);
  Py_VISIT(dispatcher->traced);
  Py_VISIT(dispatcher->last_key);
  Py_VISIT(dispatcher->last_entry);
  return 0;
}

static int dispatcher_clear(Dispatcher* dispatcher) {
  Py_CLEAR(dispatcher->last_key);
  Py_CLEAR(dispatcher->last_entry);
  return 0; /* a cycle through the others passes a dict, which can be cleared */
}

static void dispatcher_dealloc(Dispatcher* dispatcher) {
  PyObject_GC_UnTrack(dispatcher);
  dispatcher_clear(dispatcher);
  Py_XDECREF(dispatcher->roles);
  Py_XDECREF(dispatcher->places);
  Py_XDECREF(dispatcher->cache);
  Py_XDECREF(dispatcher->learn);
  Py_XDECREF(dispatcher->traced);
  Py_TYPE(dispatcher)->tp_free(dispatcher);
}

static PyMemberDef dispatcher_members[] = {{"traced", T_OBJECT_EX, offsetof(Dispatcher, traced), READONLY}, {NULL}};

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "triton_hop_launcher.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_HAVE_GC,
    .tp_members = dispatcher_members,
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_clear = (inquiry)dispatcher_clear,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Dispatcher, vectorcall),
};

static PyObject* new_dispatcher(PyObject* args, void* call) {
  PyObject *roles, *cache, *learn, *places = NULL, *traced = NULL;
  if (!PyArg_ParseTuple(args, "SO!O|O!O", &roles, &PyDict_Type, &cache, &learn, &PyDict_Type, &places, &traced))
    return NULL;
  Dispatcher* dispatcher = (Dispatcher*)DispatcherType.tp_alloc(&DispatcherType, 0);
  if (dispatcher == NULL) return NULL;
  dispatcher->vectorcall = (vectorcallfunc)call;
  dispatcher->roles = Py_NewRef(roles);
  dispatcher->places = Py_XNewRef(places);
  dispatcher->traced = Py_XNewRef(traced);
  dispatcher->cache = Py_NewRef(cache);
  dispatcher->learn = Py_NewRef(learn);
  return (PyObject*)dispatcher;
}
