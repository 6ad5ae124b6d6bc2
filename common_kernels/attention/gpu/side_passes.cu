// The short launches before and after attention's main kernels.
#include "attention/gpu/elements.cuh"
#include "gpu/launch.cuh"
#include "runtime/divisor.h"

namespace lightop::attention::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerQuery = 4;

__global__ void __launch_bounds__(kThreads) fill_relative_table(const __grid_constant__ AttentionPlan plan) {
  const int64_t width = plan.table_width();
  for_each_block_task(plan.heads, [&](int64_t head) {
    for (int64_t place = blockIdx.y * kThreads + threadIdx.x; place < width; place += gridDim.y * kThreads) {
      const int64_t distance = place - (plan.padded_queries() - 1);
      const bool exists = distance > -plan.queries && distance < plan.keys;
      plan.relative_table[head * width + place] =
          exists ? load_element(plan.relative_bias.address(0, head, 0, distance), plan.relative_bias.dtype) : 0;
    }
  });
}

// A warp to each row, so that neighbouring lanes read neighbouring elements. The padding is zero.
__global__ void __launch_bounds__(kThreads) pad_bias(const __grid_constant__ AttentionPlan plan, HeadRows padded,
                                                     int64_t all_rows, Divisor rows, Divisor heads) {
  constexpr int kWarps = kThreads / kWarpSize, kInFlight = 8;
  for_each_block_task(ceil_div(all_rows, kWarps), [&](int64_t task) {
    const int64_t index = task * kWarps + threadIdx.x / kWarpSize;
    if (index >= all_rows) return;
    const Divisor::Result row = rows.divide(index), head = heads.divide(row.quotient);
    const char* source = plan.bias.address(head.quotient, head.remainder, row.remainder);
    auto* target = reinterpret_cast<uint16_t*>(padded.address(head.quotient, head.remainder, row.remainder));
    const int keys = row.remainder < plan.queries ? plan.keys : 0, width = round_up(plan.keys, kPatch);
    for (int first = lane_id(); first < width; first += kInFlight * kWarpSize) {
      uint16_t values[kInFlight];
      unrolled<kInFlight>([&](int i) {
        const int key = first + i * kWarpSize;
        values[i] = key < keys ? *reinterpret_cast<const uint16_t*>(source + key * plan.bias.column_bytes) : 0;
      });
      unrolled<kInFlight>([&](int i) {
        if (first + i * kWarpSize < width) target[first + i * kWarpSize] = values[i];
      });
    }
  });
}

// Queries past the end get facts that make all their probabilities zero.
__global__ void __launch_bounds__(kThreads)
    gather_query_facts(const __grid_constant__ AttentionBackwardPlan plan, Divisor padded_queries, Divisor heads) {
  constexpr int kQueries = kThreads / kLanesPerQuery;
  for_each_block_task(plan.batch * heads * padded_queries / kQueries, [&](int64_t task) {
    const int64_t row = task * kQueries + threadIdx.x / kLanesPerQuery;
    const Divisor::Result in_head = padded_queries.divide(row), in_sample = heads.divide(in_head.quotient);
    const int64_t sample = in_sample.quotient, head = in_sample.remainder, query = in_head.remainder;
    const int part = threadIdx.x % kLanesPerQuery;
    QueryFacts facts{FLT_MAX, -INFINITY, 0};
    if (query < plan.queries) {
      facts.peak = load_element(plan.stats.address(sample, head, query, 0), LIGHTOP_FLOAT32);
      facts.log2_share = load_element(plan.stats.address(sample, head, query, 1), LIGHTOP_FLOAT32);
      for (int64_t column = part * kChunk; column < plan.depth; column += kLanesPerQuery * kChunk) {
        auto load = [&](const HeadRows& rows) {
          return load_strided(rows.address(sample, head, query, column), rows.column_bytes, rows.dtype,
                              elements_within<kChunk>(column, plan.depth));
        };
        const RawChunk<kChunk> raw_y = load(plan.y), raw_grad = load(plan.grad.y);
        const Chunk<kChunk> y = unpack(raw_y, plan.y.dtype), grad = unpack(raw_grad, plan.grad.y.dtype);
        unrolled<kChunk>([&](int i) { facts.mean_grad += y[i] * grad[i]; });
      }
    }
    sum_over_lanes(kLanesPerQuery, facts.mean_grad);
    if (part == 0) plan.facts[row] = facts;
  });
}

struct SumPlan : BroadcastSum {
  Divisor chunks, rows, heads;  // of the target
  Divisor summed_rows, summed_heads;
  int64_t target_chunks, terms;
};

