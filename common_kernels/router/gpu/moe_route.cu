// A router on a GPU, in one launch each way where the formula takes five to twenty.
//
// Up to a warp takes a row, with about four experts to a lane. The row's keys lie in shared memory, or in the workspace
// if they are too many. Each choice is a search of a lane's own keys, and one round of shuffles.
#include "generated/moe_route_args.h"
#include "generated/moe_route_backward_args.h"
#include "gpu/launch.cuh"
#include "gpu/math.cuh"
#include "gpu/matrix.cuh"
#include "router/problem.h"
#include "runtime/error.h"

namespace lightop::router::gpu {

using namespace lightop::gpu;

namespace {

constexpr int kThreads = 128;

int lanes_for(const Weighting& all) {
  constexpr int64_t kMostExperts = (int64_t{1} << 30) - 1;  // they are counted in 32 bits
  if (all.experts > kMostExperts) fail(LIGHTOP_UNSUPPORTED, "on CUDA, there may be at most ", kMostExperts, " experts");
  return std::min<int64_t>(next_power_of_two(ceil_div(all.experts, 4)), kWarpSize);
}

LIGHTOP_DEVICE float load_float(const char* address, Dtype dtype) {
  return unpack(load_whole<1>(address, dtype), dtype)[0];
}

// What turns logits into scores: a softmax's largest logit, and the weights' divisor.
struct Scaling {
  float largest, divisor;
};

// The whole warp calls whatever reduces. A row past the last has no experts and no slots.
struct Row {
  LIGHTOP_DEVICE Row(const Weighting& all, int lanes, int64_t index)
      : all(all),
        index(min(index, all.rows - 1)),
        logits(all.logits.address(this->index, 0)),
        lanes(lanes),
        lane(threadIdx.x & (lanes - 1)),
        experts(index < all.rows ? all.experts : 0),
        slots(index < all.rows ? all.top_k : 0) {}

  template <class Body>
  LIGHTOP_DEVICE void for_own(int count, Body body) const {
#pragma unroll 1
    for (int i = lane; i < count; i += lanes) body(i);
  }

  LIGHTOP_DEVICE float logit(int expert) const {
    return load_float(logits + expert * all.logits.column_stride * float_bytes(all.logits.dtype), all.logits.dtype);
  }

  // A softmax's is still to be divided.
  LIGHTOP_DEVICE Activated<float> score(int expert, const Scaling& scaling) const {
    if (!all.is_softmax) return Activations<Math>::apply<Act::kSigmoid>(logit(expert), 0);
    const float exponential = Math::exp(logit(expert) - scaling.largest);
    return {exponential, exponential};
  }

  // Over expert_at(0) to expert_at(count - 1).
  template <class ExpertAt>
  LIGHTOP_DEVICE Scaling scaling_over(int count, ExpertAt expert_at) const {
    Scaling scaling{-FLT_MAX, 1};
    if (all.is_softmax) {
      for_own(count, [&](int i) { scaling.largest = fmaxf(scaling.largest, logit(expert_at(i))); });
      scaling.largest = max_over_lanes(lanes, scaling.largest);
    }
    float sum = 0;
    for_own(count, [&](int i) { sum += score(expert_at(i), scaling).value; });
    sum_over_lanes(lanes, sum);
    return {scaling.largest, all.divisor(sum)};
  }

  LIGHTOP_DEVICE Scaling scaling_over_all() const {
    return scaling_over(experts, [](int expert) { return expert; });
  }

  // The place of the first of the largest keys, which is then taken. A lane touches only its own keys.
  LIGHTOP_DEVICE int take_best(float* keys, int count) const {
    float best = kTaken;
    int place = INT32_MAX;
    for_own(count, [&](int i) {
      if (keys[i] > best) best = keys[i], place = i;
    });
    for (int distance = 1; distance < lanes; distance *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, best, distance);
      const int other_place = __shfl_xor_sync(kWholeWarp, place, distance);
      if (other > best || (other == best && other_place < place)) best = other, place = other_place;
    }
    if (place < count && (place & (lanes - 1)) == lane) keys[place] = kTaken;
    return place;
  }

  LIGHTOP_DEVICE void close_other_groups(const Grouping& groups, float* keys) const {
    float* group_keys = keys + all.experts;
    const int count = experts > 0 ? groups.count : 0, size = groups.size;
    __syncwarp();
    for_own(count, [&](int group) { group_keys[group] = groups.key_of(keys, group); });
    for (int turn = 0; turn < groups.chosen; ++turn) take_best(group_keys, count);
    __syncwarp();
    for_own(experts, [&](int expert) {
      if (group_keys[expert / size] != kTaken) keys[expert] = kTaken;
    });
  }

  LIGHTOP_DEVICE void store(const Matrix& output, int column, float value) const {
    store_whole(output.address(index, column), output.dtype, pack(Chunk<1>{value}, output.dtype));
  }

