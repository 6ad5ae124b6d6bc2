// When the row norms pay. `benchmarks/run.py blocks` checks the break-even.
#include "runtime/teller.h"

#include "generated/row_norm_args.h"
#include "runtime/inference.h"

namespace lightop::row_norm {
namespace {

const Rule<RowNormArgs> kRule([](const RowNormArgs& args, int32_t device) {
  // With few rows, the cost of the call decides.
  constexpr int64_t kShortestWidthThatPays = 64, kFewElements = 4096;
  const int64_t width = extent_if_known(args.x, -1), elements = elements_if_known(args.x);
  const bool is_plain_layer_norm = args.centered && !args.residual && args.p == 0 && !args.for_backward;
  const bool has_many_short_rows = width != LIGHTOP_UNKNOWN && width < kShortestWidthThatPays &&
                                   (elements == LIGHTOP_UNKNOWN || elements > kFewElements);
  if (device == LIGHTOP_CPU && is_plain_layer_norm && has_many_short_rows) {
    return unprofitable("on the CPU, oneDNN's layer norm is faster on many rows of fewer than 64 elements");
  }
  return kCovered;
});

// In elements of x.
const BreakEven kLayer("row_norm", [](const Setting& setting) -> int64_t {
  if (!setting.has_costly_calls()) return kAlways;
  return setting.training ? 1 << 16 : kNever;
});

}  // namespace
}  // namespace lightop::row_norm
