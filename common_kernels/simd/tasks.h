// Splits a product into tasks for the framework's threads, by its shape alone.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lightop::LIGHTOP_ISA {

// How many tasks some multiply-adds repay. A power of two divides evenly among the usual thread counts.
inline int64_t task_count(double work, int64_t most) {
  constexpr int64_t kMaxTasks = 64;
  constexpr double kMinWork = 1 << 17;
  int64_t count = 1;
  while (2 * count <= std::min(most, kMaxTasks) && 2 * count * kMinWork <= work) count *= 2;
  return count;
}

// Where one of some nearly equal parts begins. Any run of parts is as even as can be, too.
inline int64_t part_begin(int64_t total, int64_t parts, int64_t part) {
  return total / parts * part + static_cast<int64_t>(static_cast<__int128>(total % parts) * part / parts);
}

}  // namespace lightop::LIGHTOP_ISA
