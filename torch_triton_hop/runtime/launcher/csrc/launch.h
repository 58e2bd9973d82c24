/* Makes a batch of packed launches, one after the other. */

/* ---- Without Python, because the driver blocks when the GPU's queue is full ---- */

/* All zero if there is none. */
typedef struct {
  const char* call; /* and the status that it returned */
  int status;
  const char* descriptor; /* the rule that one breaks */
  int64_t size;           /* that does not fit in 32 bits */
} Fault;

static inline int is_fault(const Fault* fault) { return fault->status || fault->descriptor || fault->size; }

static inline int64_t as_int32(int64_t size, Fault* fault) {
  if (size != (int32_t)size) fault->size = size;
  return size;
}

static void fill_map(TensorMap* map, CachedMap* cached, const MapRecipe* recipe, const int64_t* operands,
                     Fault* fault) {
  MapKey key = {.address = sum(recipe->address, operands)};
  for (int i = 0; i < recipe->format.rank; i++) {
    key.shape[i] = term(recipe->shape[i], operands);
    key.strides[i] = term(recipe->strides[i], operands);
  }
  if (recall_map(map, cached, &key)) return;
  if ((fault->descriptor = descriptor_fault(&recipe->format, &key)) != NULL) return;
  fault->call = "cuTensorMapEncodeTiled";
  fault->status = encode_map(map, cached, &recipe->format, &key);
}

/* A thread that finds the launch's last maps in use encodes its own. */
static void fill_maps(TensorMap* maps, PackedLaunch* packed, const int64_t* operands, Fault* fault) {
  int is_ours = !__atomic_test_and_set(&packed->maps_are_in_use, __ATOMIC_ACQUIRE);
  for (Py_ssize_t i = 0; i < COUNT(MapRecipe, packed->recipes) && !is_fault(fault); i++) {
    CachedMap none;
    none.valid = 0;
    fill_map(&maps[i], is_ours ? &packed->maps[i] : &none, &TABLE(MapRecipe, packed->recipes)[i], operands, fault);
  }
  if (is_ours) __atomic_clear(&packed->maps_are_in_use, __ATOMIC_RELEASE);
}

/* Returns how many blocks there are in all. */
static inline int64_t count_blocks(int64_t* blocks, const Header* header, const int64_t* operands, Fault* fault) {
  for (int i = 0; i < 3; i++)
    if ((blocks[i] = as_int32(term(header->grid[i], operands), fault)) <= 0 || fault->size) return 0;
  blocks[0] = as_int32(blocks[0] * header->settings.cluster_size, fault);
  return fault->size ? 0 : (uint64_t)blocks[0] * blocks[1] * blocks[2];
}

static void pack_and_submit(PackedLaunch* packed, const int64_t* operands, void* stream, int64_t scratch,
                            Fault* fault) {
  TensorMap maps[MAX_MAPS];
  union {
    int64_t word;
    double float64;
    float float32;
  } values[MAX_PARAMETERS];
  void* addresses[MAX_PARAMETERS];
  int64_t blocks[3];
  const Header* header = &packed->header;
  if (count_blocks(blocks, header, operands, fault) == 0) return;
  if (COUNT(MapRecipe, packed->recipes)) fill_maps(maps, packed, operands, fault);
  const Parameter* parameters = TABLE(Parameter, packed->parameters);
  for (Py_ssize_t i = 0; i < COUNT(Parameter, packed->parameters); i++) {
    int64_t value = values[i].word = parameters[i].kind == SCRATCH ? scratch : sum(parameters[i].value, operands);
    addresses[i] = parameters[i].kind == MAP ? (void*)&maps[value] : &values[i];
    if (parameters[i].kind == FLOAT32) values[i].float32 = (float)values[i].float64;
    if (parameters[i].kind == INT32) as_int32(value, fault);
  }
  if (is_fault(fault)) return;
  fault->call = "cuLaunchKernelEx";
  void* function = (void*)header->function;
  fault->status = submit(function, &header->settings, blocks[0], blocks[1], blocks[2], stream, addresses);
}

/* ---- With Python. Each returns -1 with an exception set if it fails. ---- */

typedef struct {
  PackedLaunch** batch;
  Py_ssize_t count;
  const int64_t* operands;
  void* stream;
} Launches;

static int raise_fault(const Fault* fault, PyObject* subject) {
  if (fault->descriptor)
    PyErr_Format(driver_error, "Invalid TMA descriptor for %S: %s.", subject, fault->descriptor);
  else if (fault->size)
    PyErr_Format(PyExc_OverflowError, "%lld does not fit in 32 bits, in a size for %U", (long long)fault->size,
                 subject);
  else
    check(fault->status, fault->call, subject);
  return -1;
}

static int submit_all(Launches launches, int64_t scratch) {
  Fault fault = {0};
  Py_ssize_t made = 0;
  PyThreadState* thread = PyEval_SaveThread();
  while (made < launches.count && !is_fault(&fault))
    pack_and_submit(launches.batch[made++], launches.operands, launches.stream, scratch, &fault);
  PyEval_RestoreThread(thread);
  return is_fault(&fault) ? raise_fault(&fault, launches.batch[made - 1]->subject) : 0;
}

static int submit_with_scratch(Launches one) {
  PackedLaunch* packed = one.batch[0];
  int64_t blocks[3], scratch;
  int64_t block_count = count_blocks(blocks, &packed->header, one.operands, &(Fault){0});
  long long bytes = packed->header.settings.scratch_bytes * block_count;
  if (bytes == 0) return submit_all(one, 0);
  PyObject* memory = PyObject_CallFunction(packed->allocate, "LK", bytes, (unsigned long long)one.stream);
  if (memory == NULL) return -1;
  int result = read_address(memory, &scratch) < 0 ? -1 : submit_all(one, scratch);
  Py_DECREF(memory);
  return result;
}

static int submit_alone(Launches one) {
  if (!is_profiling()) return submit_with_scratch(one);
  PyObject* range = begin_range(one.batch[0]->name);
  return range == NULL ? -1 : end_range(range, submit_with_scratch(one));
}

/* `batch` is a tuple of PackedLaunches, all for one device. */
static int launch_in_context(PyObject* batch, const int64_t* operands) {
  Launches launches = {(PackedLaunch**)((PyTupleObject*)batch)->ob_item, PyTuple_GET_SIZE(batch), operands};
  if (current_stream(launches.batch[0]->header.device, &launches.stream) < 0) return -1;
  int needs_python = is_profiling();
  for (Py_ssize_t i = 0; i < launches.count; i++) needs_python |= launches.batch[i]->header.settings.scratch_bytes != 0;
  if (!needs_python) return submit_all(launches, 0);
  for (Py_ssize_t i = 0; i < launches.count; i++)
    if (submit_alone((Launches){launches.batch + i, 1, launches.operands, launches.stream}) < 0) return -1;
  return 0;
}

/* Another device may be current, and a new thread has no context at all. */
static int launch(PyObject* batch, const int64_t* operands) {
  PackedLaunch* first = (PackedLaunch*)PyTuple_GET_ITEM(batch, 0);
  void* previous;
  if (CALL(first->subject, cuCtxGetCurrent, &previous) < 0) return -1;
  if (previous == first->context || is_in_context_of(first->header.device)) return launch_in_context(batch, operands);
  if (CALL(first->subject, cuCtxSetCurrent, first->context) < 0) return -1;
  int result = launch_in_context(batch, operands);
  int status = previous == NULL ? 0 : driver.cuCtxSetCurrent(previous);
  return result < 0 ? result : check(status, "cuCtxSetCurrent", first->subject);
}
