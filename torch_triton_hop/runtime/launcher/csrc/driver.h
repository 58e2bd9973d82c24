/* The CUDA driver and its tensor maps, for the launcher and for the C++ of a package: this is valid in both languages.
 * The driver is loaded at run time, so no CUDA header or library is needed.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { MAX_RANK = 5 };

typedef struct {
  uint64_t words[16];
} __attribute__((aligned(128))) TensorMap;

typedef struct {
  int64_t id;
  unsigned value[16];
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;

static struct {
  int (*cuGetErrorName)(int, const char**);
  int (*cuDriverGetVersion)(int*);
  int (*cuDeviceGet)(int*, int);
  int (*cuDevicePrimaryCtxRetain)(void**, int);
  int (*cuCtxGetCurrent)(void**);
  int (*cuCtxSetCurrent)(void*);
  int (*cuCtxGetDevice)(int*);
  int (*cuPointerGetAttribute)(void*, int, int64_t);
  int (*cuModuleLoadData)(void**, const void*);
  int (*cuModuleGetFunction)(void**, void*, const char*);
  int (*cuFuncSetAttribute)(void*, int, int);
  int (*cuFuncSetCacheConfig)(void*, int);
  int (*cuLaunchKernelEx)(const LaunchConfig*, void*, void**, void**);
  int (*cuTensorMapEncodeTiled)(TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                                const uint32_t*, int, int, int, int);
  int version; /* whoever binds the driver sets it */
} driver;

/* Returns 0 on failure, and dlerror() says why. */
static int bind_driver(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
#define TRITON_HOP_BIND(function) (*(void**)&driver.function = dlsym(library, #function))
  return library && TRITON_HOP_BIND(cuGetErrorName) && TRITON_HOP_BIND(cuDriverGetVersion) &&
         TRITON_HOP_BIND(cuDeviceGet) && TRITON_HOP_BIND(cuDevicePrimaryCtxRetain) &&
         TRITON_HOP_BIND(cuCtxGetCurrent) && TRITON_HOP_BIND(cuCtxSetCurrent) && TRITON_HOP_BIND(cuModuleLoadData) &&
         TRITON_HOP_BIND(cuModuleGetFunction) && TRITON_HOP_BIND(cuFuncSetAttribute) &&
         TRITON_HOP_BIND(cuFuncSetCacheConfig) && TRITON_HOP_BIND(cuLaunchKernelEx) &&
         TRITON_HOP_BIND(cuTensorMapEncodeTiled) && TRITON_HOP_BIND(cuCtxGetDevice) &&
         TRITON_HOP_BIND(cuPointerGetAttribute);
}

static const char* status_name(int status) {
  const char* name = NULL;
  return driver.cuGetErrorName(status, &name) == 0 && name != NULL ? name : "an unknown error";
}

/* Whether the current context is one of `device`, though it may not be the primary one. A launch then stays in it, as
 * Triton's own does: the default stream is that of the current context, and a green context limits it to some SMs.
 */
static int is_in_context_of(int device) {
  int current;
  return driver.cuCtxGetDevice(&current) == 0 && current == device;
}

/* What a binary fixes of a launch. */
typedef struct {
  int64_t threads, shared_bytes, cluster_size, is_cooperative, overlaps_previous;
  int64_t scratch_bytes; /* for each block */
} Settings;

enum { LARGEST_PORTABLE_CLUSTER = 8, ALLOWS_ANY_CLUSTER = 14 };

/* Once for each function. Returns the status of cuFuncSetAttribute. */
static int allow_cluster(void* function, const Settings* settings) {
  if (settings->cluster_size <= LARGEST_PORTABLE_CLUSTER) return 0;
  return driver.cuFuncSetAttribute(function, ALLOWS_ANY_CLUSTER, 1);
}

enum { COOPERATIVE = 2, CLUSTER_SHAPE = 4, CLUSTER_POLICY = 5, OVERLAPS_PREVIOUS = 6, SPREAD = 1 };

