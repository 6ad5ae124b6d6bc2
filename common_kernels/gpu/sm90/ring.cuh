// The stages of shared memory that the copy engine fills and warpgroups empty.
#pragma once

#include "gpu/ptx.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu {

// It begins the block's dynamic shared memory, and may waste kSwizzleBytes on alignment. A stage's barriers flip
// their phase with each turn.
struct StageRing {
  LIGHTOP_DEVICE StageRing(int stages, int stage_bytes)
      : memory(ptx::dynamic_shared_memory()), stages(stages), stage_bytes(stage_bytes) {
    memory += -static_cast<uint32_t>(__cvta_generic_to_shared(memory)) % kSwizzleBytes;
  }

  LIGHTOP_DEVICE char* current() const { return memory + stage * stage_bytes; }
  LIGHTOP_DEVICE char* end() const { return memory + stages * stage_bytes; }
  LIGHTOP_DEVICE void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  char* memory;
  int stages, stage_bytes, stage = 0, phase = 0;
};

}  // namespace lightop::gpu
