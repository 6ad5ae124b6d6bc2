#pragma once

#include "hopper.h"

namespace cute {

namespace TMA {
enum class CacheHintSm90 : uint64_t { EVICT_NORMAL };
}

inline void prefetch_tma_descriptor(const CUtensorMap*) {}

struct SM90_TMA_LOAD {
  template <class... Ints>
  static void copy(const CUtensorMap* map, uint64_t* barrier, uint64_t, char* target, Ints... corner) {
    emulator::copy_box(*map, *reinterpret_cast<emulator::TransactionBarrier*>(barrier), target, {corner...});
  }
};

struct SM90_TMA_LOAD_5D {
  struct PREFETCH {
    static void copy(...) {}
  };
};

// No emulated kernel uses these.
struct SM90_TMA_LOAD_IM2COL_4D {
  static void copy(...);
};
using SM90_BULK_COPY_G2S = SM90_TMA_LOAD_IM2COL_4D;
using SM90_TMA_LOAD_MULTICAST_3D = SM90_TMA_LOAD_IM2COL_4D;

}  // namespace cute
