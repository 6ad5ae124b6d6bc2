// Softmax on the GPU for rows that are too wide for registers, or misaligned. softmax/problem.h has the formulas.
//
// A block sweeps a segment of a row twice: to measure it, and then to write it. Few rows are cut into several
// segments so as to fill the GPU, and then the sweeps are two launches.
#include "gpu/block_reducer.cuh"
#include "gpu/launch.cuh"
#include "gpu/row_chunk.cuh"
#include "softmax/gpu/gradient.cuh"
#include "softmax/gpu/logits.cuh"

namespace lightop::softmax::gpu {
namespace {

constexpr int kSize = RowChunk::kSize;
using Values = RowChunk::Values;

struct Segments {
  Segments(int64_t rows, int64_t width, const DeviceInfo& device) : rows(rows), width(width) {
    constexpr int64_t kBlocksPerMultiprocessor = 16, kFewestSteps = 4;
    const int64_t row_chunks = RowChunk::count(width);
    threads = std::min<int64_t>(round_up(ceil_div(row_chunks, kFewestSteps), kWarpSize), kMaxReducedThreads);
    const int64_t wanted = ceil_div(kBlocksPerMultiprocessor * device.multiprocessors, rows);
    count = std::clamp<int64_t>(row_chunks / (threads * kFewestSteps), 1, wanted);
    steps = ceil_div(row_chunks, count * threads);
  }

  int64_t rows, width;
  int threads, count;
  int64_t steps;  // that each thread takes in its segment
};

class Segment {
 public:
  LIGHTOP_DEVICE Segment(const Segments& segments, int64_t task, const Attention& attention)
      : row(task / segments.count),
        index(task - row * segments.count),
        segments_(segments),
        attention_(attention),
        mask_row_(attention.masked_out ? mask_row(attention, row) : nullptr),
        logits_(attention, row, segments.width) {}

  template <class Body>
  LIGHTOP_DEVICE void for_each_chunk(Order order, Body body) const {
    const int64_t first = index * segments_.steps * blockDim.x + threadIdx.x;
    for (int64_t i = 0; i < segments_.steps; ++i) {
      const int64_t step = order == Order::kAscending ? i : segments_.steps - 1 - i;
      const RowChunk chunk(row, first + step * blockDim.x, segments_.width);
      if (chunk.elements) body(chunk);
    }
  }

  // Calls body(record) for this thread's share of the row's records.
  template <class Body>
  LIGHTOP_DEVICE void for_each_record(const float2* records, Body body) const {
    for (int i = threadIdx.x; i < segments_.count; i += blockDim.x) body(records[row * segments_.count + i]);
  }

  LIGHTOP_DEVICE Values logits(const Matrix& x, const RowChunk& chunk) const {
    const auto flags =
        load_hidden_keys<kSize, false>(attention_, mask_row_, chunk.column, mask_row_ ? chunk.elements : 0);
    Values z = chunk.load(x);
    logits_.build(chunk.column, chunk.elements, flags, z);
    return z;
  }

  LIGHTOP_DEVICE void drop(const RowChunk& chunk, Values& values) const {
    if (attention_.dropout.active) chunk.drop(attention_.dropout, attention_.global, values);
  }

  int64_t row, index;

