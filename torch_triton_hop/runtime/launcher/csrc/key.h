/* Reduces values to a Key: all that decides where a launch goes. Two launches with equal keys take the same binary. */

enum { MAX_OPERANDS = 256, MAX_WORDS = 1024, MAX_OBJECTS = 256, MAX_DEPTH = 16 };

/* The grid's three sizes follow the last operand. */
typedef struct {
  int word_count, object_count, operand_count;
  int is_void; /* something has no key, or is too large */
  int device;  /* the current one */
  int64_t words[MAX_WORDS];
  PyObject* objects[MAX_OBJECTS]; /* owned; they compare as in a dict */
  int64_t operands[MAX_OPERANDS + 3];
} Key;

enum { IS_INT32 = 1, IS_INT64, IS_UINT64, IS_ONE, IS_BOOL, IS_FLOAT, IS_OTHER, DIVISIBLE_BY_16 = 8, IS_TRUE = 16 };
enum { OBJECT = 32, ITEMS, PLAIN_TENSOR, POINTER, DESCRIPTOR, SUBCLASS }; /* what follows in a key */

static inline void start_key(Key* key) { key->word_count = key->object_count = key->operand_count = key->is_void = 0; }

static inline void release_key(Key* key) {
  while (key->object_count) Py_DECREF(key->objects[--key->object_count]);
}

/* Whoever handles the launch instead raises the error again, if it is one for them too. */
static void give_up(Key* key) {
  PyErr_Clear();
  key->is_void = 1;
}

static inline void add_word(Key* key, int64_t word) {
  if (key->word_count == MAX_WORDS) return give_up(key);
  key->words[key->word_count++] = word;
}

static inline void add_object(Key* key, PyObject* object) {
  if (key->object_count == MAX_OBJECTS) return give_up(key);
  key->objects[key->object_count++] = Py_NewRef(object);
}

static inline void add_operand(Key* key, int64_t value) {
  if (key->operand_count == MAX_OPERANDS) return give_up(key);
  key->operands[key->operand_count++] = value;
}

typedef void (*Reader)(Key* key, PyObject* value, int depth);

static void add_attribute(Key* key, PyObject* owner, PyObject* name, Reader read, int depth) {
  PyObject* value = PyObject_GetAttr(owner, name);
  if (value == NULL) return give_up(key);
  read(key, value, depth);
  Py_DECREF(value);
}

static void add_items(Key* key, PyObject* sequence, Reader read, int depth) {
  if (depth == MAX_DEPTH || !(PyTuple_Check(sequence) || PyList_Check(sequence))) return give_up(key);
  add_word(key, ITEMS | PySequence_Fast_GET_SIZE(sequence) << 8);
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence) && !key->is_void; i++)
    read(key, PySequence_Fast_GET_ITEM(sequence, i), depth + 1);
}

/* Returns the class of the number, which is all that Triton specializes on. */
static inline int read_scalar(PyObject* object, int64_t* value) {
  *value = object == Py_True;
  if (PyBool_Check(object)) return *value ? IS_BOOL | IS_TRUE : IS_BOOL; /* it may be a constexpr in a graph */
  if (!PyLong_Check(object)) {
    if (!PyFloat_Check(object)) return IS_OTHER;
    return memcpy(value, &((PyFloatObject*)object)->ob_fval, sizeof *value), IS_FLOAT;
  }
  int overflow;
  *value = PyLong_AsLongLongAndOverflow(object, &overflow);
  int width = overflow ? IS_UINT64 : *value == (int32_t)*value ? IS_INT32 : IS_INT64;
  if (overflow) {
    *value = (int64_t)PyLong_AsUnsignedLongLong(object);
    if (PyErr_Occurred()) return PyErr_Clear(), IS_OTHER;
  }
  return *value == 1 ? IS_ONE : width | (*value & 15 ? 0 : DIVISIBLE_BY_16);
}

/* For a value that counts whole: a constexpr, a launch option, an autotuner's key. */
static void add_constant(Key* key, PyObject* value, int depth) {
  int64_t bits;
  int is_number = PyLong_CheckExact(value) || PyBool_Check(value) || PyFloat_CheckExact(value);
  int class = is_number ? read_scalar(value, &bits) : IS_OTHER;
  if (class != IS_OTHER) return add_word(key, class), add_word(key, bits);
  if (PyObject_TypeCheck(value, torch.tensor_type)) return give_up(key); /* a key would keep it alive */
  add_object(key, (PyObject*)Py_TYPE(value));
  if (PyTuple_Check(value) || PyList_Check(value)) return add_items(key, value, add_constant, depth);
  Py_hash_t hash = PyObject_Hash(value); /* the same object may have changed since */
  if (hash == -1) return give_up(key);
  add_word(key, OBJECT);
  add_word(key, hash);
  add_object(key, value);
}

