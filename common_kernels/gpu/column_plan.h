// How a grid shares out a [batches, rows, width] tensor so that each thread keeps its columns.
//
// The columns of all batches stand side by side. A block takes a slab of them: `lanes` threads wide, a chunk
// to a thread, and `depth` threads deep. If there are too few slabs to fill the GPU, several blocks take turns
// at each one's rows, and each has a "part". A thread can then hold a column's parameters and sums in registers.
#pragma once

#include <optional>

#include "gpu/device.h"
#include "runtime/divisor.h"

namespace lightop::gpu {

constexpr int kColumnThreads = 256;

struct ColumnShape {
  int64_t batches, rows, width;
};

struct ColumnPlan : ColumnShape {
  ColumnPlan() = default;
  // Takes fewer parts than `most_parts` if rows are few.
  ColumnPlan(ColumnShape shape, int chunk_size, int lanes, int64_t most_parts);

  int chunk_size, lanes, depth, parts;
  Divisor slabs, by_width;
  int whole_steps, extra_rows;  // rows divided by parts * depth, and the remainder

  int most_steps() const { return whole_steps + (extra_rows > 0); }
  LIGHTOP_HOST_DEVICE int slab_width() const { return lanes * chunk_size; }
  LIGHTOP_HOST_DEVICE int64_t columns() const { return batches * width; }
  LIGHTOP_HOST_DEVICE int64_t tasks() const { return slabs * parts; }
};

// Aims for `blocks` blocks. The shape must not be empty, and `chunk_size` must divide its width.
ColumnPlan plan_columns(ColumnShape shape, int chunk_size, int64_t blocks, int64_t most_parts = INT32_MAX);

// A plan of one part, whose slabs hold whole groups of `group_width` columns, so that one launch can both reduce
// down them and use the result. Nothing, if such blocks would be too few and too long.
std::optional<ColumnPlan> plan_whole_columns(ColumnShape shape, int chunk_size, int64_t group_width,
                                             const DeviceInfo& device);

}  // namespace lightop::gpu
