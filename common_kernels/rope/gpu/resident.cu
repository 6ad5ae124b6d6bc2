// The rotary embedding of q and k in one launch, with each head read once and kept in registers.
//
// A thread holds two chunks of a head, half the rotated width apart. Every column's partner is then in the same thread,
// whether pairs are halves or neighbours, and only the norm's sums cross lanes. A thread takes those columns of a few
// heads of one token, so that it reads the tables once for all of them and has several loads in flight.
#include "gpu/launch.cuh"
#include "rope/gpu/kernels.cuh"
#include "runtime/short_divisor.h"

namespace lightop::rope::gpu {

namespace {

constexpr int kForwardThreads = 128;
// A norm's backward reads two tensors, and its blocks stay to sum the weights' gradients.
constexpr int kBackwardThreads = 256, kBackwardBlocksPerMultiprocessor = 2;

constexpr Dtype kAnyDtype = LIGHTOP_NONE;

// The dtype of a kernel's tensors, and how many elements it moves at a time.
template <Dtype kElement, int kElements>
struct Form {
  static constexpr Dtype kDtype = kElement;
  static constexpr int kSize = kElements;
  // A norm has more to set up, and shares that among as many heads as the registers hold.
  static constexpr int kBackwardHeads = kDtype == kAnyDtype ? 2 : 16 / kSize;
  LIGHTOP_HOST_DEVICE static constexpr int forward_heads(bool normalises) {
    return normalises ? 2 * kBackwardHeads : 2;
  }
};

struct SidePlan : DeviceSide {
  int heads;
  ShortDivisor runs;        // of heads, in a token
  uint32_t ranks, threads;  // that its work takes: without those that idle, and with them
};

struct Plan : Settings {
  SidePlan sides[kSides];
  ShortDivisor lanes, positions;
  int warp_lanes;  // that have work. A norm's heads do not straddle warps
  float inverse_depth;

  // Among the threads that have work.
  LIGHTOP_DEVICE uint32_t rank_of(uint32_t thread) const { return thread / kWarpSize * warp_lanes + lane_id(); }
};

// A thread's share of a head.
template <class F>
class Lane {
 public:
  static constexpr int kSize = F::kSize;
  using Values = Chunk<2 * kSize>;
  struct Raw {
    RawChunk<kSize> low, high;
  };

  LIGHTOP_DEVICE Lane(const Plan& p, uint32_t rank) : within_(rank - p.lanes.quotient(rank) * p.lanes.value) {
    const int first = within_ * kSize, half_depth = p.depth / 2, half = p.rotary / 2;
    exists = lane_id() < p.warp_lanes, rotates = first < half;
    low_ = rotates ? first : first + half;
    high_ = low_ + (rotates ? half : half_depth - half);
  }

  LIGHTOP_DEVICE static Dtype dtype_of(const Heads& tensor) {
    return F::kDtype == kAnyDtype ? tensor.dtype : F::kDtype;
  }

  LIGHTOP_DEVICE int column(int i) const { return i < kSize ? low_ + i : high_ + i - kSize; }

  LIGHTOP_DEVICE Raw load(const char* row, Dtype dtype) const {
    return {load_whole<kSize>(row + low_ * float_bytes(dtype), dtype),
            load_whole<kSize>(row + high_ * float_bytes(dtype), dtype)};
  }

  LIGHTOP_DEVICE static Values widened(const Raw& raw, Dtype dtype) {
    const Chunk<kSize> low = unpack(raw.low, dtype), high = unpack(raw.high, dtype);
    Values values;
    unrolled<kSize>([&](int i) { values[i] = low[i], values[kSize + i] = high[i]; });
    return values;
  }

  LIGHTOP_DEVICE void store(char* row, Dtype dtype, const Values& values) const {
    Chunk<kSize> low, high;
    unrolled<kSize>([&](int i) { low[i] = values[i], high[i] = values[kSize + i]; });
    store_whole(row + low_ * float_bytes(dtype), dtype, pack(low, dtype));
    store_whole(row + high_ * float_bytes(dtype), dtype, pack(high, dtype));
  }