// Each x of a block has a chunk of the target, and each y some of its terms. The source's rows are padded to chunks.
template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads) sum_broadcast_axes(const __grid_constant__ SumPlan plan) {
  __shared__ Chunk<kChunk> parts[kThreads];
  for_each_block_task(ceil_div(plan.target_chunks, blockDim.x), [&](int64_t task) {
    const int64_t index = task * blockDim.x + threadIdx.x;
    const Divisor::Result chunk = plan.chunks.divide(min(index, plan.target_chunks - 1));
    const Divisor::Result row = plan.rows.divide(chunk.quotient), head = plan.heads.divide(row.quotient);
    const int64_t column = (plan.first_column / kChunk + chunk.remainder) * kChunk;
    const char* first = plan.source.address(head.quotient, head.remainder, row.remainder, column);
    const ElementSet elements = elements_within<kChunk>(column - plan.first_column, plan.width);

    auto load = [&](int64_t term) {
      const Divisor::Result term_row = plan.summed_rows.divide(term);
      const Divisor::Result term_head = plan.summed_heads.divide(term_row.quotient);
      const char* address = first + term_head.quotient * plan.source.batch_bytes +
                            term_head.remainder * plan.source.head_bytes + term_row.remainder * plan.source.row_bytes;
      return load_whole<kChunk>(address, kDtype);
    };
    constexpr int kInFlight = 4;
    Chunk<kChunk> total = filled<kChunk>(0);
    for (int64_t term = threadIdx.y; term < plan.terms; term += kInFlight * blockDim.y) {
      RawChunk<kChunk> loaded[kInFlight] = {};
      unrolled<kInFlight>([&](int i) {
        if (term + i * blockDim.y < plan.terms) loaded[i] = load(term + i * blockDim.y);
      });
      unrolled<kInFlight>([&](int i) { add(total, unpack(loaded[i], kDtype)); });
    }
    if (blockDim.y > 1) {
      __syncthreads();
      parts[thread_in_block()] = total;
      __syncthreads();
      for (unsigned part = 1; threadIdx.y == 0 && part < blockDim.y; ++part) {
        add(total, parts[part * blockDim.x + threadIdx.x]);
      }
    }
    if (threadIdx.y > 0 || index >= plan.target_chunks) return;
    const Dtype dtype = plan.target.dtype;
    char* target = plan.target.address(head.quotient, head.remainder, row.remainder);
    store_some(target + (column - plan.first_column) * float_bytes(dtype), dtype, elements, pack(total, dtype));
  });
}

}  // namespace

void enqueue_relative_table(const AttentionPlan& plan, const Launch& launch) {
  constexpr int64_t kMostBlocksPerHead = 64;
  Grid grid = task_grid(plan.heads, kThreads);
  grid.blocks.y = std::min(ceil_div(plan.table_width(), kThreads), kMostBlocksPerHead);
  enqueue<fill_relative_table>(grid, launch, plan);
}

void enqueue_bias_padding(const AttentionPlan& plan, const HeadRows& padded, const int64_t* extents,
                          const Launch& launch) {
  const int64_t rows = extents[0] * extents[1] * extents[2];
  enqueue<pad_bias>(task_grid(ceil_div(rows, kThreads / kWarpSize), kThreads), launch, plan, padded, rows,
                    Divisor(extents[2]), Divisor(extents[1]));
}

void enqueue_query_facts(const AttentionBackwardPlan& plan, const Launch& launch) {
  const int64_t threads = plan.batch * plan.heads * plan.padded_queries() * kLanesPerQuery;
  enqueue<gather_query_facts>(task_grid(threads / kThreads, kThreads), launch, plan, Divisor(plan.padded_queries()),
                              Divisor(plan.heads));
}

void enqueue_broadcast_sum(const BroadcastSum& sum, const Launch& launch) {
  const int64_t* kept = sum.target_extents;
  auto summed = [&](int axis) { return sum.source_extents[axis] / kept[axis]; };
  const int64_t chunks = ceil_div(sum.first_column % kChunk + sum.width, kChunk);
  const SumPlan plan{sum,
                     Divisor(chunks),
                     Divisor(kept[2]),
                     Divisor(kept[1]),
                     Divisor(summed(2)),
                     Divisor(summed(1)),
                     kept[0] * kept[1] * kept[2] * chunks,
                     summed(0) * summed(1) * summed(2)};

  constexpr int kMostParts = 32, kLeastTerms = 4, kBusyThreads = 1024;
  const int64_t wanted_threads = int64_t{kBusyThreads} * device_of(launch).multiprocessors;
  int parts = 1;
  while (parts < kMostParts && 2 * parts * kLeastTerms <= plan.terms && parts * plan.target_chunks < wanted_threads) {
    parts *= 2;
  }
  Grid grid = task_grid(ceil_div(plan.target_chunks, kThreads / parts), kThreads);
  grid.threads = dim3(kThreads / parts, parts);
  with_constant<Dtype{LIGHTOP_FLOAT32}, Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(
      sum.source.dtype, [&](auto dtype) { enqueue<sum_broadcast_axes<dtype()>>(grid, launch, plan); });
}

}  // namespace lightop::attention::gpu
