// Hopper's barriers, copy engine and warpgroup products, each at its least convenient: a copy lands at once, and a
// product reads its operands only when it is waited for. So a stage that is released too early gives wrong numbers.
#pragma once

#include <cuda.h>

#include "cuda_language.h"

namespace emulator {

class TransactionBarrier {
 public:
  void init(int arrivals) { phases_ = 0, arrivals_ = pending_ = arrivals, chunks_ = 0; }
  void arrive() { --pending_, settle(); }
  void arrive_and_expect_tx(int bytes) { chunks_ += bytes / 16, arrive(); }
  void count_landed(int bytes) { chunks_ -= bytes / 16, settle(); }
  void wait(uint32_t parity) const {
    while (phases_ % 2 == parity) wait_for_change(phases_);
  }

 private:
  void settle() {
    if (pending_ == 0 && chunks_ == 0) pending_ = arrivals_, ++phases_;
  }

  uint32_t phases_;
  uint32_t arrivals_ : 9, pending_ : 9;
  int32_t chunks_ : 14;  // of 16 bytes
};

void copy_box(const CUtensorMap& map, TransactionBarrier& barrier, char* target, std::array<int, 5> corner);

// One thread's part of one instruction, on 16-bit floats.
struct WarpgroupProduct {
  bool is_bfloat16, is_b_transposed, adds;
  int columns;
  float* sums;
  uint64_t b, a = 0;  // descriptors. Without one, A is in `fragment`
  const uint32_t* fragment = nullptr;
};

void start_product(const WarpgroupProduct& product);
void end_product_batch();
void finish_products(int batches_left);

}  // namespace emulator