/* `x`, `y` and `z` count blocks, not clusters. Returns the status of cuLaunchKernelEx. */
static int submit(void* function, const Settings* settings, unsigned x, unsigned y, unsigned z, void* stream,
                  void** parameters) {
  unsigned threads = settings->threads, shared_bytes = settings->shared_bytes, cluster = settings->cluster_size;
  LaunchAttribute attributes[4];
  unsigned count = 0;
  if (settings->overlaps_previous) attributes[count++] = (LaunchAttribute){OVERLAPS_PREVIOUS, {1}};
  if (settings->is_cooperative) attributes[count++] = (LaunchAttribute){COOPERATIVE, {1}};
  if (cluster > 1) attributes[count++] = (LaunchAttribute){CLUSTER_SHAPE, {cluster, 1, 1}};
  if (cluster > 1) attributes[count++] = (LaunchAttribute){CLUSTER_POLICY, {SPREAD}};
  LaunchConfig config = {{x, y, z}, {threads, 1, 1}, shared_bytes, stream, attributes, count};
  return driver.cuLaunchKernelEx(&config, function, parameters, NULL);
}

/* What a binary fixes of a descriptor. */
typedef struct {
  int64_t rank, element_type, element_size, swizzle, fills_with_nan, box[MAX_RANK];
} MapFormat;

/* What a launch gives it. */
typedef struct {
  int64_t address, shape[MAX_RANK], strides[MAX_RANK];
} MapKey;

/* The map that a descriptor had last time. Its words are stored unaligned and copied out for each launch. */
typedef struct {
  int valid;
  MapKey key;
  uint64_t words[16];
} CachedMap;

/* Returns 0 if the map must be encoded again. */
static int recall_map(TensorMap* map, const CachedMap* cached, const MapKey* key) {
  if (!cached->valid || memcmp(key, &cached->key, sizeof *key) != 0) return 0;
  memcpy(map->words, cached->words, sizeof cached->words);
  return 1;
}

/* NULL if there is none. The driver would only say "invalid value". */
static const char* descriptor_fault(const MapFormat* format, const MapKey* key) {
  if (key->address % 16) return "base must be 16-byte aligned";
  if (key->strides[format->rank - 1] != 1) return "the last dimension must be contiguous";
  for (int i = 0; i < format->rank; i++) {
    if (key->shape[i] <= 0) return "shape must be positive";
    if (i < format->rank - 1 && key->strides[i] * format->element_size % 16) return "strides must be 16-byte aligned";
  }
  return NULL;
}

enum { NO_INTERLEAVE = 0, PROMOTE_128_BYTES_TO_L2 = 2 };

/* Returns the status of cuTensorMapEncodeTiled, which needs a current context. */
static int encode_map(TensorMap* map, CachedMap* cached, const MapFormat* format, const MapKey* key) {
  uint64_t sizes[MAX_RANK], byte_strides[MAX_RANK + 1] = {0}, span = 1;
  uint32_t box[MAX_RANK], steps[MAX_RANK];
  for (int inner = 0; inner < format->rank; inner++) { /* the driver counts dimensions from the innermost */
    int outer = format->rank - 1 - inner;
    sizes[inner] = key->shape[outer];
    byte_strides[inner] = key->strides[outer] * format->element_size;
    box[inner] = format->box[outer];
    steps[inner] = 1;
    span += (sizes[inner] - 1) * byte_strides[inner];
  }
  int status = driver.cuTensorMapEncodeTiled(map, format->element_type, format->rank, (void*)key->address, sizes,
                                             byte_strides + 1, box, steps, NO_INTERLEAVE, format->swizzle,
                                             PROMOTE_128_BYTES_TO_L2, format->fills_with_nan);
  if (status != 0) return status;
  /* Drivers up to CUDA 13.1 set a bit that is unsafe below 128 KiB. Triton 3.9 and CUTLASS clear it too. */
  if (driver.version <= 13010 && span < 128 * 1024) map->words[1] &= ~(UINT64_C(1) << 21);
  memcpy(cached->words, map->words, sizeof cached->words);
  cached->key = *key;
  cached->valid = 1;
  return 0;
}
