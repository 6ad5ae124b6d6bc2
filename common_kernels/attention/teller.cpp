// When attention's kernels pay, and the rewrites of the layers around them.
#include "runtime/teller.h"

#include "attention/problem.h"
#include "gemm/fast_kernel.h"
#include "runtime/inference.h"

namespace lightop::attention {
namespace {

constexpr int64_t kMostHopperDepth = 256;

// A depth that is not known counts as suiting them.
bool suits_hopper(int64_t depth) { return depth < 0 || (depth % 8 == 0 && depth <= kMostHopperDepth); }

const Rule<AttentionArgs> kRule([](const AttentionArgs& args, int32_t device) {
  if (device != LIGHTOP_CUDA) return kCovered;
  if (!kHasTensorCores) return unprofitable("a HIP build has only the slow baseline for attention");
  const Tensor& first = args.qkv ? args.qkv : args.q;
  auto depth_of = [&](const Tensor& x) { return extent_if_known(x, -1) / (args.qkv && x.rank() == 4 ? 3 : 1); };
  const int64_t depth = depth_of(first), value_depth = depth_of(args.qkv ? args.qkv : args.v);
  if (suits_tensor_cores(first.dtype(), std::max(depth, value_depth))) return kCovered;
  const bool takes_bias = !args.bias || args.bias.dtype() == first.dtype();
  if (first.dtype() != LIGHTOP_FLOAT32 && suits_hopper(depth) && suits_hopper(value_depth) && takes_bias &&
      gemm::has_fast_kernel()) {
    return kCovered;
  }
  return unprofitable(
      "on CUDA attention is fast only in float16 or bfloat16, with heads of up to 128 elements, or 256 on Hopper");
});

// In elements of the scores. `benchmarks/run.py blocks` checks it.
const BreakEven kLayer("attention", [](const Setting& setting) -> int64_t {
  return setting.has_costly_calls() ? 1 << 16 : kAlways;
});

// In queries for each head. The CPU kernel transposes k, which only several repay.
const BreakEven kQueries("attention_queries", [](const Setting& setting) -> int64_t {
  return setting.device == LIGHTOP_CPU ? 16 : kAlways;
});

// Against the framework's own fused attention, in keys. benchmarks/attention.py checks them.
int64_t on_hopper(const Setting& setting, int64_t keys) {
  return setting.device == LIGHTOP_CUDA && gemm::has_fast_kernel() ? keys : kNever;
}
// The framework would be given a dense mask or bias.
const BreakEven kMasked("masked_attention", [](const Setting& setting) { return on_hopper(setting, kAlways); });
// A few queries on a cache.
const BreakEven kDecode("decode_attention", [](const Setting& setting) { return on_hopper(setting, kAlways); });
// Without a mask the gain is for causal calls, and for wide heads. Forward alone needs a long call to show it.
const BreakEven kCausal("causal_attention",
                        [](const Setting& setting) { return on_hopper(setting, setting.training ? kAlways : 1024); });
// With narrow heads that gain ends here, where backward's two further products outweigh it.
const BreakEven kLongCausal("stock_causal_attention",
                            [](const Setting& setting) -> int64_t { return setting.training ? 8192 : kNever; });
// Heads of 72 to 96, which the framework's kernel pads to 128.
const BreakEven kPadded("padded_attention",
                        [](const Setting& setting) { return on_hopper(setting, setting.training ? kNever : 256); });
// For any other call it is the framework's kernel that pays, from this many keys.
const BreakEven kStock("stock_attention", [](const Setting& setting) -> int64_t {
  return setting.training && on_hopper(setting, kAlways) == kAlways ? 2049 : kAlways;
});

// Below that, Paddle's own operators in an order that copies fewer strided views: in elements of the queries, and of
// the keys.
const BreakEven kRearranged("rearranged_attention", [](const Setting&) -> int64_t { return 2048; });

// Joining the weights of q, k and v on each call, in tokens for each of their channels. It pays in backward, which is
// left one of each product and sum instead of three. On the CPU, only many tokens repay the copy.
const BreakEven kJoinedProjections("joined_projections", [](const Setting& setting) -> int64_t {
  if (!setting.training) return kNever;
  return setting.device == LIGHTOP_CPU ? 4 : kAlways;
});

}  // namespace
}  // namespace lightop::attention
