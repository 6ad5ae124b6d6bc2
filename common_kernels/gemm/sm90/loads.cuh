// Fills the ring: by TMA, and for an operand that is gathered by cp.async.
#pragma once

#include "gemm/sm90/handover.cuh"
#include "gemm/sm90/scheduler.cuh"
#include "gpu/ptx.cuh"

namespace lightop::gemm::gpu {

// The whole warp works out the coordinates, which keeps them in the uniform registers that TMA takes. Each block of a
// cluster loads every other panel of B, for both.
LIGHTOP_DEVICE void load_panels(const Plan& plan, const TermMaps* maps, const Work& work, int cluster_size,
                                Pipeline& pipeline) {
  const int a_panels = plan.groups.gathers ? 0 : ceil_div(max(work.rows, 0), kPanel);
  const int b_group = plan.groups.axis == Groups::kRows ? work.group : 0, own = cluster_size == 1 ? 0 : blockIdx.x % 2;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step) {
    int depth = work.first_depth + step * kPanel, window = 0;
    int term = 0, skipped_steps = 0;
    unrolled<Product::kMostTerms - 1>([&](int i) {
      if (depth / kPanel >= plan.later_terms[i]) term = i + 1, skipped_steps = plan.later_terms[i];
    });
    depth -= skipped_steps * kPanel;
    if (plan.groups.axis == Groups::kDepth) {  // see panel_map
      window = min(depth + kPanel, work.end_depth);
      depth += kPanel - window;
    }
    const auto stage = pipeline.join();
    auto load_b = [&](int panel, auto load) {
      const int n = plan.is_paired ? work.first_column / 2 + panel % 2 * kPanel : work.first_column + panel * kPanel;
      const int x = plan.b_is_mn_major ? n : depth, y = plan.b_is_mn_major ? depth : n;
      if (panel < work.panels)
        load(kStageB + panel * kPanelBytes, maps[plan.is_paired ? panel / 2 : term].b, x, y, window + b_group);
    };
    if (cute::elect_one_sync()) {
      stage.announce((work.panels + a_panels) * kPanelBytes);
      if (cluster_size == 1) {
        unrolled<kMostPanels>([&](int i) { load_b(i, [&](const auto&... where) { stage.load(where...); }); });
      } else {
        unrolled<kMostPanels / 2>(
            [&](int i) { load_b(2 * i + own, [&](const auto&... where) { stage.multicast(2, where...); }); });
      }
      unrolled<2>([&](int panel) {
        const int m = work.first_row + panel * kPanel;
        const int x = plan.a_is_mn_major ? m : depth, y = plan.a_is_mn_major ? depth : m;
        if (panel < a_panels) stage.load(kStageA + panel * kPanelBytes, maps[term].a, x, y, window);
      });
    }
    __syncwarp();
  }
}

LIGHTOP_DEVICE void load_tiles(const Plan& plan, const TermMaps* maps, const LaunchExtras& extras, int cluster_size,
                               WorkQueue queue, Pipeline& pipeline) {
  for (Work work = queue.pop(); work.steps != Work::kEnd; work = queue.pop()) {
    load_panels(plan, maps, work, cluster_size, pipeline);
#pragma unroll 1
    for (int i = 0; i < work.pieces; ++i)
      Handover(extras, cluster_size, work.first_piece + i).load(work.panels, pipeline);
  }
  if (cluster_size > 1) pipeline.drain();
}

// From a row of a matrix, or zeros unless the chunk exists. It is two instructions, where a copy of a variable size and
// nvcc's arithmetic would be seven, and a warp could then not keep up.
LIGHTOP_DEVICE void copy_chunk(uint32_t target, const char* first, int row, uint32_t row_bytes, bool exists) {
  asm volatile(
      "{.reg .u64 source; .reg .pred is_absent;\n"
      "mad.wide.u32 source, %2, %3, %1;\n"
      "setp.eq.u32 is_absent, %4, 0;\n"
      "cp.async.cg.shared.global [%0], [source], 16, is_absent;}" ::"r"(target),
      "l"(first), "r"(row), "r"(row_bytes), "r"(int{exists})
      : "memory");
}

// TMA cannot gather, so a warp copies each panel of A, swizzled as TMA would. Eight lanes take each row. Gathered rows
// stay while the columns move on; a gathered depth takes new rows at each step. Either way a lane knows its rows before
// the stage is free. Past a group's end it reads that group's last row again: such rows are not stored, and such a
// depth meets zeros in B.
LIGHTOP_DEVICE void gather_tiles(const Plan& plan, int panel, WorkQueue queue, Pipeline& pipeline) {
  constexpr int kRowsAtOnce = 4, kCopies = kPanel / kRowsAtOnce;
  const bool by_rows = plan.groups.axis == Groups::kRows;
  const int chunk = lane_id() % 8, own_row = lane_id() / 8;
  const uint32_t row_bytes = 2 * plan.gathered.row_stride;
  const int width = plan.gathered.columns;
  for (;;) {
    int sources[kCopies];
    const Work work = queue.pop([&](const int* first) {
      unrolled<kCopies>([&](int i) { sources[i] = first[(by_rows ? panel * kPanel : 0) + i * kRowsAtOnce + own_row]; });
    });
    if (work.steps == Work::kEnd) return;
    int column = (by_rows ? 0 : work.first_row + panel * kPanel) + chunk * kChunk;
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) {
      int next[2];
      unrolled<2>([&](int i) {
        const int position = work.first_depth + (step + 1) * kPanel + i * kWarpSize + lane_id();
        next[i] = by_rows ? 0 : plan.groups.sources[min(position, work.end_depth - 1)];
      });
      const bool exists = column < width;
      const char* const first = plan.gathered.data + (exists ? 2 * int64_t{column} : 0);
      const auto stage = pipeline.join();
      if (work.rows > panel * kPanel) {
        const uint32_t target = stage.shared_address(kStageA + panel * kPanelBytes + own_row * kTileRowBytes);
        unrolled<kCopies>([&](int i) {
          const int row = i * kRowsAtOnce;
          copy_chunk(target + row * kTileRowBytes + (chunk ^ (row % 8 + own_row)) * 16, first, sources[i], row_bytes,
                     exists);
        });
      }
      stage.arrive_after_copies();
      if (by_rows) {
        column += kPanel;
      } else {
        unrolled<kCopies>([&](int i) {
          sources[i] = __shfl_sync(kWholeWarp, next[i * kRowsAtOnce / kWarpSize], i * kRowsAtOnce + own_row);
        });
      }
    }
  }
}

}  // namespace lightop::gemm::gpu
