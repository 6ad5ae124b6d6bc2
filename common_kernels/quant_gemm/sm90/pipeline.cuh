// Hands stages from the one thread that has the copy engine fill them to the warps that multiply.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "gpu/sm90/ring.cuh"
#include "quant_gemm/sm80/product.cuh"

namespace lightop::quant_gemm::gpu {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A tile's rows are independent, so those that a box leaves out need not be written at all.
struct RowBox {
  CUtensorMap map;
  int rows;
};

struct OperandMaps {
  CUtensorMap weights, records;
  RowBox wide, narrow;
};

struct StageBarriers {
  static constexpr int kMostStages = 12;

  // By the block's first threads.
  LIGHTOP_DEVICE void init() {
    if (threadIdx.x < kMostStages) filled[threadIdx.x].init(1), emptied[threadIdx.x].init(kTileSlabs);
  }

  Barrier filled[kMostStages], emptied[kMostStages];
};

template <Form kForm, int kRows>
class Pipeline {
  using S = Stage<kForm, kRows>;

 public:
  LIGHTOP_DEVICE Pipeline(const Product& p, const StageRing& ring, StageBarriers& barriers)
      : p_(p), ring_(ring), barriers_(barriers) {}

  LIGHTOP_DEVICE void fill(const OperandMaps& maps, const RowBox& box, const Tile& tile, int step) {
    barriers_.emptied[ring_.stage].wait(ring_.phase ^ 1);
    Barrier& filled = barriers_.filled[ring_.stage];
    filled.arrive_and_expect_tx(S::filled_bytes(p_) - (kRows - box.rows) * row_planes(kForm) * kTileRowBytes);
    auto load = [&](const CUtensorMap& map, int offset, int column, int row) {
      cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&filled),
                                   static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   ring_.current() + offset, column, row);
    };
    if constexpr (kForm == Form::kW8A8) {
      load(maps.weights, S::kWeights, step * kTileRowBytes, p_.weight_row(tile));
    } else {
      // These maps count in words, for a box has at most 256 elements.
      const int slab = p_.weight_row(tile) / kSlabChannels;
      load(maps.weights, S::kWeights, p_.weight_step(step) * (S::kSlabBytes / 4), slab);
      load(maps.records, S::kRecords, p_.record_offset(step) / 4, slab);
    }
    unrolled<row_planes(kForm)>([&](int plane) {
      load(box.map, plane * S::kPlaneBytes, (step * row_planes(kForm) + plane) * kTileRowBytes, tile.first_row);
    });
    ring_.advance();
  }

  struct Filled {
    const char* memory;
    int stage;
  };

  // Waits for the next stage.
  LIGHTOP_DEVICE Filled take() {
    const Filled next{ring_.current(), ring_.stage};
    barriers_.filled[ring_.stage].wait(ring_.phase);
    ring_.advance();
    return next;
  }

  // Once the whole warp has read it.
  LIGHTOP_DEVICE void release(const Filled& spent) const {
    if (lane_id() == 0) barriers_.emptied[spent.stage].arrive();
  }

 private:
  const Product& p_;
  StageRing ring_;
  StageBarriers& barriers_;
};

}  // namespace lightop::quant_gemm::gpu
