/* One launcher for every kernel. plan.py builds the tables that this file reads.
 *
 * A Site is one launch in a graph. Calling it reads the operands, reduces them to a key that holds all that
 * Triton specializes on, and asks Python for a Plan whenever that key changes. A Plan is one kernel binary and
 * the recipe for its parameters.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stddef.h>

#include "driver.h"

enum { MAX_OPERANDS = 256, MAX_PARAMETERS = 512, MAX_MAPS = 32 };

/* ---- The driver ---- */

static PyObject* driver_error;
static PyObject* data_ptr_name;

/* Returns -1 with an exception set unless `status` is success. `subject` says what the call was for. */
static int check(int status, const char* call, PyObject* subject) {
  if (status == 0) return 0;
  PyErr_Format(driver_error, "%s failed with %s (%d) for %S", call, status_name(status), status, subject);
  return -1;
}

#define CALL(subject, function, ...) check(driver.function(__VA_ARGS__), #function, subject)

static PyObject* open_driver(PyObject* module, PyObject* args) {
  PyObject *path, *error_type;
  if (!PyArg_ParseTuple(args, "UO", &path, &error_type)) return NULL;
  Py_XSETREF(driver_error, Py_NewRef(error_type));
  const char* text = PyUnicode_AsUTF8(path);
  if (text == NULL) return NULL;
  if (!bind_driver(text)) return PyErr_Format(driver_error, "cannot load the CUDA driver: %s", dlerror());
  if (CALL(path, cuDriverGetVersion, &driver.version) < 0) return NULL;
  Py_RETURN_NONE;
}

/* ---- The tables, all of 64-bit integers ---- */

/* An operand's value plus a constant; the constant alone if `operand` is negative. */
typedef struct {
  int64_t operand, constant;
} Term;

typedef struct {
  Term base, offset;
} Sum;

enum { WORD, INT32, FLOAT32, MAP };

/* For MAP, the value is an index among the plan's maps. */
typedef struct {
  int64_t kind;
  Sum value;
} Parameter;

typedef struct {
  MapFormat format;
  Sum address;
  Term shape[MAX_RANK], strides[MAX_RANK];
} MapRecipe;

typedef struct {
  int64_t function, device, threads, shared_bytes;
  Term grid[3];
} Header;

static inline int64_t term(Term term, const int64_t* operands) {
  return (int64_t)((term.operand < 0 ? 0 : (uint64_t)operands[term.operand]) + (uint64_t)term.constant);
}

static inline int64_t sum(Sum sum, const int64_t* operands) {
  return term(sum.base, operands) + term(sum.offset, operands);
}

static int fill_map(TensorMap* map, CachedMap* cached, const MapRecipe* recipe, const int64_t* operands,
                    PyObject* subject) {
  MapKey key = {.address = sum(recipe->address, operands)};
  for (int i = 0; i < recipe->format.rank; i++) {
    key.shape[i] = term(recipe->shape[i], operands);
    key.strides[i] = term(recipe->strides[i], operands);
  }
  if (recall_map(map, cached, &key)) return 0;
  const char* fault = descriptor_fault(&recipe->format, &key); /* guards catch it, unless the sizes depend on data */
  if (fault != NULL) return PyErr_Format(driver_error, "Invalid TMA descriptor for %S: %s.", subject, fault), -1;
  return check(encode_map(map, cached, &recipe->format, &key), "cuTensorMapEncodeTiled", subject);
}

/* ---- Plan ---- */

typedef struct {
  PyObject_HEAD
  Header header;
  PyObject *parameters, *recipes; /* bytes */
  PyObject* subject;              /* names the kernel in errors */
  PyObject* binary;               /* the function dies with it */
  PyObject* current_stream;       /* device index -> stream handle */
  PyObject* device_index;
  void* context;
  CachedMap* maps;
} Plan;

