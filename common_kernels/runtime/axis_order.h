// An order of up to 16 axes in one integer, because every framework can store that as an attribute.
#pragma once

#include <cstdint>

namespace lightop {

// Which of the original axes comes at `place`. Each takes four bits, the first the lowest.
constexpr int axis_at(int64_t order, int place) { return static_cast<uint64_t>(order) >> 4 * place & 15; }

}  // namespace lightop
