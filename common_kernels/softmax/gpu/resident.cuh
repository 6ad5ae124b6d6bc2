// Softmax on the GPU for rows that fit in registers. softmax/problem.h has the formulas.
//
// The grid is persistent (gpu/row_plan.h), and rows arrive through a prefetch ring. Each warp exponentiates about
// its own maximum, so a row needs one exponential for each key and one meeting of its warps, even across a cluster.
// Backward goes last to first, to find the rows that the kernel before it wrote last still in L2.
#pragma once

#include "gpu/resident_rows.cuh"
#include "gpu/row_reducer.cuh"
#include "gpu/row_ring.cuh"
#include "softmax/gpu/gradient.cuh"
#include "softmax/gpu/logits.cuh"

namespace lightop::softmax::gpu {

template <Dtype kDtype, int kShareIndex, bool kIsRagged, bool kBuildsLogits>
struct SoftmaxConfig : DtypeBuild<kDtype> {
  static constexpr RowShare kShare =
      kDtype == kMixedDtypes ? kMixedShare : (kBuildsLogits ? kAttentionShares : kPlainShares)[kShareIndex];
  static constexpr bool kRagged = kIsRagged, kAttention = kBuildsLogits;
};

// The mask does not come through the ring, so its flags are loaded a step ahead.
template <class Config, Order kOrder>
class LogitReader {
 public:
  static constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();

  LIGHTOP_DEVICE LogitReader(const Attention& attention, const RowPlan& plan, const RowGroup<Config, kOrder>& group)
      : attention_(attention), plan_(plan), group_(group) {
    load_flags(0);
  }

  LIGHTOP_DEVICE void load_flags(int step) {
    if (!Config::kAttention || !attention_.masked_out) return;
    const char* mask = mask_row(attention_, row(step));
    unrolled<kChunks>([&](int c) {
      flags_[c] = load_hidden_keys<kSize, !Config::kRagged>(attention_, mask, group_.column(c), group_.owned(c));
    });
  }

  template <class Ring>
  LIGHTOP_DEVICE void read(const Ring& ring, const RingInput& x, int step, Chunk<kSize> (&z)[kChunks]) const {
    unrolled<kChunks>([&](int c) { z[c] = ring.read(x, c); });
    if constexpr (Config::kAttention) {
      const RowLogits<kSize, int> logits(attention_, row(step), plan_.width);
      unrolled<kChunks>([&](int c) { logits.build(group_.column(c), group_.owned(c), flags_[c], z[c]); });
    } else {
      unrolled<kChunks>([&](int c) {
        if (!group_.owns_whole(c)) keep_only(group_.owned(c), z[c], -INFINITY);
      });
    }
  }

 private:
  LIGHTOP_DEVICE int row(int step) const { return group_.has_row(step) ? group_.row(step) : 0; }

