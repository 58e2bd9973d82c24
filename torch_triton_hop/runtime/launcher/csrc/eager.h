/* The dispatchers of `fast_launch`, called with the grid and then the user's own arguments. Their `learn` makes the
 * launch through Triton, and returns its result.
 */

enum { ARGUMENT = 'a', CONSTANT = 'c', DTYPE = 'd', UNUSED = '-' }; /* the role of a parameter */

typedef struct {
  PyObject* const* values; /* the grid, the positional arguments, and those with keywords */
  Py_ssize_t positional;   /* counts the grid */
  PyObject* keywords;
} Call;

static inline Py_ssize_t keyword_count(Call call) { return call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0; }

/* The position of the parameter that takes `call.values[i]`; -1 for a launch option. */
static inline Py_ssize_t parameter_of(Dispatcher* dispatcher, Call call, Py_ssize_t i) {
  if (i < call.positional) return i - 1;
  PyObject* place = PyDict_GetItemWithError(dispatcher->places, PyTuple_GET_ITEM(call.keywords, i - call.positional));
  return place == NULL ? -1 : PyLong_AsSsize_t(place);
}

static void add_call(Key* key, Dispatcher* dispatcher, Call call, char role_of_options) {
  if (call.positional - 1 > PyBytes_GET_SIZE(dispatcher->roles)) return give_up(key);
  add_word(key, call.positional);
  for (Py_ssize_t i = 1; i < call.positional + keyword_count(call) && !key->is_void; i++) {
    Py_ssize_t parameter = parameter_of(dispatcher, call, i);
    char role = parameter < 0 ? role_of_options : PyBytes_AS_STRING(dispatcher->roles)[parameter];
    if (i >= call.positional) add_object(key, PyTuple_GET_ITEM(call.keywords, i - call.positional));
    if (role == ARGUMENT) add_argument(key, call.values[i], 0);
    if (role == CONSTANT) add_constant(key, call.values[i], 0);
    if (role == DTYPE) add_dtype(key, call.values[i], 0);
  }
}

static void give_up_if(Key* key, PyObject* question) {
  PyObject* answer = PyObject_CallNoArgs(question);
  if (answer == NULL || PyObject_IsTrue(answer)) give_up(key);
  Py_XDECREF(answer);
}

/* A tracer, such as make_fx, sees only what goes through Triton's own launch. */
static void start_key_unless_traced(Key* key) {
  start_key(key);
  give_up_if(key, torch.count_dispatch_modes);
}

/* ---- A jitted function. An entry's target is a tuple of one PackedLaunch, or None if it needs Triton. ---- */

enum { BINARY, PARAMETER_NAMES, DEFAULTS, CALL_GRID, LAUNCH_BINARY, WATCHED, BEFORE_LAUNCH }; /* its details */

static inline PyObject* detail(PyObject* entry, int index) {
  return PyTuple_GET_ITEM(PyTuple_GET_ITEM(entry, DETAILS), index);
}

static void read_kernel_call(Key* key, Dispatcher* dispatcher, Call call) {
  void* context = NULL;
  start_key_unless_traced(key);
  give_up_if(key, torch.is_jit_tracing);
  if (driver.cuCtxGetCurrent(&context) != 0 || driver.cuCtxGetDevice(&key->device) != 0) return give_up(key);
  add_word(key, (int64_t)context);
  add_call(key, dispatcher, call, CONSTANT);
}

/* The dict that a grid function is given. */
static PyObject* arguments_by_name(Dispatcher* dispatcher, PyObject* entry, Call call) {
  PyObject* arguments = PyDict_Copy(detail(entry, DEFAULTS));
  for (Py_ssize_t i = 1; arguments != NULL && i < call.positional + keyword_count(call); i++) {
    Py_ssize_t parameter = parameter_of(dispatcher, call, i);
    if (parameter < 0) continue;
    if (PyDict_SetItem(arguments, PyTuple_GET_ITEM(detail(entry, PARAMETER_NAMES), parameter), call.values[i]) < 0)
      Py_CLEAR(arguments);
  }
  return arguments;
}

static int has_same_values(PyObject* dict, PyObject* other) {
  PyObject *value, *other_value;
  Py_ssize_t position = 0, other_position = 0;
  if (PyDict_GET_SIZE(dict) != PyDict_GET_SIZE(other)) return 0;
  while (PyDict_Next(dict, &position, NULL, &value) && PyDict_Next(other, &other_position, NULL, &other_value))
    if (value != other_value) return 0;
  return 1;
}

