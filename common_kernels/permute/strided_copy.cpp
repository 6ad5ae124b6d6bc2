#include "permute/strided_copy.h"

#include <cmath>
#include <numeric>

#include "runtime/axis_order.h"

namespace lightop::permute {
namespace {

constexpr int kSectorBytes = 32;

// The extent, at most `limit`, of the fewest and most even tiles that keep to whole granules where the axis does.
int even_tile_extent(int64_t extent, int limit, int granule) {
  while (granule > limit || extent % granule != 0) granule /= 2;
  const int64_t tiles = ceil_div(extent, limit / granule * granule);
  return round_up(ceil_div(extent, tiles), granule);
}

}  // namespace

StridedCopy::StridedCopy(const PermuteArgs& args) {
  int source_axes[LIGHTOP_MAX_RANK];
  for (int place = 0; place < args.y.rank(); ++place) source_axes[place] = axis_at(args.order, place);
  describe(args.x, args.y, source_axes);
}

StridedCopy::StridedCopy(const PermuteBackwardArgs& args) {
  int source_axes[LIGHTOP_MAX_RANK];
  for (int place = 0; place < args.grad_y.rank(); ++place) source_axes[axis_at(args.order, place)] = place;
  describe(args.grad_y, args.grad_x, source_axes);
}

void StridedCopy::describe(const Tensor& from, const Tensor& to, const int* source_axes) {
  source = from.data();
  target = to.data();
  const int bytes = dtype_bytes(from.dtype());
  append(bytes, 1);
  for (int axis = to.rank() - 1; axis >= 0; --axis) append(to.size(axis), from.stride(source_axes[axis]) * bytes);
  widen_elements();
  if (rank == 0) axes[rank++] = {1, 1, 1};

  // An axis that is broadcast makes no run, so it goes last.
  auto distance = [&](int axis) { return static_cast<uint64_t>(std::abs(axes[axis].source_step)) - 1; };
  std::iota(source_order, source_order + kMaxAxes, 0);
  std::partial_sort(source_order, source_order + rank, source_order + rank,
                    [&](int a, int b) { return distance(a) < distance(b); });
}

void StridedCopy::append(int64_t extent, int64_t source_step) {
  if (extent == 1) return;
  CopyAxis* inner = rank > 0 ? &axes[rank - 1] : nullptr;
  if (inner && inner->extent * inner->source_step == source_step) {
    inner->extent *= extent;
  } else {
    axes[rank++] = {extent, source_step, inner ? inner->extent * inner->target_step : 1};
  }
}

void StridedCopy::widen_elements() {
  element_bytes = 1;
  if (rank == 0 || axes[0].source_step != 1) return;
  uint64_t multiples = reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target);
  multiples |= kMaxElementBytes | axes[0].extent;
  for (int axis = 1; axis < rank; ++axis) multiples |= axes[axis].source_step;
  element_bytes = multiples & -multiples;

  axes[0].extent /= element_bytes;
  for (int axis = 1; axis < rank; ++axis) {
    axes[axis].source_step /= element_bytes;
    axes[axis].target_step /= element_bytes;
  }
  if (axes[0].extent == 1) std::copy(axes + 1, axes + rank--, axes);
}

void StridedCopy::choose_tile(int capacity) {
  int target_order[kMaxAxes];
  std::iota(target_order, target_order + rank, 0);
  grow_tile(target_order, next_power_of_two(static_cast<int>(std::sqrt(capacity))), capacity);
  grow_tile(source_order, capacity, capacity);
  grow_tile(target_order, capacity, capacity);
}

void StridedCopy::grow_tile(const int* order, int wanted_run, int capacity) {
  for (int place = 0, run = 1; place < rank; ++place) {
    CopyAxis& axis = axes[order[place]];
    int volume = 1;
    for (int each = 0; each < rank; ++each) volume *= axes[each].tile_extent;
    const int limit = std::min(ceil_div(wanted_run, run), capacity / (volume / axis.tile_extent));
    if (limit > axis.tile_extent) {
      const int granule = std::max(kSectorBytes / element_bytes, 4);
      axis.tile_extent = std::max(axis.tile_extent, even_tile_extent(axis.extent, limit, granule));
    }
    if (axis.tile_extent < axis.extent) return;
    run *= axis.tile_extent;
  }
}

int64_t StridedCopy::tiles() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= axes[axis].tiles();
  return count;
}

}  // namespace lightop::permute
