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
// A norm has more to set up, and shares that among more heads.
constexpr int forward_heads(bool normalises) { return normalises ? 4 : 2; }
// A norm's backward reads two tensors, and its blocks stay to sum the weights' gradients.
constexpr int kBackwardThreads = 256, kBackwardHeads = 2, kBackwardBlocksPerMultiprocessor = 2;

// A kernel for one 16-bit dtype moves 8 elements at a time. That for any dtypes moves 4.
constexpr Dtype kAnyDtype = LIGHTOP_NONE;
template <Dtype kDtype>
constexpr int kChunk = kDtype == kAnyDtype ? 4 : 8;

struct SidePlan : DeviceSide {
  int heads;
  ShortDivisor runs;  // of heads, in a token
  uint32_t threads;   // that its work takes
};

struct Plan : Settings {
  SidePlan sides[kSides];
  ShortDivisor lanes, positions;  // a norm's lanes are padded to a power of two
  float inverse_depth;
};

// A thread's share of a head.
template <Dtype kDtype>
class Lane {
 public:
  static constexpr int kSize = kChunk<kDtype>;
  using Values = Chunk<2 * kSize>;
  struct Raw {
    RawChunk<kSize> low, high;
  };

  LIGHTOP_DEVICE Lane(const Plan& p, uint32_t thread) {
    const int first = (thread - p.lanes.quotient(thread) * p.lanes.value) * kSize;
    const int half_depth = p.depth / 2, half = p.rotary / 2;
    exists = first < half_depth, rotates = first < half;
    low_ = rotates ? first : first + half;
    high_ = low_ + (rotates ? half : half_depth - half);
  }

  LIGHTOP_DEVICE static Dtype dtype_of(const Heads& tensor) { return kDtype == kAnyDtype ? tensor.dtype : kDtype; }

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

  bool exists, rotates;

 private:
  int low_, high_;
};

// A few heads of one token.
template <int kHeads>
struct Run {
  LIGHTOP_DEVICE Run(const Plan& p, const SidePlan& side, uint32_t thread, bool has_columns) {
    const uint32_t index = p.lanes.quotient(thread), token = side.runs.quotient(index);
    sample = p.positions.quotient(token), position = token - sample * p.positions.value;
    first = (index - token * side.runs.value) * kHeads;
    count = has_columns && thread < side.threads ? side.heads - first : 0;
  }

  LIGHTOP_DEVICE char* address(const Heads& tensor, int head = 0) const {
    return tensor.address(sample, position, first) + head * tensor.head_stride;
  }

  uint32_t sample, position, first;
  int count;
};

// A position's factors, for each of a lane's columns and for its partner.
template <Dtype kDtype>
class Turn {
 public:
  static constexpr int kSize = kChunk<kDtype>;
  using Values = typename Lane<kDtype>::Values;

