// The two layouts that row kernels work on.
#pragma once

#include "gpu/chunk.cuh"
#include "runtime/launch.h"
#include "runtime/rows.h"
#include "runtime/view.h"

namespace lightop::gpu {

// Dense rows at an even spacing. An absent tensor has no data.
struct Matrix {
  char* data = nullptr;
  int64_t row_bytes = 0;
  Dtype dtype = LIGHTOP_NONE;

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }
  LIGHTOP_DEVICE char* address(int64_t row, int64_t column) const {
    return data + row * row_bytes + column * float_bytes(dtype);
  }
};

// A short kernel spends much of its time fetching its own code, so rare paths stay out of the way.
template <int kSize>
__device__ __noinline__ RawChunk<kSize> load_each_out_of_line(const char* address, Dtype dtype, ElementSet elements,
                                                              int64_t stride) {
  return load_each<kSize>(address, dtype, elements, stride);
}

// A 1-D parameter, with any stride.
struct Vector {
  explicit Vector(const Tensor& tensor)
      : data(tensor.data()), stride(tensor ? tensor.stride(0) : 0), dtype(tensor.dtype()) {}
  Vector() = default;
  Vector(void* data, int64_t stride, Dtype dtype) : data(static_cast<char*>(data)), stride(stride), dtype(dtype) {}

  LIGHTOP_HOST_DEVICE explicit operator bool() const { return dtype != LIGHTOP_NONE; }

  // Loading and unpacking are apart so that several loads can be in flight at once.
  template <int kSize, bool kUsuallyWhole = false>
  LIGHTOP_DEVICE RawChunk<kSize> load(int64_t first, ElementSet elements) const {
    if (!*this || !elements) return {};
    const char* source = address(first);
    if (!kUsuallyWhole) return load_some<kSize>(source, dtype, elements, stride);
    if (moves_whole<kSize>(source, dtype, elements, stride)) return load_whole<kSize>(source, dtype);
    return load_each_out_of_line<kSize>(source, dtype, elements, stride);
  }
  template <int kSize>
  LIGHTOP_DEVICE Chunk<kSize> unpack_or(float neutral, const RawChunk<kSize>& raw) const {
    Chunk<kSize> chunk = unpack(raw, dtype);
    if (!*this) unrolled<kSize>([&](int i) { chunk[i] = neutral; });
    return chunk;
  }

  LIGHTOP_DEVICE RawChunk<1> load_one(int64_t index) const {
    return *this ? load_whole<1>(address(index), dtype) : RawChunk<1>{};
  }
  LIGHTOP_DEVICE float value(const RawChunk<1>& raw, float neutral = 0) const { return unpack_or(neutral, raw)[0]; }
  // Does nothing for an absent vector.
  LIGHTOP_DEVICE void set(int64_t index, float value) const {
    if (*this) store_whole(address(index), dtype, pack(Chunk<1>{value}, dtype));
  }
  LIGHTOP_DEVICE char* address(int64_t index) const { return data + index * stride * float_bytes(dtype); }

  char* data = nullptr;
  int64_t stride = 0;
  Dtype dtype = LIGHTOP_NONE;
};

// Sees a tensor as a Matrix: in place where its strides allow, else through a copy in the workspace.
class AsMatrix {
 public:
  // With kDense, nothing lies between the rows, so that they can be cut up differently.
  enum Spacing { kEven, kDense };

  AsMatrix(const Tensor& tensor, Launch& launch, Spacing spacing = kEven);

  const Matrix& matrix() const { return matrix_; }
  // Only if the spacing is dense.
  Matrix with_width(int64_t width) const { return {matrix_.data, width * float_bytes(matrix_.dtype), matrix_.dtype}; }
  // Enqueues the copy, if there is one.
  void prepare(const Launch& launch) const;

 private:
  View source_;
  Matrix matrix_;
  int64_t copied_rows_ = 0;
};

// For outputs, which are always dense.
inline Matrix dense_matrix(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.data(), tensor.width() * float_bytes(tensor.dtype()), tensor.dtype()};
}

}  // namespace lightop::gpu
