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

// The sum's last place is that of the FP8, so adding `rounder` rounds `magnitude`.
struct Fp8Rounding {
  explicit Fp8Rounding(Vec quotient)
      : magnitude(smaller(Math::abs(quotient), splat(kLargestFp8))),
        power((Words)larger(magnitude, splat(kSmallestNormalFp8)) & 0x7F800000),
        rounder((Vec)(power + (kFp8DroppedBits << 23))),
        sign((Words)quotient & 0x80000000) {}

  Vec value() const { return (Vec)((Words)(magnitude + rounder - rounder) | sign); }
  // The low bits of the sum are the mantissa, leading 1 included.
  Bytes code() const {
    const Words bits = (power >> kFp8DroppedBits) - ((kFp8Rebias + 1) << 3) + (Words)(magnitude + rounder);
    return __builtin_convertvector(narrow((bits & 0x7F) | sign >> 24), Bytes);
  }

  Vec magnitude;
  Words power;
  Vec rounder;
  Words sign;
};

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
  return quantize_to(kLargestFp8, x, row, width, target, [](Vec quotient) { return Fp8Rounding(quotient).value(); });
}

void store_quantized(const StridedRows& x, int64_t row, const Tensor& quantized, const Tensor& scales) {
  const int64_t width = quantized.width();
  int8_t* const target = quantized.data<int8_t>() + row * width;
  const auto fp8_code = [](Vec quotient) { return Fp8Rounding(quotient).code(); };
  scales.data<float>()[row] = quantized.dtype() == LIGHTOP_INT8
                                  ? quantize_row(x, row, width, target)
                                  : quantize_to(kLargestFp8, x, row, width, target, fp8_code);
}

void quantize(const QuantizeArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const StridedRows x(args.x);
  for_each_in_parallel(args.x.rows(), args.x.width(), launch,
                       [&](int64_t row) { store_quantized(x, row, args.quantized, args.scale); });
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
