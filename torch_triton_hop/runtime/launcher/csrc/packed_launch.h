/* A PackedLaunch is one kernel binary and the recipe for its parameters. packing.py builds the tables that it reads. */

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

/* For MAP, the value is an index among the launch's maps. */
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

/* ---- PackedLaunch ---- */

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
} PackedLaunch;

#define TABLE(type, bytes) ((const type*)PyBytes_AS_STRING(bytes))
#define COUNT(type, bytes) (PyBytes_GET_SIZE(bytes) / (Py_ssize_t)sizeof(type))

static int packed_traverse(PackedLaunch* packed, visitproc visit, void* arg) {
  Py_VISIT(packed->allocate);
  return 0;
}

static void packed_dealloc(PackedLaunch* packed) {
  PyObject_GC_UnTrack(packed);
  Py_XDECREF(packed->parameters);
  Py_XDECREF(packed->recipes);
  Py_XDECREF(packed->subject);
  Py_XDECREF(packed->name);
  Py_XDECREF(packed->allocate);
  PyMem_Free(packed->maps);
  Py_TYPE(packed)->tp_free(packed);
}

static int packed_acquire(PackedLaunch* packed) {
  int device;
  packed->maps = PyMem_Calloc(COUNT(MapRecipe, packed->recipes) + 1, sizeof(CachedMap));
  if (packed->maps == NULL) return PyErr_NoMemory(), -1;
  int status = allow_cluster((void*)packed->header.function, &packed->header.settings);
  if (check(status, "cuFuncSetAttribute", packed->subject) < 0) return -1;
  if (CALL(packed->subject, cuDeviceGet, &device, packed->header.device) < 0) return -1;
  return CALL(packed->subject, cuDevicePrimaryCtxRetain, &packed->context, device);
}

static PyObject* packed_new(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyObject *header, *parameters, *recipes, *name, *subject, *allocate;
  if (!PyArg_ParseTuple(args, "SSSUUO", &header, &parameters, &recipes, &name, &subject, &allocate)) return NULL;
  if (PyBytes_GET_SIZE(header) != sizeof(Header) || PyBytes_GET_SIZE(parameters) % sizeof(Parameter) ||
      PyBytes_GET_SIZE(recipes) % sizeof(MapRecipe) || COUNT(Parameter, parameters) > MAX_PARAMETERS ||
      COUNT(MapRecipe, recipes) > MAX_MAPS)
    return PyErr_Format(PyExc_ValueError, "malformed packed launch for %U", subject);
  PackedLaunch* packed = (PackedLaunch*)type->tp_alloc(type, 0);
  if (packed == NULL) return NULL;
  packed->header = *TABLE(Header, header);
  packed->parameters = Py_NewRef(parameters);
  packed->recipes = Py_NewRef(recipes);
  packed->subject = Py_NewRef(subject);
  packed->name = Py_NewRef(name);
  packed->allocate = Py_NewRef(allocate);
  if (packed_acquire(packed) < 0) Py_CLEAR(packed);
  return (PyObject*)packed;
}

static PyTypeObject PackedLaunchType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "triton_hop_launcher.PackedLaunch",
    .tp_basicsize = sizeof(PackedLaunch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)packed_traverse,
    .tp_new = packed_new,
    .tp_dealloc = (destructor)packed_dealloc,
};