  LIGHTOP_DEVICE Values weights(const Plan& p, const Vector& weight) const {
    if (!weight || !exists) return filled<2 * kSize>(1);
    Values values = widened(load(weight.data, weight.dtype), weight.dtype);
    unrolled<2 * kSize>([&](int i) { values[i] += p.weight_offset; });
    return values;
  }

  // The whole warp calls it.
  template <class... Floats>
  LIGHTOP_DEVICE void sum_over_head(const Plan& p, Floats&... values) const {
    const int lanes = p.lanes.value;
    if (p.warp_lanes == kWarpSize) return sum_over_lanes(lanes, values...);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lanes) break;
      auto add = [&](float& value) {
        const float further = __shfl_sync(kWholeWarp, value, lane_id() + distance);
        if (within_ + distance < lanes) value += further;
      };
      (add(values), ...);
    }
    ((values = __shfl_sync(kWholeWarp, values, lane_id() - within_)), ...);
  }

  bool exists, rotates;

 private:
  int within_, low_, high_;
};

// A few heads of one token.
template <int kHeads>
struct Run {
  LIGHTOP_DEVICE Run(const Plan& p, const SidePlan& side, uint32_t rank, bool has_columns) {
    const uint32_t index = p.lanes.quotient(rank), token = side.runs.quotient(index);
    sample = p.positions.quotient(token), position = token - sample * p.positions.value;
    first = (index - token * side.runs.value) * kHeads;
    count = has_columns && rank < side.ranks ? side.heads - first : 0;
  }

  LIGHTOP_DEVICE char* address(const Heads& tensor, int head = 0) const {
    return tensor.address(sample, position, first) + head * tensor.head_stride;
  }

  uint32_t sample, position, first;
  int count;
};

// A position's factors, for each of a lane's columns and for its partner.
template <class F>
class Turn {
 public:
  static constexpr int kSize = F::kSize;
  using Values = typename Lane<F>::Values;

  template <int kHeads>
  LIGHTOP_DEVICE Turn(const Plan& p, const Lane<F>& lane, const Run<kHeads>& run)
      : rotates_(lane.rotates && run.count > 0), interleaved_(p.interleaved) {
    typename Lane<F>::Raw cos{}, sin{};
    if (rotates_) cos = lane.load(run.address(p.cos), p.cos.dtype), sin = lane.load(run.address(p.sin), p.sin.dtype);
    own_ = lane.widened(cos, p.cos.dtype);
    Values sines = lane.widened(sin, p.sin.dtype);
    unrolled<2 * kSize>([&](int i) { sines[i] = (interleaved_ ? i % 2 == 0 : i < kSize) ? -sines[i] : sines[i]; });
    unrolled<2 * kSize>([&](int i) { other_[i] = p.is_backward ? partner(sines, i) : sines[i]; });
  }

  LIGHTOP_DEVICE Values operator()(const Values& x) const {
    Values y = x;
    if (rotates_) unrolled<2 * kSize>([&](int i) { y[i] = x[i] * own_[i] + partner(x, i) * other_[i]; });
    return y;
  }

 private:
  LIGHTOP_DEVICE float partner(const Values& x, int i) const { return interleaved_ ? x[i ^ 1] : x[i ^ kSize]; }

  Values own_, other_;
  bool rotates_, interleaved_;
};

template <int kSize>
LIGHTOP_DEVICE float dot(const Chunk<kSize>& a, const Chunk<kSize>& b) {
  float sums[2] = {};
  unrolled<kSize>([&](int i) { sums[i % 2] += a[i] * b[i]; });
  return sums[0] + sums[1];
}

