/* A Plan is one kernel binary and the recipe for its parameters. plan.py builds the tables that it reads. */

enum { MAX_PARAMETERS = 512, MAX_MAPS = 32 };

/* ---- The tables, all of 64-bit integers ---- */

/* An operand's value plus a constant; the constant alone if `operand` is negative. */
typedef struct {
  int64_t operand, constant;
} Term;

typedef struct {
  Term base, offset;
} Sum;

enum { WORD, INT32, FLOAT32, MAP, SCRATCH };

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
  int64_t function, device;
  Settings settings;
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
  PyObject* name;                 /* for the profiler */
  PyObject* subject;              /* names the kernel in errors */
  PyObject* allocate;             /* (bytes, stream) -> scratch memory */
  void* context;
  CachedMap* maps;
} Plan;

#define TABLE(type, bytes) ((const type*)PyBytes_AS_STRING(bytes))
#define COUNT(type, bytes) (PyBytes_GET_SIZE(bytes) / (Py_ssize_t)sizeof(type))

static void plan_dealloc(Plan* plan) {
  Py_XDECREF(plan->parameters);
  Py_XDECREF(plan->recipes);
  Py_XDECREF(plan->subject);
  Py_XDECREF(plan->name);
  Py_XDECREF(plan->allocate);
  PyMem_Free(plan->maps);
  Py_TYPE(plan)->tp_free(plan);
}

static int plan_acquire(Plan* plan) {
  int device;
  plan->maps = PyMem_Calloc(COUNT(MapRecipe, plan->recipes) + 1, sizeof(CachedMap));
  if (plan->maps == NULL) return PyErr_NoMemory(), -1;
  int status = allow_cluster((void*)plan->header.function, &plan->header.settings);
  if (check(status, "cuFuncSetAttribute", plan->subject) < 0) return -1;
  if (CALL(plan->subject, cuDeviceGet, &device, plan->header.device) < 0) return -1;
  return CALL(plan->subject, cuDevicePrimaryCtxRetain, &plan->context, device);
}

static PyObject* plan_new(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyObject *header, *parameters, *recipes, *name, *subject, *allocate;
  if (!PyArg_ParseTuple(args, "SSSUUO", &header, &parameters, &recipes, &name, &subject, &allocate)) return NULL;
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
  plan->name = Py_NewRef(name);
  plan->allocate = Py_NewRef(allocate);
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

static int pack(Packed* packed, Plan* plan, const int64_t* operands, int64_t scratch) {
  const MapRecipe* recipes = TABLE(MapRecipe, plan->recipes);
  for (Py_ssize_t i = 0; i < COUNT(MapRecipe, plan->recipes); i++)
    if (fill_map(&packed->maps[i], &plan->maps[i], &recipes[i], operands, plan->subject) < 0) return -1;
  const Parameter* parameters = TABLE(Parameter, plan->parameters);
  for (Py_ssize_t i = 0; i < COUNT(Parameter, plan->parameters); i++) {
    int64_t value = packed->values[i].word = sum(parameters[i].value, operands);
    packed->addresses[i] = &packed->values[i];
    if (parameters[i].kind == MAP) packed->addresses[i] = &packed->maps[value];
    if (parameters[i].kind == SCRATCH) packed->values[i].word = scratch;
    if (parameters[i].kind == FLOAT32) packed->values[i].float32 = (float)packed->values[i].float64;
    if (parameters[i].kind == INT32 && !fits_int32(value, plan->subject)) return -1;
  }
  return 0;
}

static int pack_and_submit(Plan* plan, const int64_t* operands, const int64_t* blocks, void* stream, int64_t scratch) {
  Packed packed;
  if (pack(&packed, plan, operands, scratch) < 0) return -1;
  const Header* header = &plan->header;
  PyThreadState* thread = PyEval_SaveThread(); /* the call blocks when the GPU's queue is full */
  int status = submit((void*)header->function, &header->settings, blocks[0], blocks[1], blocks[2], stream,
                      packed.addresses);
  PyEval_RestoreThread(thread);
  return check(status, "cuLaunchKernel", plan->subject);
}

static int launch_on_stream(Plan* plan, const int64_t* operands, const int64_t* blocks) {
  void* stream;
  if (current_stream(plan->header.device, &stream) < 0) return -1;
  int64_t bytes = plan->header.settings.scratch_bytes, scratch;
  if (bytes == 0) return pack_and_submit(plan, operands, blocks, stream, 0);
  bytes *= blocks[0] * blocks[1] * blocks[2];
  PyObject* memory = PyObject_CallFunction(plan->allocate, "LK", (long long)bytes, (unsigned long long)stream);
  if (memory == NULL) return -1;
  int result = read_address(memory, &scratch) < 0 ? -1 : pack_and_submit(plan, operands, blocks, stream, scratch);
  Py_DECREF(memory);
  return result;
}

/* The context of the plan's device must be current. */
static int launch_in_context(Plan* plan, const int64_t* operands) {
  int64_t blocks[3];
  for (int i = 0; i < 3; i++) {
    int64_t programs = term(plan->header.grid[i], operands);
    if (!fits_int32(programs, plan->subject)) return -1;
    if (programs <= 0) return 0;
    blocks[i] = programs * (i == 0 ? plan->header.settings.cluster_size : 1);
  }
  if (!fits_int32(blocks[0], plan->subject)) return -1;
  if (!is_profiling()) return launch_on_stream(plan, operands, blocks);
  PyObject* range = begin_range(plan->name);
  return range == NULL ? -1 : end_range(range, launch_on_stream(plan, operands, blocks));
}

/* Another device may be current, and a new thread, such as autograd's, has no context at all. */
static int launch(Plan* plan, const int64_t* operands) {
  void* previous;
  if (CALL(plan->subject, cuCtxGetCurrent, &previous) < 0) return -1;
  if (previous == plan->context) return launch_in_context(plan, operands);
  if (CALL(plan->subject, cuCtxSetCurrent, plan->context) < 0) return -1;
  int result = launch_in_context(plan, operands);
  int status = previous == NULL ? 0 : driver.cuCtxSetCurrent(previous);
  return result < 0 ? result : check(status, "cuCtxSetCurrent", plan->subject);
}
