// For kernels that step through a tensor by offsets of their own.
#pragma once

#include "simd/row_bands.h"

namespace lightop::LIGHTOP_ISA {

// A tensor's elements in row-major order: in place if they lie so, else as a float32 copy in the workspace.
class Dense {
 public:
  // Makes the copy at once, unless the launch is only sizing.
  Dense(const Tensor& tensor, Launch& launch) : elements_(tensor.data(), tensor.dtype()) {
    if (!tensor || tensor.is_dense()) return;
    float* copy = launch.take<float>(tensor.elements());
    elements_ = {reinterpret_cast<char*>(copy), LIGHTOP_FLOAT32};
    if (launch.sizing()) return;
    const StridedRows source(tensor);
    const int64_t width = tensor.width();
    for_each_in_parallel(tensor.rows(), width, launch, [&](int64_t row) {
      write(row * width, width, LIGHTOP_ISA::read(source, Tile{row, 0, width}, copy + row * width));
    });
  }

  explicit Dense(float* values) : elements_(reinterpret_cast<char*>(values), LIGHTOP_FLOAT32) {}

  explicit operator bool() const { return static_cast<bool>(elements_); }

  bool is_float32() const { return elements_.dtype == LIGHTOP_FLOAT32; }

  // As in tile.h. Reading an absent tensor gives null.
  const float* read(int64_t first, int64_t count, float* buffer) const {
    return is_float32() ? floats() + first : elements_ ? widen(first, count, buffer) : nullptr;
  }
  float* destination(int64_t first, float* buffer) const { return is_float32() ? floats() + first : buffer; }
  void write(int64_t first, int64_t count, const float* values) const {
    if (is_float32() ? values != floats() + first : static_cast<bool>(elements_)) convert(first, count, values);
  }

 private:
  float* floats() const { return reinterpret_cast<float*>(elements_.data); }

  // Out of line, so that short runs of float32 cost next to nothing.
  [[gnu::noinline]] const float* widen(int64_t first, int64_t count, float* buffer) const {
    return LIGHTOP_ISA::read(elements_, {0, first, count}, buffer);
  }
  [[gnu::noinline]] void convert(int64_t first, int64_t count, const float* values) const {
    LIGHTOP_ISA::write(elements_, {0, first, count}, values);
  }

  StridedRows elements_;
};

}  // namespace lightop::LIGHTOP_ISA