// Forward, and backward without the norm. The blocks of q come first.
template <class F, bool kNormalises>
__global__ void __launch_bounds__(kForwardThreads) rotate_heads(const __grid_constant__ Plan p) {
  constexpr int kHeads = F::forward_heads(kNormalises);
  const uint32_t q_blocks = ceil_div(p.sides[0].threads, kForwardThreads);
  const SidePlan& side = p.sides[blockIdx.x >= q_blocks];
  const uint32_t thread = (blockIdx.x >= q_blocks ? blockIdx.x - q_blocks : blockIdx.x) * kForwardThreads + threadIdx.x;
  const uint32_t rank = kNormalises ? p.rank_of(thread) : thread;
  const Lane<F> lane(p, rank);
  const Run<kHeads> run(p, side, rank, !kNormalises || lane.exists);

  typename Lane<F>::Raw sources[kHeads] = {};
  unrolled<kHeads>([&](int head) {
    if (head < run.count) sources[head] = lane.load(run.address(side.source, head), lane.dtype_of(side.source));
  });
  const Turn<F> turn(p, lane, run);
  const auto weights = kNormalises ? lane.weights(p, side.weight) : typename Lane<F>::Values{};

  unrolled<kHeads>([&](int head) {
    auto x = lane.widened(sources[head], lane.dtype_of(side.source));
    if constexpr (kNormalises) {
      float squares = dot(x, x);
      lane.sum_over_head(p, squares);
      const float rstd = rsqrtf(squares * p.inverse_depth + p.eps);
      unrolled<2 * F::kSize>([&](int i) { x[i] = x[i] * rstd * weights[i]; });
    }
    if (head < run.count) lane.store(run.address(side.target, head), lane.dtype_of(side.target), turn(x));
  });
}

template <class F>
__global__ void __launch_bounds__(kBackwardThreads, kBackwardBlocksPerMultiprocessor)
    norm_backward(const __grid_constant__ Plan p) {
  constexpr int kColumns = 2 * F::kSize;
  using Values = typename Lane<F>::Values;
  __shared__ float thread_sums[kBackwardThreads * kColumns];
  const Lane<F> lane(p, p.rank_of(threadIdx.x));

#pragma unroll 1
  for (const SidePlan& side : p.sides) {
    const Values weights = lane.weights(p, side.weight);
    Values grad_weight{};
#pragma unroll 1
    for (uint32_t first = blockIdx.x * kBackwardThreads; first < side.threads; first += gridDim.x * kBackwardThreads) {
      const Run<F::kBackwardHeads> run(p, side, p.rank_of(first + threadIdx.x), lane.exists);
      typename Lane<F>::Raw grads[F::kBackwardHeads] = {}, xs[F::kBackwardHeads] = {};
      unrolled<F::kBackwardHeads>([&](int head) {
        if (head >= run.count) return;
        grads[head] = lane.load(run.address(side.source, head), lane.dtype_of(side.source));
        xs[head] = lane.load(run.address(side.saved, head), lane.dtype_of(side.saved));
      });
      const Turn<F> turn(p, lane, run);

      unrolled<F::kBackwardHeads>([&](int head) {
        Values grad = turn(lane.widened(grads[head], lane.dtype_of(side.source)));
        Values x = lane.widened(xs[head], lane.dtype_of(side.saved));
        float squares = dot(x, x), products = 0;
        unrolled<kColumns>([&](int i) { products += grad[i] * weights[i] * x[i]; });
        lane.sum_over_head(p, squares, products);
        if (head >= run.count) return;
        const float rstd = rsqrtf(squares * p.inverse_depth + p.eps), mean = products * p.inverse_depth * rstd;
        unrolled<kColumns>([&](int i) {
          const float unit = x[i] * rstd;
          grad_weight[i] += grad[i] * unit;
          grad[i] = (grad[i] * weights[i] - unit * mean) * rstd;
        });
        if (side.target) lane.store(run.address(side.target, head), lane.dtype_of(side.target), grad);
      });
    }

    if (!side.grad_weight) continue;
    const int depth = p.depth, rows = p.lanes.quotient(kBackwardThreads / kWarpSize * p.warp_lanes);
    float* own_row = thread_sums + p.lanes.quotient(p.rank_of(threadIdx.x)) * depth;
    if (lane.exists) unrolled<kColumns>([&](int i) { own_row[lane.column(i)] = grad_weight[i]; });
    __syncthreads();
    for (int column = threadIdx.x; column < depth; column += kBackwardThreads) {
      float total = 0;
      for (int row = 0; row < rows; ++row) total += thread_sums[row * depth + column];
      side.grad_weight.partial(blockIdx.x, column, depth) = total;
    }
    __syncthreads();
  }
}