#define TABLE(type, bytes) ((const type*)PyBytes_AS_STRING(bytes))
#define COUNT(type, bytes) (PyBytes_GET_SIZE(bytes) / (Py_ssize_t)sizeof(type))

static void plan_dealloc(Plan* plan) {
  Py_XDECREF(plan->parameters);
  Py_XDECREF(plan->recipes);
  Py_XDECREF(plan->subject);
  Py_XDECREF(plan->binary);
  Py_XDECREF(plan->current_stream);
  Py_XDECREF(plan->device_index);
  PyMem_Free(plan->maps);
  Py_TYPE(plan)->tp_free(plan);
}

static int plan_acquire(Plan* plan) {
  int device;
  plan->maps = PyMem_Calloc(COUNT(MapRecipe, plan->recipes) + 1, sizeof(CachedMap));
  if (plan->maps == NULL) return PyErr_NoMemory(), -1;
  if ((plan->device_index = PyLong_FromLongLong(plan->header.device)) == NULL) return -1;
  if (CALL(plan->subject, cuDeviceGet, &device, plan->header.device) < 0) return -1;
  return CALL(plan->subject, cuDevicePrimaryCtxRetain, &plan->context, device);
}

static PyObject* plan_new(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyObject *header, *parameters, *recipes, *subject, *binary, *current_stream;
  if (!PyArg_ParseTuple(args, "SSSUOO", &header, &parameters, &recipes, &subject, &binary, &current_stream))
    return NULL;
  if (PyBytes_GET_SIZE(header) != sizeof(Header) || PyBytes_GET_SIZE(parameters) % sizeof(Parameter) ||
      PyBytes_GET_SIZE(recipes) % sizeof(MapRecipe) || COUNT(Parameter, parameters) > MAX_PARAMETERS ||
      COUNT(MapRecipe, recipes) > MAX_MAPS)
    return PyErr_Format(PyExc_ValueError, "malformed launch plan for %U", subject);
  Plan* plan = (Plan*)type->tp_alloc(type, 0);
  if (plan == NULL) return NULL;
  plan->header = *TABLE(Header, header);
  plan->parameters = Py_NewRef(parameters);
  plan->recipes = Py_NewRef(recipes);
  plan->subject = Py_NewRef(subject);
  plan->binary = Py_NewRef(binary);
  plan->current_stream = Py_NewRef(current_stream);
  if (plan_acquire(plan) < 0) Py_CLEAR(plan);
  return (PyObject*)plan;
}

static PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "triton_hop_launcher.Plan",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
};

/* All on the caller's stack, so that other threads can use the plan while the driver has the launch. */
typedef struct {
  TensorMap maps[MAX_MAPS];
  union {
    int64_t word;
    int32_t int32;
    double float64;
    float float32;
  } values[MAX_PARAMETERS];
  void* addresses[MAX_PARAMETERS];
} Packed;

static int fits_int32(int64_t value, PyObject* subject) {
  if (value == (int32_t)value) return 1;
  PyErr_Format(PyExc_OverflowError, "%lld does not fit in 32 bits, in a size for %U", (long long)value, subject);
  return 0;
}

static int pack(Packed* packed, Plan* plan, const int64_t* operands) {
  const MapRecipe* recipes = TABLE(MapRecipe, plan->recipes);
  for (Py_ssize_t i = 0; i < COUNT(MapRecipe, plan->recipes); i++)
    if (fill_map(&packed->maps[i], &plan->maps[i], &recipes[i], operands, plan->subject) < 0) return -1;
  const Parameter* parameters = TABLE(Parameter, plan->parameters);
  for (Py_ssize_t i = 0; i < COUNT(Parameter, plan->parameters); i++) {
    int64_t value = packed->values[i].word = sum(parameters[i].value, operands);
    packed->addresses[i] = &packed->values[i];
    if (parameters[i].kind == MAP) packed->addresses[i] = &packed->maps[value];
    if (parameters[i].kind == FLOAT32) packed->values[i].float32 = (float)packed->values[i].float64;
    if (parameters[i].kind == INT32 && !fits_int32(value, plan->subject)) return -1;
  }
  return 0;
}

