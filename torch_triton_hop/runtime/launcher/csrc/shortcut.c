/* Lets an ordinary eager launch skip the plugin's wrapper of Triton's `run`, which would add a third to its time.
 *
 * The wrapper stays a Python function, for Dynamo and for libraries that wrap it in turn. Only its vectorcall slot is
 * replaced. A call that does not go through the slot runs the wrapper, which is always right. It needs no CUDA driver.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

enum { NOT_ORDINARY = -1, NO_TENSOR, HAS_TENSOR };
enum { MAX_DEPTH = 8 }; /* of nested tuples */

/* runtime/eager_launch.py says what each of these is. */
static PyObject *is_observed, *plain_tensors, *no_memory, *descriptors, *watched, *captures, *storage_address;
static PyObject *name_is_meta, *name_base, *name_wrapped, *name_grid;
static long long smallest_address;
static vectorcallfunc run_wrapper;

/* Takes over the reference. An error counts as true, so that the wrapper runs into it. */
static int is_not_false(PyObject* answer) {
  Py_XDECREF(answer);
  return answer != Py_False;
}

static inline int has_type_in(PyObject* types, PyObject* value) {
  return PySet_Contains(types, (PyObject*)Py_TYPE(value)) == 1;
}

static int classify_tensor(PyObject* tensor) {
  if (is_not_false(PyObject_GetAttr(tensor, name_is_meta))) return NOT_ORDINARY;
  if (PyDict_GET_SIZE(watched) == 0) return HAS_TENSOR;
  PyObject* storage = PyDict_GET_SIZE(captures) ? NULL : PyObject_CallOneArg(storage_address, tensor);
  int is_ordinary = storage != NULL && PyDict_Contains(watched, storage) == 0;
  Py_XDECREF(storage);
  return is_ordinary ? HAS_TENSOR : NOT_ORDINARY;
}

static int classify_integer(PyObject* number) {
  int overflow;
  if (PyDict_GET_SIZE(watched) == 0) return NO_TENSOR;
  return PyLong_AsLongLongAndOverflow(number, &overflow) >= smallest_address || overflow ? NOT_ORDINARY : NO_TENSOR;
}

static int classify_descriptor(PyObject* descriptor) {
  PyObject* base = PyObject_GetAttr(descriptor, name_base);
  int found = base != NULL && has_type_in(plain_tensors, base) ? classify_tensor(base) : NOT_ORDINARY;
  Py_XDECREF(base);
  return found;
}

static int classify(PyObject* value, int depth) {
  if (PyLong_CheckExact(value)) return classify_integer(value);
  if (has_type_in(plain_tensors, value)) return classify_tensor(value);
  if (has_type_in(no_memory, value)) return NO_TENSOR;
  if (has_type_in(descriptors, value)) return classify_descriptor(value);
  if (!PyTuple_Check(value) || depth == MAX_DEPTH) return NOT_ORDINARY;
  int found = NO_TENSOR;
  for (Py_ssize_t i = 0; found != NOT_ORDINARY && i < PyTuple_GET_SIZE(value); i++)
    found |= classify(PyTuple_GET_ITEM(value, i), depth + 1);
  return found;
}

/* `args[0]` is the kernel. A launch without a tensor may have null addresses, so it is not ordinary. */
static int is_ordinary(PyObject* const* args, Py_ssize_t positional, PyObject* keywords) {
  Py_ssize_t count = positional + (keywords == NULL ? 0 : PyTuple_GET_SIZE(keywords));
  int found = is_not_false(PyObject_CallNoArgs(is_observed)) ? NOT_ORDINARY : NO_TENSOR;
  for (Py_ssize_t i = 1; found != NOT_ORDINARY && i < count; i++)
    if (i < positional || PyTuple_GET_ITEM(keywords, i - positional) != name_grid) found |= classify(args[i], 0);
  return found == HAS_TENSOR;
}

static PyObject* run(PyObject* wrapper, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  PyObject* original =
      is_ordinary(args, PyVectorcall_NARGS(flagged_count), keywords) ? PyObject_GetAttr(wrapper, name_wrapped) : NULL;
  if (original == NULL) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL; /* such as Ctrl-C */
    PyErr_Clear();
    return run_wrapper(wrapper, args, flagged_count, keywords);
  }
  PyObject* result = PyObject_Vectorcall(original, args, flagged_count, keywords);
  Py_DECREF(original);
  return result;
}

static PyObject* attach(PyObject* module, PyObject* args) {
  PyFunctionObject* wrapper;
  if (!PyArg_ParseTuple(args, "O!", &PyFunction_Type, &wrapper)) return NULL;
  if (run_wrapper == NULL) run_wrapper = wrapper->vectorcall;
  if (wrapper->vectorcall != run_wrapper) Py_RETURN_NONE; /* it is ours already, or another tool's */
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(wrapper, run);
#else
  wrapper->vectorcall = run;
#endif
  Py_RETURN_NONE;
}

static PyObject* configure(PyObject* module, PyObject* args) {
  if (!PyArg_ParseTuple(args, "OO!O!O!O!O!OL", &is_observed, &PyFrozenSet_Type, &plain_tensors, &PyFrozenSet_Type,
                        &no_memory, &PyFrozenSet_Type, &descriptors, &PyDict_Type, &watched, &PyDict_Type, &captures,
                        &storage_address, &smallest_address))
    return NULL;
  Py_INCREF(args); /* keeps them all */
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"attach", attach, METH_VARARGS, NULL}, {"configure", configure, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "triton_hop_shortcut", NULL, -1, methods};

PyMODINIT_FUNC PyInit_triton_hop_shortcut(void) {
  int has_names = (name_is_meta = PyUnicode_InternFromString("is_meta")) &&
                  (name_base = PyUnicode_InternFromString("base")) &&
                  (name_wrapped = PyUnicode_InternFromString("__wrapped__")) &&
                  (name_grid = PyUnicode_InternFromString("grid"));
  return has_names ? PyModule_Create(&definition) : NULL;
}
