#include "gpu/warp.cuh"
#include "permute/tile_plan.h"

namespace lightop::gpu {
namespace {

// For the tensor that has these `steps` and this innermost axis.
int pack_of(const StridedCopy& copy, const void* data, int64_t CopyAxis::* steps, int innermost) {
  const int pack = std::max(kWordBytes / copy.element_bytes, 1);
  bool fits = reinterpret_cast<uintptr_t>(data) % kWordBytes == 0;
  for (int index = 0; index < copy.rank; ++index) {
    const CopyAxis& axis = copy.axes[index];
    fits &= index == innermost ? axis.*steps == 1 && axis.extent % pack == 0 : axis.*steps % pack == 0;
  }
  return fits ? pack : 1;
}

// Pads the step of an axis that a warp crosses after `lanes` along earlier ones, so that they all meet other banks.
// Where that would cost over an eighth, the step is short and the conflicts are few.
int padded_step(int step, int lanes, int bank_bytes) {
  if (lanes >= kWarpSize) return step;
  const int period = 2 * next_power_of_two(lanes) * bank_bytes;
  const int padding = (lanes * bank_bytes - step) & (period - 1);
  return 8 * padding <= step ? step + padding : step;
}

void add_axis(TileWalk& walk, int count, int64_t step, int shared_step) {
  if (count == 1) return;
  walk.axes[walk.rank++] = {static_cast<uint32_t>(count), UINT32_MAX / count + 1, shared_step, step};
  walk.packs *= count;
}

bool reaches_far(const TileWalk& walk) {
  int64_t reach = 0;
  for (int axis = 0; axis < walk.rank; ++axis) {
    if (walk.axes[axis].step < 0) return true;
    reach += (walk.axes[axis].count - 1) * walk.axes[axis].step;
  }
  return reach > UINT32_MAX;
}

}  // namespace

TilePlan::TilePlan(StridedCopy copy) : source(copy.source), target(copy.target) {
  const int bytes = copy.element_bytes, read_first = copy.source_order[0];
  // Were both tensors aligned along the same axis, the elements would be wider.
  read.pack = pack_of(copy, source, &CopyAxis::source_step, read_first);
  write.pack = read_first == 0 && read.pack > 1 ? 1 : pack_of(copy, target, &CopyAxis::target_step, 0);
  copy.axes[0].tile_extent = write.pack;
  copy.axes[read_first].tile_extent *= read.pack;
  copy.choose_tile(tile_capacity(bytes, std::min(read.pack, write.pack)));

  // Shared memory is in the source's order, but has a layer for each element of a written pack.
  int counts[StridedCopy::kMaxAxes], lanes_before[StridedCopy::kMaxAxes], shared_steps[StridedCopy::kMaxAxes];
  for (int axis = 0, lanes = 1; axis < copy.rank; lanes *= counts[axis++]) {
    counts[axis] = copy.axes[axis].tile_extent / (axis == 0 ? write.pack : 1);
    lanes_before[axis] = lanes;
  }
  int step = bytes;
  for (int place = 0; place < copy.rank; ++place) {
    const int axis = copy.source_order[place];
    if (place > 0 && counts[axis] > 1) step = padded_step(step, lanes_before[axis], std::max(bytes, kWordBytes));
    shared_steps[axis] = step;
    step *= counts[axis];
  }
  written_element_step = step;
  shared_bytes = step * write.pack;

  for (int place = 0; place < copy.rank; ++place) {
    const int axis = copy.source_order[place], read_pack = place == 0 ? read.pack : 1;
    const int layers = axis == 0 ? write.pack : 1;
    const int64_t source_step = copy.axes[axis].source_step * bytes;
    add_axis(read, layers, source_step, written_element_step);
    add_axis(read, counts[axis] / read_pack, source_step * layers * read_pack, shared_steps[axis] * read_pack);
  }
  for (int index = 0; index < copy.rank; ++index) {
    const CopyAxis& axis = copy.axes[index];
    add_axis(write, counts[index], (index == 0 ? write.pack : axis.target_step) * bytes, shared_steps[index]);
    if (axis.tiles() == 1) continue;
    axes[rank++] = {Divisor(axis.tiles()), axis.tile_extent, axis.extent - axis.tile_extent, axis.source_step * bytes,
                    axis.target_step * bytes};
  }
  tiles = copy.tiles();
  has_far_offsets = reaches_far(read) || reaches_far(write);
}

}  // namespace lightop::gpu
