/* The least that a launch can cost: the driver's call and nothing else. It shares no code with the plugin. */
#include <cuda.h>

/* Float32 tiles of 16 x 32. */
int describe(CUtensorMap* map, void* address, int swizzle) {
  cuuint64_t sizes[] = {32, 16}, strides[] = {32 * sizeof(float)};
  cuuint32_t box[] = {32, 16}, steps[] = {1, 1};
  return cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, address, sizes, strides, box, steps,
                                CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

int loop(CUfunction function, unsigned threads, unsigned shared_bytes, CUstream stream, void** parameters, int count) {
  int status = 0;
  while (count-- > 0 && status == 0)
    status = cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0);
  return status;
}
