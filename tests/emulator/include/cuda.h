// The part of the CUDA driver that lightop calls, by way of cudaGetDriverEntryPointByVersion.
#pragma once

#include <cstdint>

enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
using CUcontext = const struct Card*;

CUresult cuCtxGetCurrent(CUcontext* context);
CUresult cuCtxSetCurrent(CUcontext context);

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
// Each is its own size in bytes.
enum CUtensorMapDataType { CU_TENSOR_MAP_DATA_TYPE_UINT16 = 2, CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 4 };
enum CUtensorMapSwizzle { CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_128B };
enum CUtensorMapL2promotion { CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B };
enum { CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };

struct CUtensorMap {
  const char* data;
  int64_t extents[5], strides[5];
  int box[5];
  bool is_swizzled;
};

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, int interleave, CUtensorMapSwizzle swizzle, int promotion,
                                int fill);
