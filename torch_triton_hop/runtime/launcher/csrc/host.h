/* What the launcher needs of torch: tensors, the current stream and the profiler. extension.py provides it. */

static struct {
  /* From torch's stable C interface, so that no Python is called. Each returns 0 on success. */
  struct {
    int (*data_ptr)(void*, int64_t*);
    int (*dtype)(void*, int32_t*);
    int (*device_type)(void*, int32_t*);
    int (*device_index)(void*, int32_t*);
    int (*current_stream)(int32_t, void**);
  } get;
  int cuda; /* the device type */
  PyTypeObject *tensor_type, *parameter_type;
  PyObject *profiler_globals, *range_type;
  PyObject *count_dispatch_modes, *is_jit_tracing;
  PyObject* descriptor_fields; /* by type: the names of those that a binary fixes */
} torch;

static struct {
  PyObject *base, *data_ptr, *dtype, *shape, *strides, *_is_profiler_enabled;
} names;

static PyObject* driver_error;

/* Returns -1 with an exception set unless `status` is success. `subject` says what the call was for. */
static int check(int status, const char* call, PyObject* subject) {
  if (status == 0) return 0;
  PyErr_Format(driver_error, "%s failed with %s (%d) for %S", call, status_name(status), status, subject);
  return -1;
}

#define CALL(subject, function, ...) check(driver.function(__VA_ARGS__), #function, subject)

/* NULL unless it is a plain tensor: a subclass may have a data_ptr() of its own. */
static inline void* handle_of(PyObject* object) {
  int is_plain = Py_IS_TYPE(object, torch.tensor_type) || Py_IS_TYPE(object, torch.parameter_type);
  return is_plain ? object + 1 : NULL; /* the C++ tensor follows the header; extension.py checks that */
}

static int read_integer(PyObject* object, int64_t* value) {
  *value = PyLong_AsLongLong(object);
  return *value == -1 && PyErr_Occurred() ? -1 : 0;
}

static int read_address(PyObject* object, int64_t* address) {
  void* handle = handle_of(object);
  if (handle != NULL && torch.get.data_ptr(handle, address) == 0) return 0;
  PyObject* number = PyObject_CallMethodNoArgs(object, names.data_ptr);
  if (number == NULL) return -1;
  int result = read_integer(number, address);
  Py_DECREF(number);
  return result;
}

static int current_stream(int device, void** stream) {
  if (torch.get.current_stream(device, stream) == 0) return 0;
  return PyErr_Format(driver_error, "torch has no stream for the CUDA device %d", device), -1;
}

static int is_profiling(void) {
  return PyDict_GetItemWithError(torch.profiler_globals, names._is_profiler_enabled) == Py_True;
}

static PyObject* begin_range(PyObject* name) {
  PyObject* range = PyObject_CallOneArg(torch.range_type, name);
  PyObject* entered = range == NULL ? NULL : PyObject_CallMethod(range, "__enter__", NULL);
  if (entered == NULL) Py_CLEAR(range);
  Py_XDECREF(entered);
  return range;
}

/* Returns `result`, that of what ran in the range, and leaves its exception set. */
static int end_range(PyObject* range, int result) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(PyObject_CallMethod(range, "__exit__", "OOO", Py_None, Py_None, Py_None));
  Py_DECREF(range);
  PyErr_Restore(type, error, traceback);
  return result;
}
