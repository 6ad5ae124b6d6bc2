// When the elementwise fusions pay, in elements of their result. `benchmarks/run.py blocks` checks it.
#include "runtime/teller.h"

namespace lightop::elementwise {
namespace {

// With its residual, and any norm of their sum.
const BreakEven kDropout("dropout", [](const Setting& setting) -> int64_t {
  if (!setting.has_costly_calls()) return kAlways;
  return setting.training ? 1 << 15 : kNever;
});

// With the bias of the product before it.
const BreakEven kGelu("gelu", [](const Setting& setting) -> int64_t {
  if (!setting.has_costly_calls()) return kAlways;
  return setting.training ? 1 << 18 : kNever;
});

// GELU or Mish with nothing to take in. They gain where the framework's wait on arithmetic instead of memory.
const BreakEven kLoneActivation("lone_activation", [](const Setting& setting) -> int64_t {
  if (setting.device != LIGHTOP_CPU) return setting.dtype == LIGHTOP_FLOAT32 ? kNever : 1 << 23;
  if (!setting.has_costly_calls()) return kAlways;
  return setting.training ? 1 << 18 : kNever;
});

// SiLU or GLU with nothing to take in. Only PyTorch's on the CPU in float32 are known to be slower. A tensor of a few
// thousand elements loses 2 microseconds at most.
const BreakEven kLoneSigmoid("lone_sigmoid", [](const Setting& setting) -> int64_t {
  const bool gains = setting.framework == "torch" && setting.device == LIGHTOP_CPU && setting.dtype == LIGHTOP_FLOAT32;
  return gains ? kAlways : kNever;
});

}  // namespace
}  // namespace lightop::elementwise
