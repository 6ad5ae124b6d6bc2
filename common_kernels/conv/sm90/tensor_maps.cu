#include "conv/sm90/tensor_maps.h"
#include "gpu/sm90/tensor_map.h"

namespace lightop::conv::gpu {
namespace {

// How far the last window begins after the image's last pixel.
int64_t last_start(int64_t outputs, int64_t stride, int64_t padding, int64_t size) {
  return (outputs - 1) * stride - padding - (size - 1);
}

}  // namespace

bool fits_tensor_maps(const ConvShape& s) {
  constexpr int kLongestStride = 8, kFarthest = 127;
  const int64_t distances[] = {s.pad_top,
                               s.pad_left,
                               (s.kernel_h - 1) * s.dilation_h,
                               (s.kernel_w - 1) * s.dilation_w,
                               last_start(s.out_height, s.stride_h, s.pad_top, s.height),
                               last_start(s.out_width, s.stride_w, s.pad_left, s.width)};
  return std::max(s.stride_h, s.stride_w) <= kLongestStride &&
         std::all_of(std::begin(distances), std::end(distances),
                     [](int64_t distance) { return std::abs(distance) <= kFarthest; });
}

TensorMaps::TensorMaps(const ImplicitGemm& p, TileShape tile) {
  static const auto encode_windows = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");

  using Extent = cuuint64_t;
  const Extent channels = p.in_channels, pixel_bytes = 2 * channels, line_bytes = pixel_bytes * p.width;
  const Extent image_extents[] = {channels, Extent(p.width), Extent(p.height), Extent(p.samples)};
  const Extent image_strides[] = {pixel_bytes, line_bytes, line_bytes * p.height};
  const int first_starts[] = {-p.pad_left, -p.pad_top};
  const int last_starts[] = {int(last_start(p.out_width, p.stride_w, p.pad_left, p.width)),
                             int(last_start(p.out_height, p.stride_h, p.pad_top, p.height))};
  const cuuint32_t steps[] = {1, cuuint32_t(p.stride_w), cuuint32_t(p.stride_h), 1};
  check_map(encode_windows(&image, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<char*>(p.x), image_extents,
                           image_strides, first_starts, last_starts, kTileDepth, tile.rows, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));

  filter = tiled_map(p.filter, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_128B,
                     {{p.in_channels, 2, kTileDepth},
                      {p.kernel_h * p.kernel_w, 2 * int64_t{p.in_channels}, 1},
                      {p.out_channels, 2 * int64_t{p.depth}, tile.columns}});
}

}  // namespace lightop::conv::gpu
