/* A call site is a batch of launches in generated code, called with their operands. Its `learn` returns the cache
 * entry to use. An entry's target is a tuple of PackedLaunches, or a function of the operands.
 */

enum { TENSOR = 't', HANDLE = 'h', OFFSET = 'o', SCALAR = 's', SIZE = 'n' }; /* the role of an operand */
enum { IN_TUNING_KEY = 'a' - 'A' }; /* in upper case, its whole value counts too */

static inline int add_batch_operand(Key* key, char role, PyObject* object) {
  int64_t value = 0;
  if (role < 'a') add_constant(key, object, 0), role += IN_TUNING_KEY;
  if (role == SCALAR) return add_word(key, read_scalar(object, &value)), add_operand(key, value), 0;
  if ((role == TENSOR ? read_address(object, &value) : read_integer(object, &value)) < 0) return -1;
  if (role == HANDLE && torch.get.data_ptr((void*)value, &value) != 0)
    return PyErr_Format(driver_error, "a tensor of a Triton launch has no memory"), -1;
  if (role != SIZE) add_word(key, value & 15); /* these bits of a base and an offset decide if their sum is aligned */
  return add_operand(key, value), 0;
}

static PyObject* run_entry(PyObject* entry, const Key* key, PyObject* const* args, Py_ssize_t count) {
  PyObject* target = PyTuple_GET_ITEM(entry, TARGET);
  if (make_assignments(entry) < 0) return NULL;
  if (!PyTuple_Check(target)) return PyObject_Vectorcall(target, args, count, NULL);
  return launch(target, key->operands) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject* dispatch_batch(Dispatcher* dispatcher, PyObject* const* args, size_t flagged_count,
                                PyObject* keywords) {
  Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  if (keywords != NULL || count != PyBytes_GET_SIZE(dispatcher->roles))
    return PyErr_Format(PyExc_TypeError, "this launch takes %zd positional operands",
                        PyBytes_GET_SIZE(dispatcher->roles));
  Key key;
  start_key(&key);
  for (Py_ssize_t i = 0; i < count; i++)
    if (add_batch_operand(&key, PyBytes_AS_STRING(dispatcher->roles)[i], args[i]) < 0) return release_key(&key), NULL;
  PyObject *stored, *entry = find_entry(dispatcher, &key, &stored);
  release_key(&key);
  if (entry == NULL) entry = call_after(dispatcher->learn, stored, args, count, NULL);
  Py_DECREF(stored);
  if (entry == NULL) return NULL;
  PyObject* result = run_entry(entry, &key, args, count);
  Py_DECREF(entry);
  return result;
}
