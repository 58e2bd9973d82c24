/* A site is a run of launches in generated code, called with their operands. Its `learn` returns the route to take.
 * A route's target is a tuple of Plans, or a function of the operands.
 */

enum { TENSOR = 't', HANDLE = 'h', OFFSET = 'o', SCALAR = 's', SIZE = 'n' }; /* the role of an operand */
enum { IN_TUNING_KEY = 'a' - 'A' }; /* in upper case, its whole value counts too */

static inline int add_site_operand(Key* key, char role, PyObject* object) {
  int64_t value = 0;
  if (role < 'a') add_constant(key, object, 0), role += IN_TUNING_KEY;
  if (role == SCALAR) return add_word(key, read_scalar(object, &value)), add_operand(key, value), 0;
  if ((role == TENSOR ? read_address(object, &value) : read_integer(object, &value)) < 0) return -1;
  if (role == HANDLE && torch.get.data_ptr((void*)value, &value) != 0)
    return PyErr_Format(driver_error, "a tensor of a Triton launch has no memory"), -1;
  if (role != SIZE) add_word(key, value & 15); /* these bits of a base and an offset decide if their sum is aligned */
  return add_operand(key, value), 0;
}

static PyObject* follow_from_site(PyObject* route, const Key* key, PyObject* const* args, Py_ssize_t count) {
  PyObject* target = PyTuple_GET_ITEM(route, TARGET);
  if (leave_notes(route) < 0) return NULL;
  if (!PyTuple_Check(target)) return PyObject_Vectorcall(target, args, count, NULL);
  return launch(target, key->operands) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject* call_site(Router* site, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  if (keywords != NULL || count != PyBytes_GET_SIZE(site->roles))
    return PyErr_Format(PyExc_TypeError, "this launch takes %zd positional operands", PyBytes_GET_SIZE(site->roles));
  Key key;
  start_key(&key);
  for (Py_ssize_t i = 0; i < count; i++)
    if (add_site_operand(&key, PyBytes_AS_STRING(site->roles)[i], args[i]) < 0) return release_key(&key), NULL;
  PyObject *stored, *route = find_route(site, &key, &stored);
  release_key(&key);
  if (route == NULL) route = call_after(site->learn, stored, args, count, NULL);
  Py_DECREF(stored);
  if (route == NULL) return NULL;
  PyObject* result = follow_from_site(route, &key, args, count);
  Py_DECREF(route);
  return result;
}
