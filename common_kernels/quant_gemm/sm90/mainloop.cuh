// A warpgroup's loops over the steps of one tile, of whose kRows rows it multiplies the first kWidth.
//
// Every other instruction costs the tensor cores most of a cycle, whichever warpgroup issues it, so the wider the
// tile the better, and expanding the next step ahead gains nothing. Nor is it safe: past a branch, ptxas reuses the
// registers of weights that are still in flight, or serialises the instructions.
#pragma once

#include "gpu/sm90/mainloop.cuh"
#include "gpu/sm90/roles.cuh"
#include "quant_gemm/sm80/nibbles.cuh"
#include "quant_gemm/sm90/fp8_wgmma.cuh"

namespace lightop::quant_gemm::gpu {

using Pipeline = sm90::Pipeline<12, kTileSlabs>;
using PingPong = sm90::PingPong<kTurnBarriers>;

// Where two warpgroups have a multiprocessor to themselves, and would both wait for their sums at once.
LIGHTOP_HOST_DEVICE constexpr bool takes_turns(Form form, int rows) { return row_planes(form) == 2 && rows >= 64; }

// Groups shorter than a step have a kernel of their own where they overlap, for that loop leaves no registers over.
LIGHTOP_HOST_DEVICE constexpr bool overlaps_groups(Form form, int rows) {
  return has_nibbles(form) && scales_groups(form) && rows >= 64 && rows <= 128;
}

template <Form kForm, int kRows, int kWidth, bool kOverlaps>
class Mainloop {
  using S = Stage<kForm, kRows>;
  // Sums that are scaled group by group need registers beside the totals, so the widest tile takes two passes.
  static constexpr int kPassRows =
      scales_groups(kForm) && !rounds_weights(kForm, kRows) ? std::min(kWidth, 128) : kWidth;
  using Mma = std::conditional_t<kForm == Form::kFp8, Fp8Wgmma<kPassRows>, sm90::Wgmma<row_dtype(kForm), kPassRows>>;
  using Weights = Nibbles<kForm, kRows>;
  static_assert(kWidth <= kRows && kWidth % kPassRows == 0);
  static_assert(std::is_same_v<Sum<kForm>, typename Mma::Accumulator>);
  static_assert(kWarpgroupWarps * kSlabChannels == Mma::kM, "a warp multiplies one slab");

 public:
  LIGHTOP_DEVICE Mainloop(const Product& p, Pipeline& pipeline, int warp, int steps)
      : p_(p), pipeline_(pipeline), warp_(warp), steps_(steps) {}

  // The totals begin as zeros.
  LIGHTOP_DEVICE void multiply(Total<kForm>* totals) {
    if constexpr (!has_records(kForm)) {
      sm90::multiply_stages<Mma, S::kWeights, 0>(pipeline_, steps_, warp_, totals);
    } else if constexpr (kForm == Form::kFp8) {
      multiply_fp8(totals);
    } else if constexpr (kForm == Form::kW4A8) {
      multiply_nibbles(totals);
    } else if constexpr (rounds_weights(kForm, kRows)) {
      p_.step_groups == 1   ? multiply_scaled_weights<1>(totals)
      : p_.step_groups == 2 ? multiply_scaled_weights<2>(totals)
                            : multiply_scaled_weights<4>(totals);
    } else if constexpr (kOverlaps) {
      p_.step_groups == 2 ? multiply_short_groups<2>(totals) : multiply_short_groups<4>(totals);
    } else if (overlaps_groups(kForm, kRows) || p_.step_groups == 1) {
      multiply_groups<1>(totals);
    } else if (p_.step_groups == 2) {
      multiply_groups<2>(totals);
    } else {
      multiply_groups<4>(totals);
    }
  }

 private:
  LIGHTOP_DEVICE void multiply_fp8(float* totals) {
    constexpr int kPasses = kWidth / kPassRows;
    const Records<kForm, kRows> records(p_, warp_);
    float sums[kPassRows / 2];
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const sm90::FullStage stage = pipeline_.wait();
      const auto group = records.load_group(stage.memory, 0);
      const sm90::Descriptor tiles(stage.memory);
      const auto weights = tiles + (S::kWeights + warp_ / kWarpgroupWarps * Mma::kM * kTileRowBytes);
      unrolled<kPasses>([&](int pass) {
        const auto rows = tiles + pass * kPassRows * kTileRowBytes;
        Mma::pin(sums);
        sm90::begin_batch();
        unrolled<S::kSlices>(
            [&](int i) { Mma::issue(weights + i * kSliceBytes, rows + i * kSliceBytes, sums, i > 0); });
        sm90::commit_batch();
        sm90::await_batches<0>();
        Mma::pin(sums);
        if (pass + 1 == kPasses) pipeline_.release(stage);
        records.add_scaled(group, sums, totals + pass * kPassRows / 2);
      });
    }
  }

