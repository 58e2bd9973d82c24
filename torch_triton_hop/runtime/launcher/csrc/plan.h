/* A Plan is one kernel binary and the recipe for its parameters. packing.py builds the tables that it reads. */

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

/* ---- Plan ---- */

typedef struct {
  PyObject_HEAD
  Header header;
  PyObject *parameters, *recipes; /* bytes */
  PyObject* name;                 /* for the profiler */
  PyObject* subject;              /* names the kernel in errors */
  PyObject* allocate;             /* (bytes, stream) -> scratch memory */
  void* context;                  /* the device's primary one */
  CachedMap* maps;
  char maps_are_in_use; /* by a thread that does not hold the GIL */
} Plan;

#define TABLE(type, bytes) ((const type*)PyBytes_AS_STRING(bytes))
#define COUNT(type, bytes) (PyBytes_GET_SIZE(bytes) / (Py_ssize_t)sizeof(type))

static int plan_traverse(Plan* plan, visitproc visit, void* arg) {
  Py_VISIT(plan->allocate);
  return 0;
}

static void plan_dealloc(Plan* plan) {
  PyObject_GC_UnTrack(plan);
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
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)plan_traverse,
    .tp_new = plan_new,
    .tp_dealloc = (destructor)plan_dealloc,
};