static int launch_in_context(Plan* plan, const int64_t* grid, const int64_t* operands) {
  Packed packed;
  if (pack(&packed, plan, operands) < 0) return -1;
  PyObject* handle = PyObject_CallOneArg(plan->current_stream, plan->device_index);
  if (handle == NULL) return -1;
  void* stream = PyLong_AsVoidPtr(handle);
  Py_DECREF(handle);
  if (stream == NULL && PyErr_Occurred()) return -1;
  const Header* header = &plan->header;
  PyThreadState* thread = PyEval_SaveThread(); /* the call blocks when the GPU's queue is full */
  int status = driver.cuLaunchKernel((void*)header->function, grid[0], grid[1], grid[2], header->threads, 1, 1,
                                     header->shared_bytes, stream, packed.addresses, NULL);
  PyEval_RestoreThread(thread);
  return check(status, "cuLaunchKernel", plan->subject);
}

static int launch(Plan* plan, const int64_t* operands) {
  int64_t grid[3];
  for (int i = 0; i < 3; i++) {
    grid[i] = term(plan->header.grid[i], operands);
    if (!fits_int32(grid[i], plan->subject)) return -1;
    if (grid[i] <= 0) return 0;
  }
  /* Another device may be current, and a new thread, such as autograd's, has no context at all. */
  void* previous;
  if (CALL(plan->subject, cuCtxGetCurrent, &previous) < 0) return -1;
  if (previous == plan->context) return launch_in_context(plan, grid, operands);
  if (CALL(plan->subject, cuCtxSetCurrent, plan->context) < 0) return -1;
  int result = launch_in_context(plan, grid, operands);
  int status = previous == NULL ? 0 : driver.cuCtxSetCurrent(previous);
  return result < 0 ? result : check(status, "cuCtxSetCurrent", plan->subject);
}

/* ---- Site ---- */

enum { TENSOR = 't', OFFSET = 'o', SCALAR = 's', SIZE = 'n' }; /* the role of an operand */
enum { IS_INT32 = 1, IS_INT64, IS_UINT64, IS_ONE, IS_BOOL, IS_FLOAT, IS_OTHER, DIVISIBLE_BY_16 = 8, IS_TRUE = 16 };

/* Returns the class of the number, which is all that Triton specializes on. */
static int read_scalar(PyObject* object, int64_t* value) {
  if (PyBool_Check(object)) return (*value = object == Py_True) ? IS_BOOL | IS_TRUE : IS_BOOL; /* a constexpr, maybe */
  if (PyFloat_CheckExact(object)) return memcpy(value, &((PyFloatObject*)object)->ob_fval, sizeof *value), IS_FLOAT;
  if (!PyLong_CheckExact(object)) return IS_OTHER;
  int overflow;
  *value = PyLong_AsLongLongAndOverflow(object, &overflow);
  int width = overflow ? IS_UINT64 : *value == (int32_t)*value ? IS_INT32 : IS_INT64;
  if (overflow) {
    *value = (int64_t)PyLong_AsUnsignedLongLong(object);
    if (PyErr_Occurred()) return PyErr_Clear(), IS_OTHER;
  }
  return *value == 1 ? IS_ONE : width | (*value & 15 ? 0 : DIVISIBLE_BY_16);
}

/* Returns the operand's byte of the key, or -1 with an exception set. */
static int read_operand(char role, PyObject* object, int64_t* value) {
  if (role == SCALAR) return read_scalar(object, value);
  PyObject* number = role == TENSOR ? PyObject_CallMethodNoArgs(object, data_ptr_name) : Py_NewRef(object);
  if (number == NULL) return -1;
  *value = PyLong_AsLongLong(number);
  Py_DECREF(number);
  if (*value == -1 && PyErr_Occurred()) return -1;
  return role == SIZE ? 0 : *value & 15; /* these bits of a base and an offset decide if their sum is aligned */
}

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject* roles;  /* bytes, one for each operand */
  PyObject* select; /* (key, operands) -> a Plan, or a function to call with the operands */
  PyObject* plan;   /* its answer for `key` */
  char key[MAX_OPERANDS];
} Site;