static PyObject* launch_over(PyObject* entry, Key* key, PyObject* grid) {
  int64_t* sizes = key->operands + key->operand_count;
  Py_ssize_t rank = PyObject_Size(grid);
  sizes[1] = sizes[2] = 1;
  for (Py_ssize_t i = 0; rank >= 0 && i < 3 && (i == 0 || i < rank); i++) {
    PyObject* size = PySequence_GetItem(grid, i);
    if (size == NULL || read_integer(size, &sizes[i]) < 0) rank = -1;
    Py_XDECREF(size);
  }
  if (rank < 0 || launch_in_context(PyTuple_GET_ITEM(entry, TARGET), key->operands) < 0) return NULL;
  return Py_NewRef(detail(entry, BINARY));
}

/* Triton reads the arguments after the grid function has run, from the very dict that it could change. */
static PyObject* launch_over_function(Dispatcher* dispatcher, PyObject* entry, Key* key, PyObject* stored, Call call) {
  PyObject *before = arguments_by_name(dispatcher, entry, call), *result = NULL;
  PyObject* arguments = before == NULL ? NULL : PyDict_Copy(before);
  PyObject* pair[] = {call.values[0], arguments};
  PyObject* grid = arguments == NULL ? NULL : PyObject_Vectorcall(detail(entry, CALL_GRID), pair, 2, NULL);
  if (grid != NULL) {
    release_key(key);
    read_kernel_call(key, dispatcher, call);
    if (is_same_key(key, stored) && has_same_values(arguments, before))
      result = launch_over(entry, key, grid);
    else
      result = PyObject_CallFunctionObjArgs(detail(entry, LAUNCH_BINARY), grid, arguments, NULL);
  }
  Py_XDECREF(grid);
  Py_XDECREF(arguments);
  Py_XDECREF(before);
  return result;
}

/* While a compiled backward pass is pending, runtime/saved_tensors.py must see the arguments. */
static inline int announce_launch(PyObject* entry, Call call) {
  if (PyDict_GET_SIZE(detail(entry, WATCHED)) == 0) return 0;
  PyObject* result = PyObject_Vectorcall(detail(entry, BEFORE_LAUNCH), call.values + 1, call.positional - 1, call.keywords);
  Py_XDECREF(result);
  return result == NULL ? -1 : 0;
}

static PyObject* dispatch_kernel(Dispatcher* dispatcher, PyObject* const* args, size_t flagged_count,
                                 PyObject* keywords) {
  Call call = {args, PyVectorcall_NARGS(flagged_count), keywords};
  Key key;
  read_kernel_call(&key, dispatcher, call);
  PyObject *stored, *entry = find_entry(dispatcher, &key, &stored), *result;
  if (entry == NULL || PyTuple_GET_ITEM(entry, TARGET) == Py_None)
    result = call_after(dispatcher->learn, entry == NULL ? stored : Py_None, args, call.positional, keywords);
  else if (announce_launch(entry, call) < 0)
    result = NULL;
  else if (PyCallable_Check(args[0]))
    result = launch_over_function(dispatcher, entry, &key, stored, call);
  else
    result = launch_over(entry, &key, args[0]);
  release_key(&key);
  Py_XDECREF(entry);
  Py_DECREF(stored);
  return result;
}

/* ---- An autotuner. An entry's target takes the same call, with the config's values added. ---- */

enum { ALL_KEYWORDS, CONFIG_VALUES }; /* the items of its details */

static PyObject* call_configured(PyObject* entry, Call call) {
  PyObject* added = detail(entry, CONFIG_VALUES);
  Py_ssize_t count = call.positional + keyword_count(call);
  PyObject* values[count + PyTuple_GET_SIZE(added)];
  memcpy(values, call.values, count * sizeof *values);
  memcpy(values + count, ((PyTupleObject*)added)->ob_item, PyTuple_GET_SIZE(added) * sizeof *values);
  if (make_assignments(entry) < 0) return NULL;
  return PyObject_Vectorcall(PyTuple_GET_ITEM(entry, TARGET), values, call.positional, detail(entry, ALL_KEYWORDS));
}

static PyObject* dispatch_tuner(Dispatcher* dispatcher, PyObject* const* args, size_t flagged_count,
                                PyObject* keywords) {
  Call call = {args, PyVectorcall_NARGS(flagged_count), keywords};
  Key key;
  start_key_unless_traced(&key);
  add_call(&key, dispatcher, call, UNUSED);
  PyObject *stored, *entry = find_entry(dispatcher, &key, &stored);
  release_key(&key);
  PyObject* result = entry != NULL ? call_configured(entry, call)
                                   : call_after(dispatcher->learn, stored, args, call.positional, keywords);
  Py_XDECREF(entry);
  Py_DECREF(stored);
  return result;
}
