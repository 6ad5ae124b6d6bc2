// When a model's own cross-entropy is worth replacing, in logits.
#include "runtime/teller.h"

namespace lightop::cross_entropy {
namespace {

// A classifier's few logits take less time than the step's checks.
const BreakEven kCrossEntropy("cross_entropy", [](const Setting&) -> int64_t { return 1 << 14; });

}  // namespace
}  // namespace lightop::cross_entropy
