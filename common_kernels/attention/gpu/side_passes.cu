// The short launches before and after attention's main kernels.
#include "attention/gpu/elements.cuh"
#include "gpu/block_reducer.cuh"
#include "gpu/launch.cuh"
#include "runtime/divisor.h"

namespace lightop::attention::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerQuery = 4;

LIGHTOP_DEVICE bool all_starts_are_valid(const AttentionPlan& plan) {
  bool is_valid = true;
  for (int64_t sample = threadIdx.x; sample < plan.batch; sample += kThreads) is_valid &= plan.has_valid_starts(sample);
  return max_over_block(!is_valid) == 0;
}

// Every block checks all the starts, which are few, and so needs no other block's verdict. A warp fills each row.
__global__ void __launch_bounds__(kThreads)
    write_spans(const __grid_constant__ AttentionPlan plan, const __grid_constant__ TokenResults results) {
  const bool is_valid = all_starts_are_valid(plan);
  const int64_t thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  for (int64_t sample = thread; sample < plan.batch; sample += threads) {
    plan.spans[sample] = is_valid ? plan.span_from_starts(sample) : Span{};
  }
  for (const TokenResult& result : results.each) {
    if (!result.rows) continue;
    const auto [first, end] = result.covered(plan.batch, is_valid);
    const int64_t rows = (result.tokens - (end - first)) * result.heads;
    for (int64_t row = thread / kWarpSize; row < rows; row += threads / kWarpSize) {
      const int64_t index = row / result.heads, token = index < first ? index : index + end - first;
      for (int64_t column = lane_id(); column < result.width; column += kWarpSize) {
        store_element(result.rows.address(0, row % result.heads, token, column), result.rows.dtype, is_valid ? 0 : NAN);
      }
    }
  }
}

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
    const auto span = plan.span<int64_t>(sample);
    if (query >= round_up(span.queries, kBlockRows)) return;
    const int64_t token = span.first_query + query;
    const int part = threadIdx.x % kLanesPerQuery;
    QueryFacts facts{FLT_MAX, -INFINITY, 0};
    if (query < span.queries) {
      facts.peak = load_element(plan.stats.address(sample, head, token, 0), LIGHTOP_FLOAT32);
      facts.log2_share = load_element(plan.stats.address(sample, head, token, 1), LIGHTOP_FLOAT32);
      for (int64_t column = part * kChunk; column < plan.value_depth; column += kLanesPerQuery * kChunk) {
        auto load = [&](const HeadRows& rows) {
          return load_strided(rows.address(sample, head, token, column), rows.column_bytes, rows.dtype,
                              elements_within<kChunk>(column, plan.value_depth));
        };
        const RawChunk<kChunk> raw_y = load(plan.y), raw_grad = load(plan.grad.y);
        const Chunk<kChunk> y = unpack(raw_y, plan.y.dtype), grad = unpack(raw_grad, plan.grad.y.dtype);
        unrolled<kChunk>([&](int i) { facts.mean_grad += y[i] * grad[i]; });
      }
    }
    sum_over_lanes(kLanesPerQuery, facts.mean_grad);
    if (part == 0) *plan.facts_of(sample, head, span.first_query, query) = facts;
  });
}

// A block for each head, and a warp for each of its samples' tiles of queries in turn.
__global__ void __launch_bounds__(kThreads)
    sum_sink_gradient(const __grid_constant__ AttentionBackwardPlan plan, Divisor tiles_per_sample) {
  for_each_block_task(plan.heads, [&](int64_t head) {
    const float sink = sink_of(plan, head);
    float sum = 0;
    for (int64_t index = threadIdx.x / kWarpSize; index < plan.tiles_per_head(); index += kThreads / kWarpSize) {
      const auto [sample, tile] = tiles_per_sample.divide(index);
      const auto span = plan.span<int64_t>(sample);
      if (tile * kBlockRows >= span.queries) continue;
      const QueryFacts* facts = plan.facts_of(sample, head, span.first_query, tile * kBlockRows + lane_id());
      unrolled<kBlockRows / kWarpSize>([&](int i) {
        const QueryFacts own = facts[i * kWarpSize];
        sum -= exp_below(sink, own.peak, own.log2_share) * own.mean_grad;
      });
    }
    sum_over_block(sum);
    if (plan.is_varlen() && !all_starts_are_valid(plan)) sum = NAN;
    if (threadIdx.x == 0) store_element(plan.grad.sinks.address(0, head), plan.grad.sinks.dtype, sum);
  });
}

struct SumPlan : BroadcastSum {
  Divisor chunks, rows, heads;  // of the target
  Divisor summed_rows, summed_heads;
  int64_t target_chunks, terms;
  int64_t term_bytes;  // between terms, or 0 if they lie along several axes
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
      if (plan.term_bytes) return load_whole<kChunk>(first + term * plan.term_bytes, kDtype);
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

void enqueue_spans(const AttentionPlan& plan, const TokenResults& results, const Launch& launch) {
  constexpr int kTokensPerBlock = 16;
  const int64_t blocks = ceil_div(std::max(plan.query_tokens, plan.key_tokens), kTokensPerBlock);
  const int64_t most_blocks = device_of(launch).multiprocessors;
  enqueue<write_spans>(task_grid(std::clamp<int64_t>(blocks, 1, most_blocks), kThreads), launch, plan, results);
}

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

void enqueue_sink_gradient(const AttentionBackwardPlan& plan, const Launch& launch) {
  enqueue<sum_sink_gradient>(task_grid(plan.heads, kThreads), launch, plan,
                             Divisor(ceil_div(plan.queries, kBlockRows)));
}

void enqueue_broadcast_sum(const BroadcastSum& sum, const Launch& launch) {
  const int64_t* kept = sum.target_extents;
  auto summed = [&](int axis) { return sum.source_extents[axis] / kept[axis]; };
  const int64_t chunks = ceil_div(sum.first_column % kChunk + sum.width, kChunk);
  const int64_t terms = summed(0) * summed(1) * summed(2);
  const HeadRows& source = sum.source;
  const SumPlan plan{sum,
                     Divisor(chunks),
                     Divisor(kept[2]),
                     Divisor(kept[1]),
                     Divisor(summed(2)),
                     Divisor(summed(1)),
                     kept[0] * kept[1] * kept[2] * chunks,
                     terms,
                     terms == summed(0)   ? source.batch_bytes
                     : terms == summed(1) ? source.head_bytes
                     : terms == summed(2) ? source.row_bytes
                                          : 0};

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
