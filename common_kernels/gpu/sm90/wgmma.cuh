// Hopper's warpgroup product (wgmma), on plain arrays of registers and on swizzled tiles in shared memory.
//
// It is asynchronous, and the compiler does not know. So a batch goes: pin the registers that it will use, begin_batch,
// issue, commit_batch, and later await_batches and pin them again. Only then may they be read or its stage released.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "gpu/chunk.cuh"
#include "gpu/sm90/support.h"

namespace lightop::gpu::sm90 {

// Which axis of an operand runs along the rows of its tile in shared memory. Only 16-bit floats can be MN-major.
//
//   K-major    a row for each M or N. The next instruction's K is kSliceBytes along the rows.
//   MN-major   a row for each K, in panels of 64 M or N. The next instruction's K is kSliceRowsBytes further down.
enum class Major { kK, kMN };
constexpr int kSliceRowsBytes = 16 * kTileRowBytes;

// Names a tile of rows of kTileRowBytes, as TMA writes it with the 128-byte swizzle.
class Descriptor {
 public:
  // The tile begins at a multiple of kSwizzleBytes. An MN-major one that is wider than 64 has `panel_bytes` from one
  // panel to the next.
  LIGHTOP_DEVICE explicit Descriptor(const char* tile, int panel_bytes = kUnit)
      : low_((static_cast<uint32_t>(__cvta_generic_to_shared(tile)) & kAddressBits) / kUnit | panel_bytes / kUnit
                                                                                                  << 16) {}

  // Moves on by whole groups of 8 rows, or by slices along a row, counted as if nothing were swizzled.
  LIGHTOP_DEVICE Descriptor operator+(int bytes) const {
    Descriptor moved = *this;
    moved.low_ += bytes / kUnit;
    return moved;
  }
  LIGHTOP_DEVICE uint64_t bits() const { return kSwizzle | kGroupStride | low_; }

 private:
  static_assert(kTileRowBytes == 128 && kSwizzleBytes == 8 * kTileRowBytes, "kSwizzle and kGroupStride encode these");
  static constexpr int kUnit = 16;
  static constexpr uint64_t kSwizzle = uint64_t{1} << 62, kGroupStride = uint64_t{kSwizzleBytes / kUnit} << 32;
  static constexpr uint32_t kAddressBits = (1 << 18) - 1;  // a cluster's block number lies above them

  uint32_t low_;
};

// Orders the warpgroup's earlier uses of registers before the products that follow (wgmma.fence).
LIGHTOP_DEVICE void begin_batch() { cute::warpgroup_arrive(); }
LIGHTOP_DEVICE void commit_batch() { cute::warpgroup_commit_batch(); }

template <int kStillInFlight>
LIGHTOP_DEVICE void await_batches() {
  cute::warpgroup_wait<kStillInFlight>();
}

// D[64, kN] += A[64, K] B[kN, K]^T, where K is a slice of kSliceBytes. A warp has 16 rows of D. For each 8 columns, a
// lane has columns 2 * (lane % 4) and the next: first of row lane / 4, and then of the row 8 further on.
template <Dtype kDtype, int kN, Major kMajorA = Major::kK, Major kMajorB = Major::kK>
class Wgmma {
  static constexpr bool kIsInteger = kDtype == LIGHTOP_INT8;
  static_assert(kIsInteger || kDtype == LIGHTOP_FLOAT16 || kDtype == LIGHTOP_BFLOAT16);
  static_assert(kN == 8 || kN == 16 || kN == 32 || kN == 64 || kN == 96 || kN == 128 || kN == 192 || kN == 256,
                "CUTLASS has instructions of these widths");

 public:
  // CUTLASS has integer sums unsigned.
  using Accumulator = std::conditional_t<kIsInteger, uint32_t, float>;
  static constexpr int kM = 64, kAccumulators = kM * kN / kWarpgroupThreads;

  // A is a Descriptor, or a lane's fragment of four words. Unless `adds`, D is overwritten.
  template <class A>
  LIGHTOP_DEVICE static void issue(const A& a, Descriptor b, Accumulator* d, bool adds = true) {
    issue(a, b, d, adds ? Scale::One : Scale::Zero, std::make_index_sequence<kAccumulators>{});
  }

  // These keep the compiler from moving a use of the registers past a fence or a wait. They emit nothing.
  LIGHTOP_DEVICE static void pin(Accumulator* d) {
    unrolled<kAccumulators>([&](int i) { cute::warpgroup_fence_operand(d[i]); });
  }
  LIGHTOP_DEVICE static void pin(uint4& a) {
    cute::warpgroup_fence_operand(a.x), cute::warpgroup_fence_operand(a.y);
    cute::warpgroup_fence_operand(a.z), cute::warpgroup_fence_operand(a.w);
  }

 private:
  using Float = std::conditional_t<kDtype == LIGHTOP_FLOAT16, cute::half_t, cute::bfloat16_t>;
  using Element = std::conditional_t<kIsInteger, int8_t, Float>;
  using Sum = std::conditional_t<kIsInteger, int32_t, float>;
  using Shape = cute::Shape<cute::Int<kM>, cute::Int<kN>, cute::Int<kSliceBytes / sizeof(Element)>>;
  using Scale = cute::SM90::GMMA::ScaleOut;
  template <Major kMajor>
  static constexpr auto kLayout = kMajor == Major::kK ? cute::SM90::GMMA::Major::K : cute::SM90::GMMA::Major::MN;

  template <size_t... kIndices>
  LIGHTOP_DEVICE static void issue(Descriptor a, Descriptor b, Accumulator* d, Scale scale,
                                   std::index_sequence<kIndices...>) {
    using Instruction =
        decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, Sum, Shape, kLayout<kMajorA>, kLayout<kMajorB>>());
    Instruction::fma(a.bits(), b.bits(), d[kIndices]..., scale);
  }

  template <size_t... kIndices>
  LIGHTOP_DEVICE static void issue(const uint4& a, Descriptor b, Accumulator* d, Scale scale,
                                   std::index_sequence<kIndices...>) {
    using Instruction =
        decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, Sum, Shape, kLayout<kMajorA>, kLayout<kMajorB>>());
    Instruction::fma(a.x, a.y, a.z, a.w, b.bits(), d[kIndices]..., scale);
  }
};

}  // namespace lightop::gpu::sm90
