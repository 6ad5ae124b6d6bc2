// When the elementwise fusions pay, in elements of their result. benchmarks/optimize_cpu.py checks it.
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

}  // namespace
}  // namespace lightop::elementwise
