// When the channel norms pay, with their activations, in elements of x. `benchmarks/run.py blocks` checks it.
#include "runtime/teller.h"

namespace lightop::channel_norm {
namespace {

const BreakEven kGroupNorm("group_norm", [](const Setting& setting) -> int64_t {
  if (!setting.has_costly_calls()) return kAlways;
  return setting.training ? 1 << 16 : 1 << 18;
});

const BreakEven kBatchNorm("batch_norm", [](const Setting& setting) -> int64_t {
  if (setting.framework == "oneflow") return setting.device == LIGHTOP_CPU ? 1 << 17 : kAlways;
  // Paddle's predictor folds a stock batch norm into its convolution.
  if (setting.framework == "paddle" && setting.recorded && !setting.training) return kNever;
  return setting.has_costly_calls() ? 1 << 20 : kAlways;
});

}  // namespace
}  // namespace lightop::channel_norm
