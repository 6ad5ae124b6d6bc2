// The two warpgroups that multiply. Each has 64 rows of a tile, in registers.
#pragma once

#include "gemm/sm90/handover.cuh"
#include "gemm/sm90/staging.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace lightop::gemm::gpu {

template <Dtype kDtype, bool kIsPlain>
class Consumer {
 public:
  LIGHTOP_DEVICE Consumer(const Plan& plan, const LaunchExtras& extras, int cluster_size, Pipeline& pipeline, int warp)
      : plan_(plan), extras_(extras), pipeline_(pipeline), cluster_size_(cluster_size), warp_(warp) {}

  LIGHTOP_DEVICE void run(WorkQueue queue, Staging& staging) {
    for (int phase = 0;;) {
      const Work work = queue.pop();
      if (work.steps == Work::kEnd) return;
      const bool has_rows = work.rows > warp_ / kWarpgroupWarps * kPanel;
      Sums sums = {};
      if (has_rows && work.steps > 0) {
        multiply(work, sums);
      } else {
#pragma unroll 1
        for (int step = 0; step < work.steps; ++step) pipeline_.release_in_cluster(pipeline_.wait(), cluster_size_);
      }
      if (work.pieces == Work::kGives) {
        Handover(extras_, cluster_size_, work.first_piece).give(warp_, work.panels, sums);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < work.pieces; ++i) {
        Handover(extras_, cluster_size_, work.first_piece + i).take(warp_, work.panels, pipeline_, sums);
      }

      staging.empty.wait(phase);
      if (has_rows) finish(work, staging, sums);
      arrive_with_warp(staging.full);
      phase ^= 1;
    }
  }

 private:
  using Major = sm90::Major;

  LIGHTOP_DEVICE void multiply(const Work& work, Sums& sums) {
    if (kIsPlain && plan_.a_is_mn_major) {
      if constexpr (kIsPlain)
        plan_.b_is_mn_major ? multiply<Major::kMN, Major::kMN>(work, sums)
                            : multiply<Major::kMN, Major::kK>(work, sums);
    } else {
      plan_.b_is_mn_major ? multiply<Major::kK, Major::kMN>(work, sums) : multiply<Major::kK, Major::kK>(work, sums);
    }
  }

  // Four panels take two instructions, since ptxas refuses one of 256 columns in a block of this many threads.
  template <Major kA, Major kB>
  LIGHTOP_DEVICE void multiply(const Work& work, Sums& sums) {
    using Half = sm90::Wgmma<kDtype, 2 * kPanel, kA, kB>;
    if (work.panels == 2) return multiply_steps<Half, 1, kA, kB>(work.steps, sums);
    if constexpr (kIsPlain) {
      if (work.panels == 3) {
        // If instructions of two widths share registers, ptxas makes each wait for the last. Adding zero parts them.
        using Narrow = sm90::Wgmma<kDtype, 3 * kPanel, kA, kB>;
        float own[Narrow::kAccumulators] = {};
        multiply_steps<Narrow, 1, kA, kB>(work.steps, own);
        return unrolled<Narrow::kAccumulators>([&](int i) { sums[i] = own[i] + 0.f; });
      }
    }
    multiply_steps<Half, 2, kA, kB>(work.steps, sums);
  }

  // A warpgroup waits for each step, while the other keeps the tensor cores busy. That frees a stage a whole step
  // sooner than keeping one in flight would, which is worth a tenth with so few stages.
  template <class Mma, int kParts, Major kA, Major kB>
  LIGHTOP_DEVICE void multiply_steps(int steps, float* sums) {
    constexpr int kSliceA = kA == Major::kK ? kSliceBytes : sm90::kSliceRowsBytes;
    constexpr int kSliceB = kB == Major::kK ? kSliceBytes : sm90::kSliceRowsBytes;
    auto pin = [&] { unrolled<kParts>([&](int part) { Mma::pin(sums + part * Mma::kAccumulators); }); };
    pin();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const sm90::FullStage stage = pipeline_.wait();
      const sm90::Descriptor panels(stage.memory, kPanelBytes);
      const sm90::Descriptor a = panels + (kStageA + warp_ / kWarpgroupWarps * kPanelBytes), b = panels + kStageB;
      sm90::begin_batch();
      unrolled<kTileRowBytes / kSliceBytes>([&](int i) {
        unrolled<kParts>([&](int part) {
          Mma::issue(a + i * kSliceA, b + (part * 2 * kPanelBytes + i * kSliceB), sums + part * Mma::kAccumulators);
        });
      });
      sm90::commit_batch();
      sm90::await_batches<0>();
      pipeline_.release_in_cluster(stage, cluster_size_);
    }
    pin();
  }

  LIGHTOP_DEVICE void finish(const Work& work, Staging& staging, Sums& sums) const {
    constexpr Dtype kOther = kDtype == LIGHTOP_FLOAT16 ? LIGHTOP_BFLOAT16 : LIGHTOP_FLOAT16;
    if (plan_.biases[0]) staging.add_biases(sums);
    if (!kIsPlain || plan_.result.dtype == kDtype) {
      staging.write<kDtype>(sums, warp_ % 2);
    } else if (plan_.result.dtype == kOther) {
      staging.write<kOther>(sums, warp_ % 2);
    } else {
      store_floats(work, sums);
    }
  }

  // A float32 tile would not fit in the staging. Four lanes' pairs fill a sector, and so do eight lanes' down a column.
  // Accumulating needs no load: an element has one adder, so the order is fixed even with a reduction in memory.
  LIGHTOP_DEVICE void store_floats(const Work& work, const Sums& sums) const {
    const MatrixView& result = plan_.result;
    const int row = 16 * warp_ + lane_id() / 4, column = work.first_column + lane_id() % 4 * 2;
    const int group = plan_.groups.axis == Groups::kDepth ? work.group : 0;
    const bool has_pairs = result.column_stride == 1 && is_aligned(result.data, 8) &&
                           (result.row_stride | result.group_stride | result.columns) % 2 == 0;
    unrolled<2>([&](int half) {
      const int columns = row + 8 * half < work.rows
                              ? min(plan_.columns - work.first_column, work.panels * kPanel) - lane_id() % 4 * 2
                              : 0;
      float* target = reinterpret_cast<float*>(result.address(work.first_row + row + 8 * half, column, group));
      auto for_each_pair = [&](auto put) {
        unrolled<kTileColumns / 8>([&](int i) {
          if (8 * i < columns) put(8 * i, sums[4 * i + 2 * half], sums[4 * i + 2 * half + 1]);
        });
      };
      if (has_pairs && plan_.accumulates) {
        for_each_pair([&](int at, float x, float y) {
          asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target + at), "f"(x), "f"(y) : "memory");
        });
      } else if (has_pairs) {
        for_each_pair([&](int at, float x, float y) { *reinterpret_cast<float2*>(target + at) = {x, y}; });
      } else {
        auto put = [&](float* element, float value) {
          plan_.accumulates ? void(atomicAdd(element, value)) : void(*element = value);
        };
        for_each_pair([&](int at, float x, float y) {
          put(target, x);
          if (at + 1 < columns) put(target + result.column_stride, y);
          target += 8 * result.column_stride;
        });
      }
    });
  }

  const Plan& plan_;
  const LaunchExtras& extras_;
  Pipeline& pipeline_;
  int cluster_size_, warp_;
};

}  // namespace lightop::gemm::gpu