  const Attention& attention_;
  const RowPlan& plan_;
  const RowGroup<Config, kOrder>& group_;
  HiddenKeys<kSize> flags_[kChunks] = {};
};

template <class Group, int kSize, int kChunks>
LIGHTOP_DEVICE void drop(const Attention& attention, const RowPlan& plan, const Group& group, int step, uint64_t seed,
                         Chunk<kSize> (&values)[kChunks]) {
  if (!attention.dropout.active) return;
  MaskChunk<kSize> masks[kChunks];
  make_masks(group, step, attention.global, plan.width, seed, masks);
  unrolled<kChunks>([&](int c) { masks[c].apply(attention.dropout, values[c]); });
}

template <class Config>
__global__ void __launch_bounds__(Config::kShare.max_threads, 1)
    softmax_resident(const __grid_constant__ SoftmaxForward p, const __grid_constant__ RowPlan plan) {
  constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();
  __shared__ RowReducer::Shared reducer_memory;
  const RowGroup<Config, Order::kAscending> group(plan);
  const RowReducer reducer(plan, reducer_memory);
  RowRing<Config, Order::kAscending, false> ring(plan, group, ptx::dynamic_shared_memory());
  const RingInput x = ring.input(0, p.x);
  auto request = [&](int step) { ring.fetch(x, step); };

  const uint64_t seed = p.attention.dropout.seed();
  const bool logarithm = !Config::kAttention && p.logarithm;
  ring.start(request);
  LogitReader<Config, Order::kAscending> logits(p.attention, plan, group);
  ring.drain(request, [&](int step) {
    Chunk<kSize> z[kChunks];
    logits.read(ring, x, step, z);
    logits.load_flags(step + 1);
    float maximum = kLowestMaximum;
    unrolled<kChunks>([&](int c) { maximum = fmaxf(maximum, largest(z[c])); });
    maximum = max_over_lanes(reducer.lanes(), maximum);

    float sum = 0;
    unrolled<kChunks>([&](int c) {
      float chunk_sum = 0;
      unrolled<kSize>([&](int i) {
        const float exponential = Math::exp(z[c][i] - maximum);
        chunk_sum += exponential;
        if (!logarithm) z[c][i] = exponential;
      });
      sum += chunk_sum;
    });
    const float2 row = reducer.merge_exponentials(step, maximum, sum);

    if (logarithm) {
      const float log_sum = logf(row.y);
      unrolled<kChunks>([&](int c) { unrolled<kSize>([&](int i) { z[c][i] = z[c][i] - row.x - log_sum; }); });
    } else {
      const float inverse = p.inverse_of(row.y), factor = Math::exp(maximum - row.x) * inverse;
      if (p.stats && group.is_leader() && group.has_row(step)) {
        float* stats = p.stats + 2u * group.row(step);
        stats[0] = row.x, stats[1] = inverse;
      }
      unrolled<kChunks>([&](int c) { multiply(z[c], filled<kSize>(factor)); });
      if (Config::kAttention) drop(p.attention, plan, group, step, seed, z);
    }
    unrolled<kChunks>([&](int c) { group.store(p.y, step, c, z[c]); });
  });
}

// With kAttention it works the probabilities out again from x. Otherwise they are y.
template <class Config>
__global__ void __launch_bounds__(Config::kShare.max_threads, 1)
    softmax_backward_resident(const __grid_constant__ SoftmaxBackward p, const __grid_constant__ RowPlan plan) {
  constexpr int kSize = Config::kShare.chunk_size, kChunks = Config::kShare.chunks();
  __shared__ RowReducer::Shared reducer_memory;
  const RowGroup<Config, Order::kDescending> group(plan);
  const RowReducer reducer(plan, reducer_memory);
  RowRing<Config, Order::kDescending, Config::kAttention> ring(plan, group, ptx::dynamic_shared_memory());
  const RingInput saved = ring.input(0, p.saved), grad_y = ring.input(1, p.grad_y);
  auto request = [&](int step) {
    if (Config::kAttention) ring.fetch_scalars(p.stats, step);
    ring.fetch(saved, step);
    ring.fetch(grad_y, step);
  };

  const uint64_t seed = p.attention.dropout.seed();
  const bool logarithm = !Config::kAttention && p.logarithm;
  ring.start(request);
  LogitReader<Config, Order::kDescending> logits(p.attention, plan, group);
  ring.drain(request, [&](int step) {
    Chunk<kSize> probabilities[kChunks], g[kChunks];
    if (Config::kAttention) {
      logits.read(ring, saved, step, probabilities);
      const float2 stats = ring.read_scalars();
      unrolled<kChunks>([&](int c) {
        unrolled<kSize>([&](int i) { probabilities[c][i] = Math::exp(probabilities[c][i] - stats.x) * stats.y; });
      });
    } else {
      unrolled<kChunks>([&](int c) { probabilities[c] = ring.read(saved, c); });
    }
    unrolled<kChunks>([&](int c) { g[c] = ring.read(grad_y, c); });
    if (Config::kAttention) drop(p.attention, plan, group, step, seed, g);
    logits.load_flags(step + 1);  // only now are there registers for them

    float sum = 0;
    unrolled<kChunks>([&](int c) { sum += projection(logarithm, probabilities[c], g[c]); });
    sum = reducer.sum(step, sum);

    unrolled<kChunks>([&](int c) {
      Chunk<kSize> grad = logit_gradient(logarithm, probabilities[c], g[c], filled<kSize>(sum));
      if (p.grad_logits && group.has_row(step)) {
        char* target = p.grad_logits.data + wide_product(group.dense_position(step, c), kSize * sizeof(float));
        store_some(target, LIGHTOP_FLOAT32, group.owned(c), pack(grad, LIGHTOP_FLOAT32));
      }
      multiply(grad, filled<kSize>(p.attention.scale));
      if (p.grad_x) group.store(p.grad_x, step, c, grad);
    });
  });
}

// Calls body(SoftmaxConfig{}) with the build that suits the plan.
template <Dtype kDtype, bool kIsForward, class Body>
void with_softmax_config(const RowPlan& plan, bool builds_logits, Body body) {
  with_constant<0, 1, 2>(plan.share_index, [&](auto share) {
    with_constant<false, true>(builds_logits, [&](auto attention) {
      constexpr int kShareIndex = decltype(share)::value;
      constexpr bool kAttention = decltype(attention)::value;
      if constexpr (kShareIndex < (kDtype == kMixedDtypes ? 1 : softmax_share_count(kAttention, kIsForward))) {
        plan.ragged() ? body(SoftmaxConfig<kDtype, kShareIndex, true, kAttention>{})
                      : body(SoftmaxConfig<kDtype, kShareIndex, false, kAttention>{});
      }
    });
  });
}

template <Dtype kDtype>
void enqueue_resident(const SoftmaxForward& problem, const RowPlan& plan, const Launch& launch) {
  with_softmax_config<kDtype, true>(plan, problem.builds_logits(), [&](auto config) {
    enqueue<softmax_resident<decltype(config)>>(grid_for(plan), launch, problem, plan);
  });
}

template <Dtype kDtype>
void enqueue_resident(const SoftmaxBackward& problem, const RowPlan& plan, const Launch& launch) {
  with_softmax_config<kDtype, false>(plan, problem.builds_logits(), [&](auto config) {
    enqueue<softmax_backward_resident<decltype(config)>>(grid_for(plan), launch, problem, plan);
  });
}

}  // namespace lightop::softmax::gpu