bool has_whole_chunks(const Heads& tensor, int size) {
  const int alignment = chunk_alignment(size, tensor.dtype);
  const int64_t strides = tensor.sample_stride | tensor.position_stride | tensor.head_stride;
  return !tensor || (tensor.column_stride == float_bytes(tensor.dtype) && is_aligned(tensor.data, alignment) &&
                     strides % alignment == 0);
}

template <class F>
bool suits(const Problem& problem) {
  constexpr int kSize = F::kSize;
  constexpr int64_t kMostElements = int64_t{1} << 33;  // so that threads can be counted in 31 bits
  if (problem.depth % (2 * kSize) != 0 || problem.rotary % (2 * kSize) != 0) return false;
  if (problem.depth > (problem.normalises ? kWarpSize * 2 * kSize : INT16_MAX)) return false;
  for (const Side& side : problem.sides) {
    if (problem.tokens() * side.heads * problem.depth >= kMostElements) return false;
    for (const Heads* tensor : {&side.source, &side.target, &side.saved}) {
      if (!has_whole_chunks(*tensor, kSize) || (F::kDtype != kAnyDtype && *tensor && tensor->dtype != F::kDtype))
        return false;
    }
    const Vector weight(side.weight);
    if (weight && (weight.stride != 1 || !is_aligned(weight.data, chunk_alignment(kSize, weight.dtype)))) return false;
  }
  return problem.rotary == 0 || (has_whole_chunks(problem.cos, kSize) && has_whole_chunks(problem.sin, kSize));
}

template <class F>
bool try_form(const Problem& problem, const DeviceSides& sides, const Launch& launch) {
  if (!suits<F>(problem)) return false;
  const bool stays = problem.normalises && problem.is_backward;
  const int lanes = problem.depth / (2 * F::kSize);
  const int warp_lanes = problem.normalises ? kWarpSize / lanes * lanes : kWarpSize;
  Plan p{problem, {}, ShortDivisor(lanes), ShortDivisor(problem.positions), warp_lanes, 1.f / problem.depth};
  for (int each = 0; each < kSides; ++each) {
    const int heads = problem.sides[each].heads;
    const int runs = ceil_div(heads, stays ? F::kBackwardHeads : F::forward_heads(problem.normalises));
    const uint32_t ranks = problem.tokens() * runs * lanes, threads = ceil_div(ranks, warp_lanes) * kWarpSize;
    p.sides[each] = {sides.each[each], heads, ShortDivisor(std::max(runs, 1)), ranks, threads};
  }

  const uint32_t q_threads = p.sides[0].threads, k_threads = p.sides[1].threads;
  if (stays) {
    const int64_t resident = kBackwardBlocksPerMultiprocessor * device_of(launch).multiprocessors;
    const int64_t needed = ceil_div(std::max(q_threads, k_threads), kBackwardThreads);
    const int64_t blocks = std::min({needed, resident, sides.partial_rows});
    enqueue<norm_backward<F>>(task_grid(blocks, kBackwardThreads), launch, p);
    sides.finish_sums(blocks, problem.depth, launch);
  } else {
    const Grid grid{ceil_div(q_threads, kForwardThreads) + ceil_div(k_threads, kForwardThreads), kForwardThreads};
    problem.normalises ? enqueue<rotate_heads<F, true>>(grid, launch, p)
                       : enqueue<rotate_heads<F, false>>(grid, launch, p);
  }
  return true;
}

}  // namespace

bool try_resident(const Problem& problem, const DeviceSides& sides, const Launch& launch) {
  auto try_forms = [&](auto... forms) { return (try_form<decltype(forms)>(problem, sides, launch) || ...); };
  return try_forms(Form<LIGHTOP_BFLOAT16, 8>{}, Form<LIGHTOP_FLOAT16, 8>{}, Form<LIGHTOP_BFLOAT16, 4>{},
                   Form<LIGHTOP_FLOAT16, 4>{}, Form<kAnyDtype, 4>{});
}

}  // namespace lightop::rope::gpu
