// When the permutation pays as a step of an eager einsum on Paddle.
#include "runtime/teller.h"

namespace lightop::permute {
namespace {

// In elements. Below it, the kernel saves less time than a custom op takes to start. On the CPU its rival is Paddle's
// dense transpose, which takes no 16-bit floats, and elsewhere a copy of a strided view.
const BreakEven kCopy("permute",
                      [](const Setting& setting) -> int64_t { return setting.has_costly_calls() ? 1 << 17 : 1 << 15; });

// That transpose is at its best where the last axis stays, and has at least this many elements.
const BreakEven kLongRow("permute_long_row",
                         [](const Setting& setting) -> int64_t { return setting.has_costly_calls() ? 16 : kNever; });
// So such a copy has a break-even of its own.
const BreakEven kCopyOfLongRows("permute_of_long_rows", [](const Setting&) -> int64_t { return 1 << 20; });

// Running a plan step by step instead of Paddle's einsum kernel, in elements that it spares copying: more than Paddle
// copies in the time it takes to start a step.
const BreakEven kSteps("einsum_steps", [](const Setting&) -> int64_t { return (1 << 13) + 1; });

}  // namespace
}  // namespace lightop::permute
