/* The check behind capture/guards/input_memory.py: fetches a graph's inputs from a frame, and compares their storages.
 * It keeps nothing between calls, so any thread may run it for any frame. It needs no CUDA driver.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

/* Value 0 is the frame's locals. Step i makes value i + 1 from an earlier one and from key i. */
enum { ITEM, ATTRIBUTE, MODULE_DICT, CALL };
typedef struct {
  int32_t kind, parent;
} Step;

/* Inputs with the same `group` may share a storage. Those that are changed come first. */
typedef struct {
  int32_t value, group, is_changed, must_be_aligned;
} Input;

/* The changed inputs by storage, with open addressing. Most entries stay free. */
typedef struct {
  uintptr_t storage;
  const Input* input;
} Entry;

#define TABLE(type, bytes) ((const type*)PyBytes_AS_STRING(bytes))
#define COUNT(type, bytes) (PyBytes_GET_SIZE(bytes) / (Py_ssize_t)sizeof(type))

static struct {
  PyTypeObject* tensor_type;
  PyObject *storage_address, *data_ptr; /* functions of a tensor */
  int (*get_data_ptr)(void*, uintptr_t*);
  Py_ssize_t storage_field; /* where a TensorImpl holds its storage; negative if extension.py did not find out */
} torch;

static PyObject* take_step(int kind, PyObject* parent, PyObject* key) {
  if (kind == CALL) return PyObject_CallOneArg(key, parent);
  PyObject* found = NULL; /* by a shortcut past the type's slot, which is slow in nn.Module */
  if (kind == ITEM && PyDict_CheckExact(parent)) found = Py_XNewRef(PyDict_GetItemWithError(parent, key));
  if (kind == MODULE_DICT) found = PyObject_GenericGetAttr(parent, key);
  if (found != NULL) return found;
  PyErr_Clear();
  return kind == ITEM ? PyObject_GetItem(parent, key) : PyObject_GetAttr(parent, key);
}

/* Returns 0 for a tensor that has no such address. */
static uintptr_t ask(PyObject* function, PyObject* tensor) {
  PyObject* number = PyObject_CallOneArg(function, tensor);
  uintptr_t address = number == NULL ? 0 : (uintptr_t)PyLong_AsVoidPtr(number);
  Py_XDECREF(number);
  PyErr_Clear();
  return address;
}

static inline uintptr_t storage_of(PyObject* tensor) {
  if (torch.storage_field < 0) return ask(torch.storage_address, tensor);
  return *(uintptr_t*)(*(char**)(tensor + 1) + torch.storage_field);
}

static inline uintptr_t address_of(PyObject* tensor) {
  uintptr_t address;
  return torch.storage_field >= 0 && torch.get_data_ptr(tensor + 1, &address) == 0 ? address
                                                                                   : ask(torch.data_ptr, tensor);
}

static inline Entry* find_entry(Entry* entries, size_t mask, uintptr_t storage) {
  size_t at = storage * UINT64_C(0x9E3779B97F4A7C15) >> 32 & mask;
  while (entries[at].storage != 0 && entries[at].storage != storage) at = (at + 1) & mask;
  return &entries[at];
}

/* Returns -1 with the reason as an exception if the inputs are not as the graph needs them. */
static int compare(PyObject* table, PyObject* names, PyObject** values, Entry* entries, size_t mask) {
  const Input* inputs = TABLE(Input, table);
  for (Py_ssize_t i = 0; i < COUNT(Input, table); i++) {
    PyObject *tensor = values[inputs[i].value], *name = PyTuple_GET_ITEM(names, i);
    if (!PyObject_TypeCheck(tensor, torch.tensor_type)) continue; /* a number that Dynamo passes as a new tensor */
    if (inputs[i].must_be_aligned && address_of(tensor) % 16)
      return PyErr_Format(PyExc_ValueError, "%U is no longer aligned to 16 bytes", name), -1;
    uintptr_t storage = storage_of(tensor);
    Entry* entry = find_entry(entries, mask, storage);
    if (entry->storage == 0 || address_of(values[entry->input->value]) == 0) { /* an empty tensor shares nothing */
      if (inputs[i].is_changed) *entry = (Entry){storage, &inputs[i]};
    } else if (entry->input->group != inputs[i].group && address_of(tensor) != 0) {
      return PyErr_Format(PyExc_ValueError, "%U, which the graph writes, now shares a storage with %U",
                          PyTuple_GET_ITEM(names, entry->input - inputs), name), -1;
    }
  }
  return 0;
}

/* check(steps, keys, inputs, names, locals) returns True or raises. */
static PyObject* check(PyObject* module, PyObject* const* args, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "check() takes 5 arguments");
  PyObject *steps = args[0], *keys = args[1], *inputs = args[2], *names = args[3];
  size_t changed = 0, capacity = 2;
  while (changed < COUNT(Input, inputs) && TABLE(Input, inputs)[changed].is_changed) changed++;
  while (capacity < 8 * changed) capacity *= 2;
  Entry* entries = PyMem_Calloc(1, capacity * sizeof(Entry) + (1 + COUNT(Step, steps)) * sizeof(PyObject*));
  if (entries == NULL) return PyErr_NoMemory();
  PyObject** values = (PyObject**)(entries + capacity);
  values[0] = args[4];
  Py_ssize_t made = 0;
  for (const Step* step = TABLE(Step, steps); made < COUNT(Step, steps); step++, made++)
    if ((values[made + 1] = take_step(step->kind, values[step->parent], PyTuple_GET_ITEM(keys, made))) == NULL) break;
  int result = made < COUNT(Step, steps) ? -1 : compare(inputs, names, values, entries, capacity - 1);
  while (made) Py_DECREF(values[made--]);
  PyMem_Free(entries);
  return result < 0 ? NULL : Py_NewRef(Py_True);
}

static PyObject* open_torch(PyObject* module, PyObject* args) {
  if (!PyArg_ParseTuple(args, "OOOKn", &torch.tensor_type, &torch.storage_address, &torch.data_ptr,
                        &torch.get_data_ptr, &torch.storage_field))
    return NULL;
  Py_INCREF(args); /* keeps them all */
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"check", (PyCFunction)check, METH_FASTCALL, NULL}, {"open_torch", open_torch, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "triton_hop_memory_guard", NULL, -1, methods};

PyMODINIT_FUNC PyInit_triton_hop_memory_guard(void) {
  PyObject* module = PyModule_Create(&definition);
  if (module != NULL && (PyModule_AddIntMacro(module, ITEM) < 0 || PyModule_AddIntMacro(module, ATTRIBUTE) < 0 ||
                         PyModule_AddIntMacro(module, MODULE_DICT) < 0 || PyModule_AddIntMacro(module, CALL) < 0))
    Py_CLEAR(module);
  return module;
}
