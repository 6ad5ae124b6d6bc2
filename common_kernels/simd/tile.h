// Kernels compute on tiles: runs of float32 small enough to stay in cache. These functions move a tile
// to and from a tensor of any dtype and strides, so that the arithmetic is written once.
#pragma once

#include "runtime/rows.h"
#include "simd/convert.h"

namespace lightop::LIGHTOP_ISA {

constexpr int64_t kTileWidth = 8192;

struct alignas(64) TileBuffer {
  float values[kTileWidth];
};

// For kernels that make several passes over several buffers, which should all stay in the first-level cache.
constexpr int64_t kShortTileWidth = 1024;

struct alignas(64) ShortTileBuffer {
  float values[kShortTileWidth];
};

struct Tile {
  int64_t row, column, count;
};

template <class Format>
void widen_run(const uint16_t* source, int64_t stride, int64_t count, float* target) {
  if (stride == 1) {
    for_each_step(count, [=](auto s) { s.store(target, Format::to_float(s.template load<Shorts>(source))); });
    return;
  }
  for_each_step(count, [=](auto s) {
    Shorts gathered{};
    for (int lane = 0; lane < kLanes && s.at + lane < count; ++lane) gathered[lane] = source[(s.at + lane) * stride];
    s.store(target, Format::to_float(gathered));
  });
}

inline bool is_dense_float32(const StridedRows& tensor) {
  return tensor.dtype == LIGHTOP_FLOAT32 && tensor.column_stride == 1;
}

// The tile's values: the tensor's own memory if that is dense float32, else a copy in `buffer`.
inline const float* read(const StridedRows& tensor, const Tile& tile, float* buffer) {
  const char* source = tensor.address(tile.row, tile.column);
  const auto* floats = reinterpret_cast<const float*>(source);
  const auto* shorts = reinterpret_cast<const uint16_t*>(source);
  if (is_dense_float32(tensor)) return floats;
  if (tensor.dtype == LIGHTOP_FLOAT32) {
    for (int64_t i = 0; i < tile.count; ++i) buffer[i] = floats[i * tensor.column_stride];
  } else if (tensor.dtype == LIGHTOP_FLOAT16) {
    widen_run<Float16>(shorts, tensor.column_stride, tile.count, buffer);
  } else {
    widen_run<BFloat16>(shorts, tensor.column_stride, tile.count, buffer);
  }
  return buffer;
}

// Where to compute a tile of an output so that write() has the least to do.
inline float* destination(const StridedRows& output, const Tile& tile, float* buffer) {
  return is_dense_float32(output) ? reinterpret_cast<float*>(output.address(tile.row, tile.column)) : buffer;
}

// Does nothing for an absent output.
inline void write(const StridedRows& output, const Tile& tile, const float* values) {
  if (!output) return;
  void* target = output.address(tile.row, tile.column);
  auto* shorts = static_cast<uint16_t*>(target);
  if (output.dtype == LIGHTOP_FLOAT16) {
    for_each_step(tile.count, [=](auto s) { s.store(shorts, Float16::from_float(s.load(values))); });
  } else if (output.dtype == LIGHTOP_BFLOAT16) {
    for_each_step(tile.count, [=](auto s) { s.store(shorts, BFloat16::from_float(s.load(values))); });
  } else if (target != values) {
    std::memcpy(target, values, tile.count * sizeof(float));
  }
}

inline void add_to(float* totals, const float* addends, int64_t count) {
  for_each_step(count, [=](auto s) { s.store(totals, s.load(totals) + s.load(addends)); });
}

// Leaves the values that a tensor of `dtype` would hold.
inline void round_to(Dtype dtype, float* values, int64_t count) {
  auto round_trip = [=](auto format) {
    for_each_step(count, [=](auto s) { s.store(values, format.to_float(format.from_float(s.load(values)))); });
  };
  if (dtype == LIGHTOP_FLOAT16) round_trip(Float16{});
  if (dtype == LIGHTOP_BFLOAT16) round_trip(BFloat16{});
}

}  // namespace lightop::LIGHTOP_ISA
