// Describes tensors to Hopper's copy engine (TMA). The driver needs a current context, which a DeviceGuard gives.
#pragma once

#include <initializer_list>

#include "gpu/driver.h"

namespace lightop::gpu {

inline void check_map(CUresult result) {
  if (result != CUDA_SUCCESS) fail(LIGHTOP_FAILED, "CUDA failed while describing a tensor, with error ", result);
}

struct MapAxis {
  int64_t extent, stride_bytes;
  int box;
};

// Axes come innermost first, and that one is dense. Whatever is outside the tensor reads as zero.
inline CUtensorMap tiled_map(const char* data, CUtensorMapDataType type, CUtensorMapSwizzle swizzle,
                             std::initializer_list<MapAxis> axes,
                             CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr int kMostAxes = 5;
  cuuint64_t extents[kMostAxes], strides[kMostAxes];
  cuuint32_t box[kMostAxes], steps[kMostAxes], rank = 0;
  for (const MapAxis& axis : axes) {
    extents[rank] = axis.extent, strides[rank] = axis.stride_bytes, box[rank] = axis.box, steps[rank++] = 1;
  }
  CUtensorMap map;
  check_map(encode(&map, type, rank, const_cast<char*>(data), extents, strides + 1, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace lightop::gpu