  const Weighting& all;
  int64_t index;
  const char* logits;
  int lanes, lane, experts, slots;
};

template <class Body>
LIGHTOP_DEVICE void for_each_row(const Weighting& all, int lanes, Body body) {
  const int in_block = kThreads / lanes;
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * in_block; first < all.rows; first += int64_t{gridDim.x} * in_block) {
    body(Row(all, lanes, first + threadIdx.x / lanes));
  }
}

__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ Weighting all, int lanes, Grouping groups,
                                                  Vector bias, float* workspace, Matrix weights, int64_t* all_ids) {
  const int64_t pitch = all.experts + groups.count;
  float* keys = workspace ? workspace + blockIdx.x * (kThreads / lanes) * pitch
                          : reinterpret_cast<float*>(ptx::dynamic_shared_memory());
  keys += threadIdx.x / lanes * pitch;
  const bool ranks_scores = bias || groups.count > 0;
  for_each_row(all, lanes, [&](const Row& row) {
    Scaling scaling{0, 1};
    if (all.is_softmax && (ranks_scores || !all.normalizes)) scaling = row.scaling_over_all();
    row.for_own(row.experts, [&, factor = 1 / scaling.divisor](int expert) {
      keys[expert] =
          rankable(ranks_scores ? row.score(expert, scaling).value * factor + bias.value(bias.load_one(expert))
                                : row.logit(expert));
    });
    if (groups.count > 0) row.close_other_groups(groups, keys);

    // The lane that writes a slot's id is the one that reads it.
    int64_t* ids = all_ids + row.index * all.top_k;
    for (int slot = 0; slot < all.top_k; ++slot) {
      const int expert = row.take_best(keys, row.experts);
      if (slot < row.slots && (slot & (lanes - 1)) == row.lane) ids[slot] = expert;
    }
    if (all.normalizes) scaling = row.scaling_over(row.slots, [&](int slot) { return ids[slot]; });
    row.for_own(row.slots, [&, factor = all.scale / scaling.divisor](int slot) {
      row.store(weights, slot, row.score(ids[slot], scaling).value * factor);
    });
  });
}

__global__ void __launch_bounds__(kThreads)
    differentiate(const __grid_constant__ Weighting all, int lanes, const __grid_constant__ StridedRows ids,
                  const __grid_constant__ StridedRows incoming, Matrix output) {
  for_each_row(all, lanes, [&](const Row& row) {
    // An id that is no expert stands for the first, so that no other memory is touched.
    auto id = [&](int slot) {
      const int64_t expert = id_at(ids, row.index, slot);
      return all.is_expert(expert) ? static_cast<int>(expert) : 0;
    };
    auto grad = [&](int slot) { return load_float(incoming.address(row.index, slot), incoming.dtype); };
    const Scaling scaling = all.divides_by_all() ? row.scaling_over_all() : row.scaling_over(row.slots, id);
    float weighted = 0;
    if (all.divides())
      row.for_own(row.slots, [&](int slot) { weighted += grad(slot) * row.score(id(slot), scaling).value; });
    sum_over_lanes(lanes, weighted);
    const float mean = weighted / scaling.divisor, factor = all.scale / scaling.divisor;

    row.for_own(row.experts, [&](int expert) {
      row.store(output, expert, all.divides_by_all() ? row.score(expert, scaling).slope * factor * -mean : 0);
    });
    __syncwarp();
    row.for_own(row.slots, [&](int slot) {
      row.store(output, id(slot), row.score(id(slot), scaling).slope * factor * (grad(slot) - mean));
    });
  });
}

}  // namespace

void moe_route(const MoeRouteArgs& args, Launch& launch) {
  constexpr int64_t kMostSharedKeys = 4096;
  const Weighting all(args);
  const Grouping groups(args);
  const int lanes = lanes_for(all);
  Grid grid = striding_grid(all.rows * lanes, kThreads, launch);
  const int64_t keys = kThreads / lanes * (all.experts + groups.count);
  float* workspace = keys > kMostSharedKeys ? launch.take<float>(grid.blocks.x, keys) : nullptr;
  if (launch.sizing()) return;
  grid.shared_bytes = keys > kMostSharedKeys ? 0 : keys * sizeof(float);
  enqueue<route>(grid, launch, all, lanes, groups, Vector(args.bias), workspace, dense_matrix(args.topk_weights),
                 args.topk_ids.data<int64_t>());
}

void moe_route_backward(const MoeRouteBackwardArgs& args, Launch& launch) {
  const Weighting all(args);
  const int lanes = lanes_for(all);
  if (launch.sizing()) return;
  enqueue<differentiate>(striding_grid(all.rows * lanes, kThreads, launch), launch, all, lanes,
                         StridedRows(args.topk_ids), StridedRows(args.grad_topk_weights),
                         dense_matrix(args.grad_logits));
}

}  // namespace lightop::router::gpu