 private:
  const Segments& segments_;
  const Attention& attention_;
  const char* mask_row_;
  RowLogits<kSize, int64_t> logits_;
};

// A record holds the segment's maximum, and its sum of exponentials about that.
__global__ void __launch_bounds__(kMaxReducedThreads)
    softmax_streaming(const __grid_constant__ SoftmaxForward p, const __grid_constant__ Segments segments,
                      float2* records, Phases phases) {
  for_each_block_task(segments.rows * segments.count, [&](int64_t task) {
    const Segment segment(segments, task, p.attention);
    float maximum = kLowestMaximum, sum = 0;
    auto raise_maximum = [&](float candidate) {
      const float higher = fmaxf(maximum, candidate);
      sum *= Math::exp(maximum - higher);
      maximum = higher;
    };
    if (phases == Phases::kApply) {
      segment.for_each_record(records, [&](float2 record) {
        raise_maximum(record.x);
        sum += record.y * Math::exp(record.x - maximum);
      });
    } else {
      segment.for_each_chunk(Order::kAscending, [&](const RowChunk& chunk) {
        const Values z = segment.logits(p.x, chunk);
        raise_maximum(largest(z));
        float chunk_sum = 0;
        unrolled<kSize>([&](int i) { chunk_sum += Math::exp(z[i] - maximum); });
        sum += chunk_sum;
      });
    }
    raise_maximum(max_over_block(maximum));
    sum_over_block(sum);
    if (phases == Phases::kMeasure) {
      if (threadIdx.x == 0) records[task] = {maximum, sum};
      return;
    }

    const float inverse = p.inverse_of(sum), log_sum = logf(sum);
    if (p.stats && segment.index == 0 && threadIdx.x == 0)
      p.stats[2 * segment.row] = maximum, p.stats[2 * segment.row + 1] = inverse;
    segment.for_each_chunk(Order::kDescending, [&](const RowChunk& chunk) {
      Values y = segment.logits(p.x, chunk);
      unrolled<kSize>(
          [&](int i) { y[i] = p.logarithm ? y[i] - maximum - log_sum : Math::exp(y[i] - maximum) * inverse; });
      segment.drop(chunk, y);
      chunk.store(p.y, y);
    });
  });
}

// A record holds the segment's projection.
__global__ void __launch_bounds__(kMaxReducedThreads)
    softmax_streaming_backward(const __grid_constant__ SoftmaxBackward p, const __grid_constant__ Segments segments,
                               float2* records, Phases phases) {
  for_each_block_task(segments.rows * segments.count, [&](int64_t task) {
    const Segment segment(segments, task, p.attention);
    auto probabilities = [&](const RowChunk& chunk) {
      if (!p.stats) return chunk.load(p.saved);
      const float* stats = reinterpret_cast<const float*>(p.stats.address(segment.row, 0));
      Values z = segment.logits(p.saved, chunk);
      unrolled<kSize>([&](int i) { z[i] = Math::exp(z[i] - stats[0]) * stats[1]; });
      return z;
    };
    auto incoming = [&](const RowChunk& chunk) {
      Values g = chunk.load(p.grad_y);
      segment.drop(chunk, g);
      return g;
    };

    float sum = 0;
    if (phases == Phases::kApply) {
      segment.for_each_record(records, [&](float2 record) { sum += record.x; });
    } else {
      segment.for_each_chunk(Order::kAscending, [&](const RowChunk& chunk) {
        const Values g = incoming(chunk);
        sum += projection(p.logarithm, p.logarithm ? Values{} : probabilities(chunk), g);
      });
    }
    sum_over_block(sum);
    if (phases == Phases::kMeasure) {
      if (threadIdx.x == 0) records[task] = {sum, 0};
      return;
    }

    segment.for_each_chunk(Order::kDescending, [&](const RowChunk& chunk) {
      Values grad = logit_gradient(p.logarithm, probabilities(chunk), incoming(chunk), filled<kSize>(sum));
      chunk.store(p.grad_logits, grad);
      multiply(grad, filled<kSize>(p.attention.scale));
      chunk.store(p.grad_x, grad);
    });
  });
}

template <auto kKernel, class Problem>
void enqueue_sweeps(const Problem& p, float2* records, const Launch& launch) {
  const Segments segments(p.rows, p.width, device_of(launch));
  enqueue_phases<kKernel>(segments.count, task_grid(p.rows * segments.count, segments.threads), launch, p, segments,
                          records);
}

}  // namespace

int64_t softmax_record_count(int64_t rows, int64_t width, const DeviceInfo& device) {
  const int count = Segments(rows, width, device).count;
  return count > 1 ? rows * count : 0;
}

void enqueue_streaming(const SoftmaxForward& p, float2* records, const Launch& launch) {
  enqueue_sweeps<softmax_streaming>(p, records, launch);
}

void enqueue_streaming(const SoftmaxBackward& p, float2* records, const Launch& launch) {
  enqueue_sweeps<softmax_streaming_backward>(p, records, launch);
}

}  // namespace lightop::softmax::gpu