  template <int kHeads>
  LIGHTOP_DEVICE Turn(const Plan& p, const Lane<kDtype>& lane, const Run<kHeads>& run)
      : rotates_(lane.rotates && run.count > 0), interleaved_(p.interleaved) {
    typename Lane<kDtype>::Raw cos{}, sin{};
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
template <Dtype kDtype, bool kNormalises>
__global__ void __launch_bounds__(kForwardThreads) rotate_heads(const __grid_constant__ Plan p) {
  constexpr int kHeads = forward_heads(kNormalises);
  const uint32_t q_blocks = ceil_div(p.sides[0].threads, kForwardThreads);
  const SidePlan& side = p.sides[blockIdx.x >= q_blocks];
  const uint32_t thread = (blockIdx.x >= q_blocks ? blockIdx.x - q_blocks : blockIdx.x) * kForwardThreads + threadIdx.x;
  const Lane<kDtype> lane(p, thread);
  const Run<kHeads> run(p, side, thread, lane.exists);

  typename Lane<kDtype>::Raw sources[kHeads] = {};
  unrolled<kHeads>([&](int head) {
    if (head < run.count) sources[head] = lane.load(run.address(side.source, head), lane.dtype_of(side.source));
  });
  const Turn<kDtype> turn(p, lane, run);
  const auto weights = kNormalises ? lane.weights(p, side.weight) : typename Lane<kDtype>::Values{};

  unrolled<kHeads>([&](int head) {
    auto x = lane.widened(sources[head], lane.dtype_of(side.source));
    if constexpr (kNormalises) {
      float squares = dot(x, x);
      sum_over_lanes(p.lanes.value, squares);
      const float rstd = rsqrtf(squares * p.inverse_depth + p.eps);
      unrolled<2 * kChunk<kDtype>>([&](int i) { x[i] = x[i] * rstd * weights[i]; });
    }
    if (head < run.count) lane.store(run.address(side.target, head), lane.dtype_of(side.target), turn(x));
  });
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kBackwardThreads, kBackwardBlocksPerMultiprocessor)
    norm_backward(const __grid_constant__ Plan p) {
  constexpr int kColumns = 2 * kChunk<kDtype>;
  using Values = typename Lane<kDtype>::Values;
  __shared__ float thread_sums[kBackwardThreads * kColumns];
  const Lane<kDtype> lane(p, threadIdx.x);

#pragma unroll 1
  for (const SidePlan& side : p.sides) {
    const Values weights = lane.weights(p, side.weight);
    Values grad_weight{};
#pragma unroll 1
    for (uint32_t first = blockIdx.x * kBackwardThreads; first < side.threads; first += gridDim.x * kBackwardThreads) {
      const Run<kBackwardHeads> run(p, side, first + threadIdx.x, lane.exists);
      typename Lane<kDtype>::Raw grads[kBackwardHeads] = {}, xs[kBackwardHeads] = {};
      unrolled<kBackwardHeads>([&](int head) {
        if (head >= run.count) return;
        grads[head] = lane.load(run.address(side.source, head), lane.dtype_of(side.source));
        xs[head] = lane.load(run.address(side.saved, head), lane.dtype_of(side.saved));
      });
      const Turn<kDtype> turn(p, lane, run);

      unrolled<kBackwardHeads>([&](int head) {
        Values grad = turn(lane.widened(grads[head], lane.dtype_of(side.source)));
        Values x = lane.widened(xs[head], lane.dtype_of(side.saved));
        float squares = dot(x, x), products = 0;
        unrolled<kColumns>([&](int i) { products += grad[i] * weights[i] * x[i]; });
        sum_over_lanes(p.lanes.value, squares, products);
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
    const int depth = p.depth, rows = p.lanes.quotient(kBackwardThreads);
    float* own_row = thread_sums + p.lanes.quotient(threadIdx.x) * depth;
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

template <Dtype kDtype>
bool suits(const Problem& problem) {
  constexpr int kSize = kChunk<kDtype>;
  constexpr int64_t kMostElements = int64_t{1} << 33;  // so that threads can be counted in 31 bits
  if (problem.depth % (2 * kSize) != 0 || problem.rotary % (2 * kSize) != 0) return false;
  if (problem.depth > (problem.normalises ? kWarpSize * 2 * kSize : INT16_MAX)) return false;
  for (const Side& side : problem.sides) {
    if (problem.tokens() * side.heads * problem.depth >= kMostElements) return false;
    for (const Heads* tensor : {&side.source, &side.target, &side.saved}) {
      if (!has_whole_chunks(*tensor, kSize) || (kDtype != kAnyDtype && *tensor && tensor->dtype != kDtype))
        return false;
    }
    const Vector weight(side.weight);
    if (weight && (weight.stride != 1 || !is_aligned(weight.data, chunk_alignment(kSize, weight.dtype)))) return false;
  }
  return problem.rotary == 0 || (has_whole_chunks(problem.cos, kSize) && has_whole_chunks(problem.sin, kSize));
}

template <Dtype kDtype>
bool try_dtype(const Problem& problem, const DeviceSides& sides, const Launch& launch) {
  if (!suits<kDtype>(problem)) return false;
  const bool stays = problem.normalises && problem.is_backward;
  const int lanes = problem.depth / (2 * kChunk<kDtype>);
  Plan p{problem,
         {},
         ShortDivisor(problem.normalises ? next_power_of_two(lanes) : lanes),
         ShortDivisor(problem.positions),
         1.f / problem.depth};
  for (int each = 0; each < kSides; ++each) {
    const int heads = problem.sides[each].heads;
    const int runs = ceil_div(heads, stays ? kBackwardHeads : forward_heads(problem.normalises));
    const uint32_t threads = problem.tokens() * runs * p.lanes.value;
    p.sides[each] = {sides.each[each], heads, ShortDivisor(std::max(runs, 1)), threads};
  }

  const uint32_t q_threads = p.sides[0].threads, k_threads = p.sides[1].threads;
  if (stays) {
    const int64_t resident = kBackwardBlocksPerMultiprocessor * device_of(launch).multiprocessors;
    const int64_t needed = ceil_div(std::max(q_threads, k_threads), kBackwardThreads);
    const int64_t blocks = std::min({needed, resident, sides.partial_rows});
    enqueue<norm_backward<kDtype>>(task_grid(blocks, kBackwardThreads), launch, p);
    sides.finish_sums(blocks, problem.depth, launch);
  } else {
    const Grid grid{ceil_div(q_threads, kForwardThreads) + ceil_div(k_threads, kForwardThreads), kForwardThreads};
    problem.normalises ? enqueue<rotate_heads<kDtype, true>>(grid, launch, p)
                       : enqueue<rotate_heads<kDtype, false>>(grid, launch, p);
  }
  return true;
}

}  // namespace

bool try_resident(const Problem& problem, const DeviceSides& sides, const Launch& launch) {
  return try_dtype<LIGHTOP_BFLOAT16>(problem, sides, launch) || try_dtype<LIGHTOP_FLOAT16>(problem, sides, launch) ||
         try_dtype<kAnyDtype>(problem, sides, launch);
}

}  // namespace lightop::rope::gpu