/* For an argument of which only the dtype counts, if it has one. */
static void add_dtype(Key* key, PyObject* value, int depth) {
  int32_t dtype;
  void* handle = handle_of(value);
  if (handle != NULL && torch.get.dtype(handle, &dtype) == 0) return add_word(key, PLAIN_TENSOR | dtype << 8);
  if (PyLong_CheckExact(value) || !PyObject_HasAttr(value, names.dtype)) return add_word(key, IS_OTHER);
  add_attribute(key, value, names.dtype, add_constant, depth);
}

/* ---- Arguments of a kernel. Each that is no tuple takes one operand; a descriptor also takes its sizes. ---- */

static int is_on_current_device(const Key* key, void* handle) {
  int32_t type, index;
  return handle != NULL && torch.get.device_type(handle, &type) == 0 && type == torch.cuda &&
         torch.get.device_index(handle, &index) == 0 && index == key->device;
}

enum { DEVICE_POINTER = 3, CPU_DEVICE = 0 };

/* For a null address off the GPU: false only for an empty CPU tensor. A fake tensor has no handle. */
static int may_lack_data(void* handle) {
  int32_t type;
  return handle == NULL || torch.get.device_type(handle, &type) != 0 || type != CPU_DEVICE;
}

static void add_pointer(Key* key, PyObject* value, int depth) {
  int64_t address;
  if (read_address(value, &address) < 0) return give_up(key);
  add_word(key, POINTER | (address & 15 ? 0 : 1 << 8));
  add_dtype(key, value, depth);
  /* Pinned memory and a peer's will do. Anything else is Triton's to refuse. */
  if (!is_on_current_device(key, handle_of(value)) &&
      (address == 0 ? may_lack_data(handle_of(value))
                    : driver.cuPointerGetAttribute(&address, DEVICE_POINTER, address) != 0))
    return give_up(key);
  add_operand(key, address);
}

static void add_size(Key* key, PyObject* value, int depth) {
  int64_t size;
  if (read_integer(value, &size) < 0) return give_up(key);
  add_operand(key, size);
}

static void add_sizes(Key* key, PyObject* sequence, int depth) { add_items(key, sequence, add_size, depth); }

static void add_descriptor(Key* key, PyObject* descriptor, PyObject* fields, int depth) {
  add_word(key, DESCRIPTOR);
  add_object(key, (PyObject*)Py_TYPE(descriptor));
  add_attribute(key, descriptor, names.base, add_pointer, depth);
  add_attribute(key, descriptor, names.shape, add_sizes, depth);
  add_attribute(key, descriptor, names.strides, add_sizes, depth);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(fields); i++)
    add_attribute(key, descriptor, PyTuple_GET_ITEM(fields, i), add_constant, depth);
}

static void add_argument(Key* key, PyObject* value, int depth) {
  if (handle_of(value) != NULL) return add_pointer(key, value, depth);
  int64_t bits;
  int class = read_scalar(value, &bits);
  PyObject* type = (PyObject*)Py_TYPE(value);
  if (class != IS_OTHER) {
    if (!PyLong_CheckExact(value) && !PyFloat_CheckExact(value)) add_word(key, SUBCLASS), add_object(key, type);
    return add_word(key, class), add_operand(key, bits);
  }
  if (PyTuple_Check(value)) return add_object(key, type), add_items(key, value, add_argument, depth);
  PyObject* fields = PyDict_GetItem(torch.descriptor_fields, type);
  if (fields != NULL) return add_descriptor(key, value, fields, depth);
  if (value != Py_None && PyObject_HasAttr(value, names.data_ptr))
    return add_object(key, type), add_pointer(key, value, depth);
  add_constant(key, value, depth);
  add_operand(key, 0);
}

/* ---- As a Python value: the words as bytes, then the objects ---- */

static PyObject* stored_key(const Key* key) {
  PyObject* words = PyBytes_FromStringAndSize((const char*)key->words, key->word_count * sizeof(int64_t));
  PyObject* stored = words == NULL ? NULL : PyTuple_New(1 + key->object_count);
  if (stored != NULL) PyTuple_SET_ITEM(stored, 0, Py_NewRef(words));
  for (int i = 0; stored != NULL && i < key->object_count; i++)
    PyTuple_SET_ITEM(stored, 1 + i, Py_NewRef(key->objects[i]));
  Py_XDECREF(words);
  return stored;
}

static inline int is_same_key(const Key* key, PyObject* stored) {
  PyObject* words = PyTuple_GET_ITEM(stored, 0);
  return !key->is_void && PyBytes_GET_SIZE(words) == key->word_count * (Py_ssize_t)sizeof(int64_t) &&
         PyTuple_GET_SIZE(stored) == 1 + key->object_count &&
         memcmp(PyBytes_AS_STRING(words), key->words, key->word_count * sizeof(int64_t)) == 0 &&
         memcmp(((PyTupleObject*)stored)->ob_item + 1, key->objects, key->object_count * sizeof(PyObject*)) == 0;
}
