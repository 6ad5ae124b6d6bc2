// The blocks' own GEMM beats the framework's only on Hopper's tensor cores.
#include "runtime/teller.h"

#include "gemm/fast_kernel.h"
#include "generated/float_experts_args.h"
#include "generated/mlp_args.h"
#include "mlp/linears.h"

namespace lightop::mlp {
namespace {

constexpr int kAlignedWidth = 8;
// Below these, tiles of 128 by 256 leave much of the card idle, or their mainloop is too short to hide an epilogue.
constexpr int64_t kLeastRows = 1024, kLeastWidth = 384;
// Multiply-adds in the first projection of one weight. A gate's backward has the longest epilogue.
constexpr double kLeastProducts = 7e9, kLeastToTrainAGate = 1.2e10;
// For linear layers. A bare one has no bias to sum, no weight to cast and no other's gradient to add.
constexpr int64_t kLeastLinearRows = 512, kLeastLinearWidth = 256;
constexpr double kMostBareProducts = 2e10, kMostLinearProducts = 1e11;
// Tensor cores truncate, so a sum's error grows with its terms: to float16's rounding at this many of one sign.
constexpr double kMostRowsToSum = 1 << 17;
constexpr Verdict kTooManyRows = unprofitable("cuBLAS sums a weight's gradient over this many rows more exactly");

// An unknown extent passes every test.
bool is_below(int64_t extent, int64_t least) { return extent != LIGHTOP_UNKNOWN && extent < least; }
bool is_unaligned(int64_t extent) { return extent != LIGHTOP_UNKNOWN && extent % kAlignedWidth != 0; }

Verdict judge_products(const Tensor& x, std::initializer_list<Tensor> weights, int32_t device) {
  if (device == LIGHTOP_CPU) return unprofitable("on the CPU the framework's matmul is faster");
  if (x.dtype() == LIGHTOP_FLOAT32) return unprofitable("float32 does not run on the tensor cores");
  if (!gemm::has_fast_kernel()) return unprofitable("the fused GEMM is for Hopper's tensor cores");
  for (const Tensor& weight : weights) {
    if (weight && weight.rank() >= 2 && (is_unaligned(weight.size(-1)) || is_unaligned(weight.size(-2)))) {
      return unprofitable("the fused GEMM needs widths that are multiples of 8");
    }
  }
  return kCovered;
}

const Rule<MlpArgs> kDense([](const MlpArgs& args, int32_t device) {
  const Tensor &first = either(args.w1, args.gate), &second = either(args.w2, args.down);
  if (args.for_backward && args.x.has_known_shape() && args.x.rows() > kMostRowsToSum) return kTooManyRows;
  if (const Verdict verdict = judge_products(args.x, {first, second}, device); !verdict.profitable) return verdict;
  for (const Tensor& weight : {first, second}) {
    if (weight.rank() == 2 && (is_below(weight.size(0), kLeastWidth) || is_below(weight.size(1), kLeastWidth))) {
      return unprofitable("cuBLAS is faster on narrow weights");
    }
  }
  if (args.x.has_known_shape() && first.has_known_shape()) {
    const double rows = args.x.rows(), least = args.gate && args.for_backward ? kLeastToTrainAGate : kLeastProducts;
    if (rows < kLeastRows || rows * first.size(0) * first.size(1) < least)
      return unprofitable("cuBLAS is faster on few rows");
  }
  return kCovered;
});

// Products of many rows are about as fast as cuBLAS's. The gain is all that the framework does round them in training.
const Rule<LinearsArgs> kLinears([](const LinearsArgs& args, int32_t device) {
  if (const Verdict verdict = judge_products(args.x, {args.w1, args.w2, args.w3}, device); !verdict.profitable)
    return verdict;
  const bool is_known = args.x.has_known_shape() && args.w1.has_known_shape();
  if (!args.for_backward) {
    const bool streams =
        is_known && args.x.rows() <= gemm::kFewRows && !args.in_out && args.w1.dtype() == args.x.dtype();
    return streams ? kCovered : unprofitable("without gradients, cuBLAS needs no other kernel either");
  }
  if (!is_known) return kCovered;
  if (args.x.rows() > kMostRowsToSum) return kTooManyRows;
  if (args.x.rows() < kLeastLinearRows || std::min(args.w1.size(0), args.w1.size(1)) < kLeastLinearWidth)
    return unprofitable("cuBLAS is faster on few rows and narrow weights");
  const bool is_bare = !args.w2 && !args.b1 && args.w1.dtype() == args.x.dtype();
  if (double(args.x.rows()) * args.w1.elements() > (is_bare ? kMostBareProducts : kMostLinearProducts))
    return unprofitable("cuBLAS is faster on so large a product");
  return kCovered;
});

// The framework's own products on padded copies, for a layer whose width is unaligned. In multiply-adds, which repay
// the further launches; and in both rows and depth, which repay copying the weight and the result.
const BreakEven kPaddedProducts("padded_linear_products", [](const Setting&) -> int64_t { return int64_t{1} << 33; });
const BreakEven kPaddedExtent("padded_linear_extent", [](const Setting&) -> int64_t { return 512; });

const Rule<FloatExpertsArgs> kExperts([](const FloatExpertsArgs& args, int32_t device) {
  if (args.for_backward && args.topk_ids.has_known_shape() && args.w1.has_known_shape() &&
      args.topk_ids.elements() > kMostRowsToSum * args.w1.size(0)) {
    return kTooManyRows;
  }
  return judge_products(args.x, {args.w1, args.w2}, device);
});

}  // namespace
}  // namespace lightop::mlp