static PyObject* select_plan(Site* site, const char* key, PyObject* const* args, Py_ssize_t count) {
  if (site->plan != NULL && memcmp(key, site->key, count) == 0) return Py_NewRef(site->plan);
  PyObject* operands = PyTuple_New(count);
  if (operands == NULL) return NULL;
  for (Py_ssize_t i = 0; i < count; i++) PyTuple_SET_ITEM(operands, i, Py_NewRef(args[i]));
  PyObject* plan = PyObject_CallFunction(site->select, "y#N", key, count, operands);
  if (plan == NULL) return NULL;
  memcpy(site->key, key, count);
  Py_XSETREF(site->plan, Py_NewRef(plan));
  return plan;
}

static PyObject* site_call(Site* site, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  if (keywords != NULL || count != PyBytes_GET_SIZE(site->roles))
    return PyErr_Format(PyExc_TypeError, "this launch takes %zd positional operands", PyBytes_GET_SIZE(site->roles));
  int64_t operands[MAX_OPERANDS];
  char key[MAX_OPERANDS];
  for (Py_ssize_t i = 0; i < count; i++) {
    int class = read_operand(PyBytes_AS_STRING(site->roles)[i], args[i], &operands[i]);
    if (class < 0) return NULL;
    key[i] = (char)class;
  }
  PyObject *plan = select_plan(site, key, args, count), *result = NULL;
  if (plan == NULL) return NULL;
  if (!Py_IS_TYPE(plan, &PlanType))
    result = PyObject_Vectorcall(plan, args, count, NULL);
  else if (launch((Plan*)plan, operands) == 0)
    result = Py_NewRef(Py_None);
  Py_DECREF(plan);
  return result;
}

static PyObject* site_new(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyObject *roles, *select;
  if (!PyArg_ParseTuple(args, "SO", &roles, &select)) return NULL;
  if (PyBytes_GET_SIZE(roles) > MAX_OPERANDS) return PyErr_Format(PyExc_ValueError, "too many operands");
  Site* site = (Site*)type->tp_alloc(type, 0);
  if (site == NULL) return NULL;
  site->vectorcall = (vectorcallfunc)site_call;
  site->roles = Py_NewRef(roles);
  site->select = Py_NewRef(select);
  return (PyObject*)site;
}

/* Nothing that a site holds refers back to it, so it needs no garbage collection. */
static void site_dealloc(Site* site) {
  Py_XDECREF(site->roles);
  Py_XDECREF(site->select);
  Py_XDECREF(site->plan);
  Py_TYPE(site)->tp_free(site);
}

static PyTypeObject SiteType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "triton_hop_launcher.Site",
    .tp_basicsize = sizeof(Site),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = site_new,
    .tp_dealloc = (destructor)site_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Site, vectorcall),
};

/* ---- The module ---- */

static PyMethodDef methods[] = {{"open_driver", open_driver, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "triton_hop_launcher", NULL, -1, methods};

PyMODINIT_FUNC PyInit_triton_hop_launcher(void) {
  if ((data_ptr_name = PyUnicode_InternFromString("data_ptr")) == NULL) return NULL;
  PyObject* module = PyModule_Create(&definition);
  if (module == NULL) return NULL;
  if (PyModule_AddType(module, &PlanType) < 0 || PyModule_AddType(module, &SiteType) < 0 ||
      PyModule_AddIntMacro(module, MAX_OPERANDS) < 0 || PyModule_AddIntMacro(module, MAX_PARAMETERS) < 0 ||
      PyModule_AddIntMacro(module, MAX_MAPS) < 0)
    Py_CLEAR(module);
  return module;
}
