// Scratch memory for tasks, which each borrows while it runs.
//
// A task takes the first piece that is free. So only as many are touched as there are threads, and they stay in cache.
#pragma once

#include <atomic>

#include "runtime/launch.h"

namespace lightop::conv::LIGHTOP_ISA {

class Scratch {
 public:
  static constexpr int64_t kMostTasks = 32;

  // For up to `tasks` at a time.
  Scratch(Launch& launch, int64_t tasks, int64_t floats)
      : memory_(launch.take<float>(tasks, floats)), floats_(floats) {}

  template <class Body>
  void lend(Body body) {
    int piece = 0;
    for (uint64_t lent = lent_.load();;) {
      piece = __builtin_ctzll(~lent);
      if (lent_.compare_exchange_weak(lent, lent | uint64_t{1} << piece)) break;
    }
    body(memory_ + piece * floats_);
    lent_ &= ~(uint64_t{1} << piece);
  }

 private:
  float* memory_;
  int64_t floats_;
  std::atomic<uint64_t> lent_{0};
};

}  // namespace lightop::conv::LIGHTOP_ISA
