// Memory for the results of inference on the CPU.
//
// Paddle takes each from malloc, which hands large blocks back to the system. Faulting them in again on every run took
// a fifth of MobileNetV2's time. So freed blocks are kept, and the latest, which is the warmest, is used first.
#pragma once

#include <list>
#include <mutex>
#include <new>

#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"

namespace lightop {

class RecycledMemory {
 public:
  static paddle::Tensor empty(const std::vector<int64_t>& shape, phi::DataType dtype) {
    const phi::DenseTensorMeta meta(dtype, common::make_ddim(shape));
    double bytes = phi::SizeOf(dtype);  // cannot overflow
    for (const int64_t extent : shape) bytes *= extent;
    if (bytes <= 0 || bytes > kMostBytesKept) return paddle::empty(shape, dtype, phi::CPUPlace());
    const Block block = instance().take(bytes);
    if (!block.data) return paddle::empty(shape, dtype, phi::CPUPlace());  // for Paddle's own error
    auto give_back = [](phi::Allocation* freed) { instance().keep({freed->ptr(), freed->size()}); };
    const auto memory = std::make_shared<phi::Allocation>(block.data, block.bytes, +give_back, phi::CPUPlace());
    return paddle::Tensor(std::make_shared<phi::DenseTensor>(memory, meta));
  }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  static constexpr size_t kSmallestBlock = 64 << 10, kMostBytesKept = 128 << 20, kMostOversize = 2;
  static constexpr std::align_val_t kAlignment{64};

  // Never destroyed, because tensors may outlive static objects.
  static RecycledMemory& instance() {
    static auto* const memory = new RecycledMemory;
    return *memory;
  }

  Block take(size_t bytes) {
    if (bytes < kSmallestBlock) return {operator new(bytes, kAlignment, std::nothrow), bytes};
    const std::lock_guard lock(mutex_);
    for (auto block = kept_.begin(); block != kept_.end(); ++block) {
      if (block->bytes < bytes || block->bytes > kMostOversize * bytes) continue;
      const Block found = *block;
      kept_.erase(block);
      bytes_kept_ -= found.bytes;
      return found;
    }
    return {operator new(bytes, kAlignment, std::nothrow), bytes};
  }

  void keep(Block block) {
    if (block.bytes < kSmallestBlock) return operator delete(block.data, kAlignment);
    const std::lock_guard lock(mutex_);
    kept_.push_front(block);
    for (bytes_kept_ += block.bytes; bytes_kept_ > kMostBytesKept; kept_.pop_back()) {
      bytes_kept_ -= kept_.back().bytes;
      operator delete(kept_.back().data, kAlignment);
    }
  }

  std::mutex mutex_;  // Paddle frees on a thread of its own
  std::list<Block> kept_;
  size_t bytes_kept_ = 0;
};

}  // namespace lightop
