/* Stands in for the CUDA driver. The tests set and read its variables through ctypes. */
#include <cuda.h>
#include <stdint.h>
#include <string.h>

int launches, encodes;
intptr_t context; /* 100 plus the device for a primary context, and 200 plus the device for a green one */
intptr_t context_of_launch, stream_of_launch;
unsigned geometry[8]; /* grid, threads, shared bytes, cluster, cooperative, dependent */
int parameter_sizes[512]; /* ends with 0 */
unsigned char parameters[512][128];
char failing_call[64];

/* `on_launch`, if it is set, stands for the GPU. In a package, a function is its cubin. */
int (*on_launch)(const void* cubin, const unsigned* geometry, void** values);
const void* (*on_load)(const void* image); /* if it is set: the cubin that stands for the image, or null to refuse it */
struct {
  CUfunction function;
  int shared_bytes;
} grants[256];
int grant_count;

#define STATUS (strcmp(failing_call, __func__) ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN)

CUresult cuGetErrorName(CUresult status, const char** name) { return *name = "CUDA_ERROR_OF_THE_MOCK", 0; }
CUresult cuDriverGetVersion(int* version) { return *version = 13020, STATUS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, STATUS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) { return *out = (CUcontext)(100L + device), STATUS; }
CUresult cuCtxGetCurrent(CUcontext* current) { return *current = (CUcontext)context, STATUS; }
CUresult cuCtxSetCurrent(CUcontext current) { return context = (intptr_t)current, STATUS; }
CUresult cuCtxGetDevice(CUdevice* out) { return *out = context % 100, context ? STATUS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) { return *out = (void*)module, STATUS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return STATUS; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)(on_load == NULL ? image : on_load(image));
  return *module == NULL ? CUDA_ERROR_NO_BINARY_FOR_GPU : STATUS;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  return *(CUdeviceptr*)out = address, attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? STATUS : CUDA_ERROR_UNKNOWN;
}

/* Torch's, not the driver's. */
int aoti_torch_get_current_cuda_stream(int device, intptr_t* stream) { return *stream = 77 + device, STATUS; }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    grants[grant_count % 256].function = function;
    grants[grant_count++ % 256].shared_bytes = value;
  }
  return STATUS;
}

/* The "tensor map" is the call's own arguments, for the first two dimensions. */
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (context == 0 || (uintptr_t)map % 128) return CUDA_ERROR_INVALID_CONTEXT;
  uint64_t words[16] = {type, rank, (uintptr_t)address, sizes[0], sizes[1], strides[0], box[0], box[1], swizzle, fill};
  memcpy(map, words, sizeof words);
  encodes++;
  return STATUS;
}

static int is_granted(CUfunction function, unsigned shared_bytes) {
  for (int i = 0; i < 256; i++)
    if (grants[i].function == function && grants[i].shared_bytes >= shared_bytes) return 1;
  return shared_bytes <= 48 * 1024;
}

static CUresult launch(CUfunction function, const unsigned* seen, CUstream stream, void** values) {
  if (context == 0 || (on_launch != NULL && !is_granted(function, seen[4]))) return CUDA_ERROR_INVALID_VALUE;
  memcpy(geometry, seen, sizeof geometry);
  context_of_launch = context;
  stream_of_launch = (intptr_t)stream;
  launches++;
  if (on_launch != NULL) return on_launch(function, seen, values);
  for (int i = 0; parameter_sizes[i]; i++) memcpy(parameters[i], values[i], parameter_sizes[i]);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values, void** extra) {
  unsigned cluster = 1, cooperative = 0, dependent = 0;
  for (CUlaunchAttribute* each = config->attrs; each < config->attrs + config->numAttrs; each++) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = each->value.clusterDim.x;
    if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) cooperative = each->value.cooperative;
    if (each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      dependent = each->value.programmaticStreamSerializationAllowed;
  }
  unsigned seen[] = {config->gridDimX,       config->gridDimY, config->gridDimZ, config->blockDimX,
                     config->sharedMemBytes, cluster,          cooperative,      dependent};
  return STATUS ?: launch(function, seen, config->hStream, values);
}
