/* Stands in for the CUDA driver. The tests set and read its variables through ctypes. */
#include <stdint.h>
#include <string.h>

int failure_of_launch, failure_of_encode;
int launches, encodes;
intptr_t context, context_of_launch, stream_of_launch;
unsigned geometry[5]; /* grid, threads, shared bytes */
int parameter_sizes[512]; /* ends with 0 */
unsigned char parameters[512][128];

int cuGetErrorName(int status, const char** name) { return *name = "CUDA_ERROR_OF_THE_MOCK", 0; }
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(intptr_t* primary, int device) { return *primary = 100 + device, 0; }
int cuCtxGetCurrent(intptr_t* current) { return *current = context, 0; }
int cuCtxSetCurrent(intptr_t current) { return context = current, 0; }

/* The "tensor map" is the call's own arguments, for the first two dimensions. */
int cuTensorMapEncodeTiled(uint64_t* map, int type, uint32_t rank, uint64_t address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int promotion, int fill) {
  if (context == 0 || (uintptr_t)map % 128) return 201;
  uint64_t words[16] = {type, rank, address, sizes[0], sizes[1], strides[0], box[0], box[1], swizzle, fill};
  memcpy(map, words, sizeof words);
  encodes++;
  return failure_of_encode;
}

int cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared, intptr_t stream, void** values, void** extra) {
  memcpy(geometry, (unsigned[]){x, y, z, threads, shared}, sizeof geometry);
  for (int i = 0; parameter_sizes[i]; i++) memcpy(parameters[i], values[i], parameter_sizes[i]);
  context_of_launch = context;
  stream_of_launch = stream;
  launches++;
  return failure_of_launch;
}
