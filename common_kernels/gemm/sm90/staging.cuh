// Where the consumers leave a finished tile for the epilogue's warps, one strip for each.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/sm90/scheduler.cuh"
#include "gpu/shared_memory.cuh"

namespace lightop::gemm::gpu {

// Two consumer warps fill it, and one epilogue warp empties it. That warp first puts the biases of the next tile here,
// so that the consumers add them before rounding, and never wait for global memory.
struct alignas(16) Staging {
  // The padding puts in different banks any 8 consecutive rows, and the 8 that a transposing read takes.
  LIGHTOP_HOST_DEVICE static constexpr int row_offset(int row) { return row * (2 * kStripColumns + 16) + row / 8 * 32; }

  LIGHTOP_DEVICE void init() { full.init(2 * kWarpSize), empty.init(kWarpSize); }

  LIGHTOP_DEVICE void stage_biases(const Plan& plan, const Work& work) {
    const int half = plan.is_paired ? lane_id() / (kStripChunks / 2) : 0;
    const int first = (plan.is_paired ? work.first_column / 2 - half * kStripColumns / 2 : work.first_column);
    const MatrixView& bias = plan.biases[half];
    const int column = first + lane_id() * kChunk;
    const char* source = bias.address(0, column, plan.groups.axis == Groups::kRows ? work.group : 0);
    const auto raw =
        load_some<kChunk>(source, bias.dtype, elements_within<kChunk>(column, plan.columns), bias.column_stride);
    store_whole(reinterpret_cast<char*>(biases + lane_id() * kChunk), LIGHTOP_FLOAT32,
                pack(unpack(raw, bias.dtype), LIGHTOP_FLOAT32));
  }

  LIGHTOP_DEVICE void add_biases(Sums& sums) const {
    unrolled<kTileColumns / 8>([&](int i) {
      const Chunk<2> pair = load_floats<2>(biases + 8 * i + lane_id() % 4 * 2);
      unrolled<4>([&](int j) { sums[4 * i + j] += pair[j % 2]; });
    });
  }

  // By the warp that has the strip's upper or lower 16 rows.
  template <Dtype kDtype>
  LIGHTOP_DEVICE void write(const Sums& sums, int half) {
    char* const row = rows + row_offset(16 * half + lane_id() % 16) + lane_id() / 16 * 16;
    unrolled<kTileColumns / 16>([&](int i) {
      auto pair = [&](int j) { return pack_pair(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1], kDtype); };
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3),
                                    *reinterpret_cast<cute::uint128_t*>(row + 32 * i));
    });
  }

  char rows[kStripRows * (2 * kStripColumns + 16) + 3 * 32];
  float biases[kStripColumns];
  sm90::Barrier full, empty;
};

// gemm/gpu/strip.cuh has its contract.
template <Dtype kDtype>
class StagedStrip : public StripPlace {
 public:
  static constexpr bool kIsFast = true;

  LIGHTOP_DEVICE StagedStrip(const StripPlace& place, const Plan& plan, Staging& staging, int phase)
      : StripPlace(place), plan(plan), staging_(staging), phase_(phase) {}

  LIGHTOP_DEVICE static constexpr Dtype dtype() { return kDtype; }
  LIGHTOP_DEVICE void await() const { staging_.full.wait(phase_); }

  LIGHTOP_DEVICE RawChunk<kChunk> staged(int row, int chunk) const {
    return load_whole<kChunk>(staging_.rows + Staging::row_offset(row) + 16 * chunk, kDtype);
  }

  // The warp takes the strip's `chunk`-th 8 columns. A lane gets column lane / 4, from row 8 * (lane % 4) on.
  LIGHTOP_DEVICE RawChunk<kChunk> staged_down(int chunk) const {
    const char* source = staging_.rows + Staging::row_offset(lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2) + 16 * chunk;
    const uint4 words = ptx::load_matrices_transposed(__cvta_generic_to_shared(source));
    return {{words.x, words.y, words.z, words.w}};
  }

  // Brings this lane's row of the strip's part of a matrix to L2. Its rows are whole chunks.
  LIGHTOP_DEVICE void prefetch(const char* matrix, int64_t row_bytes, int64_t width) const {
    ptx::prefetch_bytes(matrix + (first_row + lane) * row_bytes + 2 * first_column,
                        2 * min(width - first_column, int64_t{kStripColumns}));
  }

  // Predicated, where nvcc would branch round the address's arithmetic.
  LIGHTOP_DEVICE static RawChunk<kChunk> load(const char* address, bool exists, ElementSet elements) {
    RawChunk<kChunk> raw{};
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(raw.words[0]), "+r"(raw.words[1]), "+r"(raw.words[2]), "+r"(raw.words[3])
                 : "l"(address), "r"(int{exists && elements}));
    return raw;
  }
  template <Reuse kReuse>
  LIGHTOP_DEVICE static void store(char* address, bool exists, ElementSet elements, const RawChunk<kChunk>& raw) {
#define LIGHTOP_STORE(policy)                                                                                \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global" policy ".v4.u32 [%4], {%0, %1, %2, %3};}" \
               :                                                                                             \
               : "r"(raw.words[0]), "r"(raw.words[1]), "r"(raw.words[2]), "r"(raw.words[3]), "l"(address),   \
                 "r"(int{exists && elements}))
    if constexpr (kReuse == Reuse::kLate) {
      LIGHTOP_STORE(".cs");
    } else {
      LIGHTOP_STORE("");
    }
#undef LIGHTOP_STORE
  }

  const Plan& plan;

 private:
  Staging& staging_;
  int phase_;
};

}  // namespace lightop::gemm::gpu
