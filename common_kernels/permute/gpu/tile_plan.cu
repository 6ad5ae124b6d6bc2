#include <numeric>

#include "permute/gpu/tile_plan.h"

namespace lightop::permute::gpu {
namespace {

// The source's or the target's view of a copy.
struct Side {
  int64_t step(int axis) const { return copy.axes[axis].*steps; }
  int64_t extent(int place) const { return copy.axes[order[place]].extent; }

  // Whether its first `run_axes` axes make runs that begin on words, and end on them along the last of those.
  bool has_word_runs(int run_axes) const {
    const int pack = kWordBytes / copy.element_bytes;
    if (pack < 2 || copy.rank < run_axes || reinterpret_cast<uintptr_t>(data) % kWordBytes != 0) return false;
    bool fits = extent(run_axes - 1) % pack == 0;
    for (int64_t place = 0, run = 1; place < copy.rank; run *= extent(place++)) {
      fits &= place < run_axes ? step(order[place]) == run : step(order[place]) % pack == 0;
    }
    return fits;
  }

  // A tile then holds the whole of the innermost axis, and must still have room for a sector of the other tensor.
  bool can_cross_axes(const Side& other) const {
    constexpr int kLongestInnermost = 512;
    return walk.pack == 1 && other.walk.pack > 1 && other.order[0] != order[0] && extent(0) <= kLongestInnermost &&
           has_word_runs(2);
  }

  const StridedCopy& copy;
  const void* data;
  int64_t CopyAxis::* steps;
  const int* order;  // its axes, the innermost first
  TileWalk& walk;
};

// Pads the step of an axis that a warp crosses after `lanes` along earlier ones, so that they all meet other banks.
// Where that would cost over an eighth, the step is short and the conflicts are few.
int padded_step(int step, int lanes, int bank_bytes) {
  constexpr int kBanks = 32;  // so a wavefront of 64 lanes is served in halves
  if (lanes >= kBanks) return step;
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

// Lays the tile out in shared memory in the order of `home`, and fills in both walks. Returns its bytes.
//
// To keep the other side's lanes in different banks, each element of its packs has a layer to itself. Packs that cross
// axes leave no room for that.
int lay_out(const Side& home, const Side& other, bool crosses_axes) {
  const StridedCopy& copy = home.copy;
  const int bytes = copy.element_bytes, scattered = other.order[0], layers = crosses_axes ? 1 : other.walk.pack;
  int counts[StridedCopy::kMaxAxes], lanes_before[StridedCopy::kMaxAxes], shared_steps[StridedCopy::kMaxAxes];
  for (int place = 0, lanes = 1; place < copy.rank; ++place) {
    const int axis = other.order[place], extent = copy.axes[axis].tile_extent;
    counts[axis] = place == 0 ? extent / layers : extent;
    lanes_before[axis] = lanes;
    lanes *= place == 0 ? extent / other.walk.pack : extent;
  }
  const int run_axes = crosses_axes ? 2 : 1;
  int step = bytes;
  for (int place = 0; place < copy.rank; ++place) {
    const int axis = home.order[place];
    if (place >= run_axes && counts[axis] > 1) {
      step = padded_step(step, lanes_before[axis], std::max(bytes, kWordBytes));
    }
    shared_steps[axis] = step;
    step *= counts[axis];
  }
  other.walk.element_step = crosses_axes ? shared_steps[scattered] : step;

  for (int place = 0; place < copy.rank; ++place) {
    const int axis = home.order[place], pack = place == 0 ? home.walk.pack : 1;
    const int own_layers = axis == scattered ? layers : 1;
    const int count = place < run_axes - 1 ? counts[axis] * counts[home.order[++place]] : counts[axis];
    add_axis(home.walk, own_layers, home.step(axis) * bytes, step);
    add_axis(home.walk, count / pack, home.step(axis) * bytes * own_layers * pack, shared_steps[axis] * pack);
  }
  for (int place = 0; place < copy.rank; ++place) {
    const int axis = other.order[place], pack = place == 0 ? other.walk.pack : 1;
    add_axis(other.walk, copy.axes[axis].tile_extent / pack, other.step(axis) * bytes * pack,
             shared_steps[axis] * (crosses_axes ? pack : 1));
  }
  return step * layers;
}

}  // namespace

TilePlan::TilePlan(StridedCopy copy) : source(copy.source), target(copy.target) {
  int target_order[StridedCopy::kMaxAxes];
  std::iota(target_order, target_order + copy.rank, 0);
  const Side from{copy, source, &CopyAxis::source_step, copy.source_order, read};
  const Side to{copy, target, &CopyAxis::target_step, target_order, write};
  const int bytes = copy.element_bytes, word = kWordBytes / bytes;
  if (from.has_word_runs(1)) read.pack = word;
  // Were both tensors aligned along the same axis, the elements would be wider.
  if (to.has_word_runs(1) && (from.order[0] != 0 || read.pack == 1)) write.pack = word;
  copy.axes[0].tile_extent = write.pack;
  copy.axes[from.order[0]].tile_extent *= read.pack;

  is_in_target_order = to.can_cross_axes(from);
  const Side &home = is_in_target_order ? to : from, &other = is_in_target_order ? from : to;
  const bool crosses_axes = home.can_cross_axes(other);
  if (crosses_axes) {
    copy.axes[home.order[0]].tile_extent = home.extent(0);
    copy.axes[home.order[1]].tile_extent = home.walk.pack = word;
  }
  copy.choose_tile(tile_capacity(bytes, std::min(read.pack, write.pack)));
  shared_bytes = lay_out(home, other, crosses_axes);

  for (int index = 0; index < copy.rank; ++index) {
    const CopyAxis& axis = copy.axes[index];
    if (axis.tiles() == 1) continue;
    axes[rank++] = {Divisor(axis.tiles()), axis.tile_extent, axis.extent - axis.tile_extent, axis.source_step * bytes,
                    axis.target_step * bytes};
  }
  tiles = copy.tiles();
  has_far_offsets = reaches_far(read) || reaches_far(write);
}

}  // namespace lightop::permute::gpu
