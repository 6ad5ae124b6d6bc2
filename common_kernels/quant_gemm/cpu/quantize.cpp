// Per-token quantisation on the CPU, as rounding.h defines it. Threads take bands of rows, and read each row twice:
// for its largest magnitude, and then from cache to divide it.
#include "generated/quantize_args.h"
#include "quant_gemm/cpu/kernels.h"
#include "quant_gemm/rounding.h"
#include "simd/integer.h"
#include "simd/math.h"
#include "simd/row_bands.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

// Infinite if the row holds a NaN.
float largest_magnitude(const StridedRows& x, int64_t row, int64_t width, TileBuffer& buffer) {
  Vec largest{};
  for_each_tile(row, width, [&](const Tile& tile) {
    const float* values = read(x, tile, buffer.values);
    for_each_step(tile.count,
                  [&](auto s) { largest = larger(largest, smaller(splat(INFINITY), Math::abs(s.load(values)))); });
  });
  return largest_of_lanes(largest);
}

// `rounded` takes a vector of quotients, which may pass the limit.
template <class Value, class Rounded>
float quantize_to(float limit, const StridedRows& x, int64_t row, int64_t width, Value* target, Rounded rounded) {
  TileBuffer buffer;
  const float scale = token_scale(largest_magnitude(x, row, width, buffer), limit);
  if (!(scale > 0)) {
    std::fill_n(target, width, 0);
    return scale;
  }
  for_each_tile(row, width, [&](const Tile& tile) {
    const float* values = read(x, tile, buffer.values);
    for_each_step(tile.count, [=](auto s) { s.store(target + tile.column, rounded(s.load(values) / scale)); });
  });
  return scale;
}

}  // namespace

float quantize_row(const StridedRows& x, int64_t row, int64_t width, int8_t* target) {
  return quantize_to(kLargestQuantum, x, row, width, target, [](Vec quotient) {
    // The sum's last place is 1, so the addition rounds, and leaves the integer in the low bits.
    constexpr float kRounder = 0x1.8p23f;
    const Vec limited = smaller(larger(quotient, splat(-kLargestQuantum)), splat(kLargestQuantum));
    return __builtin_convertvector(narrow((Words)(limited + kRounder) & 0xFF), Bytes);
  });
}

float quantize_row_to_fp8(const StridedRows& x, int64_t row, int64_t width, float* target) {
  return quantize_to(kLargestFp8, x, row, width, target, [](Vec quotient) {
    // The sum's last place is that of the FP8, so the addition rounds.
    const Vec magnitude = smaller(Math::abs(quotient), splat(kLargestFp8));
    const Words power = (Words)larger(magnitude, splat(kSmallestNormalFp8)) & 0x7F800000;
    const Vec rounder = (Vec)(power + (kFp8DroppedBits << 23));
    return (Vec)((Words)(magnitude + rounder - rounder) | ((Words)quotient & 0x80000000));
  });
}

void quantize(const QuantizeArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const StridedRows x(args.x);
  const int64_t width = args.x.width();
  for_each_in_parallel(args.x.rows(), width, launch, [&](int64_t row) {
    args.scale.data<float>()[row] = quantize_row(x, row, width, args.quantized.data<int8_t>() + row * width);
  });
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
