/* A Router finds the Route that Python has stored for a key, and asks Python when there is none. See dispatch_cache.py. */

enum { TARGET, WATCHES, NOTES, DETAILS }; /* the items of a Route */

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* roles;  /* bytes, one for each position */
  PyObject* places; /* a dict: the position of each name */
  PyObject* routes; /* a dict */
  PyObject* learn;  /* (key or None, the call's arguments...) */
  PyObject* traced; /* what Dynamo traces in its place */
  PyObject *last_key, *last_route;
} Router;

static inline int is_as_expected(PyObject* watch) {
  PyObject *container = PyTuple_GET_ITEM(watch, 0), *key = PyTuple_GET_ITEM(watch, 1);
  PyObject* expected = PyTuple_GET_ITEM(watch, 2);
  int is_list = PyList_Check(container);
  if (!is_list && !PyDict_Check(container)) return 0;
  if (key == Py_Ellipsis)
    return (is_list ? PyList_GET_SIZE(container) : PyDict_GET_SIZE(container)) == PyLong_AsSsize_t(expected);
  if (is_list) return PyList_GET_SIZE(container) > 0 && PyList_GET_ITEM(container, 0) == expected;
  PyObject* found = PyDict_GetItemWithError(container, key);
  if (found == NULL) PyErr_Clear();
  return (found == NULL ? Py_Ellipsis : found) == expected;
}

static int still_holds(PyObject* route) {
  PyObject* watches = PyTuple_GET_ITEM(route, WATCHES);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(watches); i++)
    if (!is_as_expected(PyTuple_GET_ITEM(watches, i))) return 0;
  return 1;
}

static int leave_notes(PyObject* route) {
  PyObject* notes = PyTuple_GET_ITEM(route, NOTES);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(notes); i++) {
    PyObject** note = ((PyTupleObject*)PyTuple_GET_ITEM(notes, i))->ob_item;
    if (PyDict_SetItem(note[0], note[1], note[2]) < 0) return -1;
  }
  return 0;
}

/* Returns a new reference, or NULL with no exception set. `*stored` is then the key as a Python value, or None. */
static PyObject* find_route(Router* router, const Key* key, PyObject** stored) {
  if (router->last_key != NULL && is_same_key(key, router->last_key)) {
    PyObject* route = Py_NewRef(router->last_route);
    *stored = Py_NewRef(router->last_key);
    if (still_holds(route)) return route;
    Py_DECREF(route);
  } else {
    *stored = key->is_void ? NULL : stored_key(key);
  }
  PyObject* route = *stored == NULL ? NULL : Py_XNewRef(PyDict_GetItemWithError(router->routes, *stored));
  if (*stored == NULL || PyErr_Occurred()) {
    PyErr_Clear();
    Py_XSETREF(*stored, Py_NewRef(Py_None));
  }
  if (route != NULL && !still_holds(route)) Py_CLEAR(route);
  if (route == NULL) return NULL;
  PyObject *old_key = router->last_key, *old_route = router->last_route; /* freeing them can run any code */
  router->last_key = Py_NewRef(*stored);
  router->last_route = Py_NewRef(route);
  Py_XDECREF(old_key);
  Py_XDECREF(old_route);
  return route;
}

/* Calls `function` with `first` before the arguments. */
static PyObject* call_after(PyObject* function, PyObject* first, PyObject* const* args, Py_ssize_t count,
                            PyObject* keywords) {
  PyObject* method = PyMethod_New(function, first);
  PyObject* result = method == NULL ? NULL : PyObject_Vectorcall(method, args, count, keywords);
  Py_XDECREF(method);
  return result;
}

static int router_traverse(Router* router, visitproc visit, void* arg) {
  Py_VISIT(router->routes);
  Py_VISIT(router->learn);
  Py_VISIT(router->traced);
  Py_VISIT(router->last_key);
  Py_VISIT(router->last_route);
  return 0;
}

static int router_clear(Router* router) {
  Py_CLEAR(router->last_key);
  Py_CLEAR(router->last_route);
  return 0; /* a cycle through the others passes a dict, which can be cleared */
}

static void router_dealloc(Router* router) {
  PyObject_GC_UnTrack(router);
  router_clear(router);
  Py_XDECREF(router->roles);
  Py_XDECREF(router->places);
  Py_XDECREF(router->routes);
  Py_XDECREF(router->learn);
  Py_XDECREF(router->traced);
  Py_TYPE(router)->tp_free(router);
}

static PyMemberDef router_members[] = {{"traced", T_OBJECT_EX, offsetof(Router, traced), READONLY}, {NULL}};

static PyTypeObject RouterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "triton_hop_launcher.Router",
    .tp_basicsize = sizeof(Router),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_HAVE_GC,
    .tp_members = router_members,
    .tp_traverse = (traverseproc)router_traverse,
    .tp_clear = (inquiry)router_clear,
    .tp_dealloc = (destructor)router_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Router, vectorcall),
};

static PyObject* new_router(PyObject* args, void* call) {
  PyObject *roles, *routes, *learn, *places = NULL, *traced = NULL;
  if (!PyArg_ParseTuple(args, "SO!O|O!O", &roles, &PyDict_Type, &routes, &learn, &PyDict_Type, &places, &traced))
    return NULL;
  Router* router = (Router*)RouterType.tp_alloc(&RouterType, 0);
  if (router == NULL) return NULL;
  router->vectorcall = (vectorcallfunc)call;
  router->roles = Py_NewRef(roles);
  router->places = Py_XNewRef(places);
  router->traced = Py_XNewRef(traced);
  router->routes = Py_NewRef(routes);
  router->learn = Py_NewRef(learn);
  return (PyObject*)router;
}