  LIGHTOP_DEVICE void multiply_nibbles(uint32_t* sums) {
    const Weights nibbles(p_, warp_);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const sm90::FullStage stage = pipeline_.wait();
      const auto words = nibbles.load_step(stage.memory);
      const auto group = nibbles.load_group(stage.memory, 0);
      uint4 weights[S::kSlices];
      auto expand = [&](int i) { weights[i] = nibbles.operand(words, group, i); };
      add_slices(sm90::Descriptor(stage.memory), 0, weights, expand, true, sums);
      pipeline_.release(stage);
    }
  }

  template <int kGroups>
  LIGHTOP_DEVICE void multiply_scaled_weights(float* totals) {
    constexpr int kPlaneSlices = S::kSlices / 2;
    const Weights nibbles(p_, warp_);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const sm90::FullStage first = pipeline_.wait();
      const auto words = nibbles.load_step(first.memory);
      typename Weights::Group groups[kGroups];
      unrolled<kGroups>([&](int index) { groups[index] = nibbles.load_group(first.memory, index); });
      unrolled<2>([&](int plane) {
        const sm90::FullStage stage = plane == 0 ? first : pipeline_.wait();
        uint4 weights[kPlaneSlices];
        auto expand = [&](int i) {
          const int slice = plane * kPlaneSlices + i;
          weights[i] = nibbles.scaled_operand(words, groups[slice * kGroups / S::kSlices], slice);
        };
        add_slices(sm90::Descriptor(stage.memory), 0, weights, expand, true, totals);
        pipeline_.release(stage);
      });
    }
  }

  template <int kGroups>
  LIGHTOP_DEVICE void multiply_groups(float* totals) {
    constexpr int kSlices = S::kSlices / kGroups, kPasses = kWidth / kPassRows;
    const Weights nibbles(p_, warp_);
    Sum<kForm> sums[kPassRows / 2];
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const sm90::FullStage stage = pipeline_.wait();
      const auto words = nibbles.load_step(stage.memory);
      unrolled<kGroups>([&](int index) {
        const auto group = nibbles.load_group(stage.memory, index);
        uint4 weights[kSlices];
        auto expand = [&](int i) { weights[i] = nibbles.operand(words, group, index * kSlices + i); };
        unrolled<kPasses>([&](int pass) {
          const auto rows = sm90::Descriptor(stage.memory) + pass * kPassRows * kTileRowBytes;
          add_slices(rows, index * kSlices, weights, [&](int i) { pass == 0 ? expand(i) : void(); }, false, sums);
          if (index + 1 == kGroups && pass + 1 == kPasses) pipeline_.release(stage);
          nibbles.add_scaled(group, sums, totals + pass * kPassRows / 2);
        });
      });
    }
  }

  template <int kGroups>
  LIGHTOP_DEVICE void multiply_short_groups(float* totals) {
    constexpr Dtype kDtype = row_dtype(kForm);
    if constexpr (!overlaps_groups(kForm, kWidth)) {
      multiply_groups<kGroups>(totals);  // a narrow band is bound by memory
    } else {
      // Reading records of any form would take a fifth of this loop's instructions, so the usual forms are built in.
      if constexpr (kGroups == 4 && kWidth == 128 && kDtype != LIGHTOP_INT8) {
        if (p_.scale_dtype == kDtype) {
          return p_.has_zero_points ? overlap_groups<kGroups>(FixedRecords<kDtype, true>{}, totals)
                                    : overlap_groups<kGroups>(FixedRecords<kDtype, false>{}, totals);
        }
      }
      overlap_groups<kGroups>(p_, totals);
    }
  }

  // A short group is over before the other warpgroup has scaled its own, so turns would leave the tensor cores idle.
  // Instead each group is issued, into a second set of sums, before the last is scaled.
  template <int kGroups, class Layout>
  LIGHTOP_DEVICE void overlap_groups(const Layout& layout, float* totals) {
    constexpr int kSlices = S::kSlices / kGroups;
    const Weights nibbles(p_, warp_);
    Sum<kForm> sums[2][kWidth / 2];
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const sm90::FullStage stage = pipeline_.wait();
      const auto words = nibbles.load_step(stage.memory);
      const sm90::Descriptor rows(stage.memory);
      typename Weights::Group groups[kGroups];
      uint4 weights[kGroups][kSlices];
      unrolled<kGroups>([&](int index) { groups[index] = nibbles.load_group(layout, stage.memory, index); });
      auto scale = [&](int index) {
        Mma::pin(sums[index % 2]);
        unrolled<kSlices>([&](int i) { Mma::pin(weights[index][i]); });
        nibbles.add_scaled(groups[index], sums[index % 2], totals);
      };
      unrolled<kGroups>([&](int index) {
        unrolled<kSlices>([&](int i) {
          weights[index][i] = nibbles.operand(words, groups[index], index * kSlices + i);
          Mma::pin(weights[index][i]);
        });
        Mma::pin(sums[index % 2]);
        sm90::begin_batch();
        unrolled<kSlices>([&](int i) {
          Mma::issue(weights[index][i], rows + S::slice_offset(index * kSlices + i), sums[index % 2], i > 0);
        });
        sm90::commit_batch();
        if (index > 0) sm90::await_batches<1>(), scale(index - 1);
      });
      sm90::await_batches<0>();
      pipeline_.release(stage);
      scale(kGroups - 1);
    }
  }

  // Multiplies some slices from `first` on, and waits for them. Each is issued as soon as `expand` has made its
  // weights, but a turn is taken only when all are ready.
  template <int kCount, class Expand>
  LIGHTOP_DEVICE void add_slices(sm90::Descriptor rows, int first, uint4 (&weights)[kCount], Expand expand, bool adds,
                                 Sum<kForm>* sums) const {
    constexpr bool kTakesTurns = takes_turns(kForm, kWidth);
    auto prepare = [&](int i) { expand(i), Mma::pin(weights[i]); };
    if (kTakesTurns) unrolled<kCount>(prepare), PingPong(warp_).await_turn();
    Mma::pin(sums);
    unrolled<kCount>([&](int i) {
      if (!kTakesTurns) prepare(i);
      if (!kTakesTurns || i == 0) sm90::begin_batch();
      Mma::issue(weights[i], rows + S::slice_offset(first + i), sums, adds || i > 0);
    });
    sm90::commit_batch();
    if (kTakesTurns) PingPong(warp_).pass_turn();
    sm90::await_batches<0>();
    Mma::pin(sums);
  }

  const Product& p_;
  Pipeline& pipeline_;
  int warp_, steps_;
};

}  // namespace lightop::quant_gemm::gpu
