// The short launches round Hopper's attention kernels: packing a boolean mask, and merging the parts of split tasks.
#include "attention/gpu/elements.cuh"
#include "attention/sm90/job.h"
#include "gpu/launch.cuh"
#include "gpu/sm90/ptx.cuh"
#include "runtime/divisor.h"

namespace lightop::attention::hopper {
namespace {

using namespace lightop::gpu;

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kRun = kPanel * kPanel / kThreads, kRunsPerRow = kPanel / kRun;

struct MaskPacking {
  HeadRows source;
  PackedMask packed;
  int queries, keys;  // that are read
  bool is_transposed;
  Divisor across, down, heads;
  int64_t patches;
};

// Bit i is set if the key at `first + i` is among `keys` and masked out.
LIGHTOP_DEVICE uint32_t hidden_among(ElementSet keys, const char* first, int64_t column_bytes) {
  uint32_t hidden = 0;
  if (keys == kAllElements<kRun> && column_bytes == 1 && is_aligned(first, kRun)) {
    uint32_t words[kRun / 4];
    load_words<kRun / 4>(first, words);
    // The product gathers the low bits of four bytes into its top four.
    unrolled<kRun / 4>([&](int i) { hidden |= __vsetne4(words[i], 0) * 0x10204080 >> 28 << 4 * i; });
  } else {
    unrolled<kRun>([&](int i) { hidden |= (keys >> i & 1 && first[i * column_bytes]) << i; });
  }
  return hidden;
}

// A block to each patch. Threads read along the keys, and write in the order in which a quad's lanes hold columns.
__global__ void __launch_bounds__(kThreads) pack_mask(const __grid_constant__ MaskPacking job) {
  __shared__ uint16_t shown[kPanel][kRunsPerRow];
  const int row = threadIdx.x / kRunsPerRow, run = threadIdx.x % kRunsPerRow;
  for_each_block_task(job.patches, [&](int64_t patch) {
    const auto [strip, across] = job.across.divide(patch);
    const auto [matrix, down] = job.down.divide(strip);
    const auto [sample, head] = job.heads.divide(matrix);
    const int query = (job.is_transposed ? across : down) * kPanel + row;
    const int key = (job.is_transposed ? down : across) * kPanel + run * kRun;
    const ElementSet keys = query < job.queries ? elements_within<kRun>(key, job.keys) : 0;
    const uint32_t hidden = hidden_among(keys, job.source.address(sample, head, query, key), job.source.column_bytes);
    shown[row][run] = keys & ~hidden;
    const bool shows_some = __syncthreads_or(keys & ~hidden);

    uint32_t visible = 0;
    unrolled<kRun>([&](int j) {
      const int column = j / 2 * 8 + 2 * run + j % 2;
      const int own_query = job.is_transposed ? column : row, own_key = job.is_transposed ? row : column;
      visible |= (shown[own_query][own_key / kRun] >> own_key % kRun & 1) << j;
    });
    const PackedMask& packed = job.packed;
    if (const int64_t own_row = down * kPanel + row; own_row < packed.rows) {
      packed.visible[((matrix * packed.rows + own_row) * packed.patches_across + across) * kRunsPerRow + run] = visible;
    }
    const bool hides_some = __syncthreads_or(hidden);
    if (threadIdx.x == 0)
      packed.patches[patch] = shows_some * PackedMask::kShowsSome | hides_some * PackedMask::kHidesSome;
  });
}

struct Merge {
  AttentionPlan plan;
  Result sources[2];
  HeadRows targets[2];
  int parts;
  Divisor rows, heads;
  int64_t all_rows;
};

// A warp's row of a result.
struct MergedRow {
  LIGHTOP_DEVICE MergedRow(const Merge& job, int64_t task, bool is_key) {
    const int64_t index = task * kWarps + threadIdx.x / kWarpSize;
    const auto [series, row] = job.rows.divide(min(index, job.all_rows - 1));
    const Divisor::Result in_sample = job.heads.divide(series);
    sample = in_sample.quotient, head = in_sample.remainder, token = row, exists = index < job.all_rows;
    if (!job.plan.is_varlen()) return;
    const Span span = job.plan.span(sample);
    token += is_key ? span.first_key : span.first_query;
    exists &= row < (is_key ? span.keys : span.queries);
  }

  LIGHTOP_DEVICE const char* in(const Result& source, int part) const {
    return source.rows.address(sample, head, token) + part * source.part_bytes;
  }

  // Writes the sum of the parts, each times weight_of(part). The whole warp calls that.
  template <class WeightOf>
  LIGHTOP_DEVICE void merge(const Result& source, int parts, const HeadRows& target, WeightOf weight_of) const {
    constexpr int kOwn = 4, kInFlight = 16;
    for (int first = 0; first < source.width; first += kOwn * kWarpSize) {
      const int column = first + kOwn * lane_id();
      Chunk<kOwn> sum = filled<kOwn>(0);
      for (int part = 0; part < parts; part += kInFlight) {
        Chunk<kOwn> loaded[kInFlight] = {};
        unrolled<kInFlight>([&](int i) {
          if (part + i < parts && column < source.width) {
            loaded[i] = load_floats<kOwn>(reinterpret_cast<const float*>(in(source, part + i)) + column);
          }
        });
        unrolled<kInFlight>([&](int i) {
          const float weight = weight_of(part + i);
          unrolled<kOwn>([&](int j) { sum[j] = fmaf(loaded[i][j], weight, sum[j]); });
        });
      }
      if (column >= source.width) continue;
      store_whole(target.address(sample, head, token, column), target.dtype, pack(sum, target.dtype));
    }
  }

  int sample, head, token;
  bool exists;
};

__global__ void __launch_bounds__(kThreads) merge_softmaxes(const __grid_constant__ Merge job) {
  static_assert(kMostParts == 2 * kWarpSize);
  const AttentionPlan& plan = job.plan;
  for_each_block_task(ceil_div(job.all_rows, kWarps), [&](int64_t task) {
    const MergedRow row(job, task, false);
    if (is_small_grid()) ptx::let_next_kernel_start();
    ptx::await_previous_kernel();
    if (!row.exists) return;
    auto stats_of = [&](int part) {
      return part < job.parts ? *reinterpret_cast<const float2*>(row.in(job.sources[1], part))
                              : float2{gpu::kNoPeakYet, 0};
    };
    const float2 low = stats_of(lane_id()), high = stats_of(kWarpSize + lane_id());
    float peak = max_over_lanes(kWarpSize, fmaxf(low.x, high.x));
    const float low_weight = gpu::exp_below(low.x, peak), high_weight = gpu::exp_below(high.x, peak);
    float total = low_weight * low.y + high_weight * high.y, factor = plan.dropout.kept_scale;
    sum_over_lanes(kWarpSize, total);
    if (plan.sinks) factor *= gpu::absorb_sink(gpu::sink_of(plan, row.head), peak, total);
    if (plan.stats && lane_id() == 0) gpu::save_stats(plan, row.sample, row.head, row.token, peak, total);
    factor = total == 0 ? 0 : factor / total;
    row.merge(job.sources[0], job.parts, job.targets[0], [&](int part) {
      return factor * __shfl_sync(kWholeWarp, part < kWarpSize ? low_weight : high_weight, part);
    });
  });
}

__global__ void __launch_bounds__(kThreads) merge_gradients(const __grid_constant__ Merge job) {
  for_each_block_task(ceil_div(job.all_rows, kWarps), [&](int64_t task) {
    const MergedRow row(job, task, true);
    const HeadRows& target = job.targets[blockIdx.y];
    if (row.exists && target) row.merge(job.sources[blockIdx.y], job.parts, target, [](int) { return 1.f; });
  });
}

Merge merge_of(const Job& job, const HeadRows& first, const HeadRows& second, int64_t rows, int64_t heads) {
  return {job.plan,
          {job.results[0], job.results[1]},
          {first, second},
          static_cast<int>(job.schedule.parts.value),
          Divisor(rows),
          Divisor(heads),
          job.plan.batch * heads * rows};
}

}  // namespace

void enqueue_mask_packing(const Job& job, bool is_key_side, int64_t matrices, const Launch& launch) {
  const AttentionPlan& plan = job.plan;
  const PackedMask& mask = job.mask;
  const int64_t all_columns = is_key_side ? plan.queries : plan.keys;
  const int columns = mask.across_bits == ~0 ? all_columns : mask.patches_across * kPanel;
  const MaskPacking packing{plan.masked_out,
                            mask,
                            is_key_side ? columns : mask.rows,
                            is_key_side ? mask.rows : columns,
                            is_key_side,
                            Divisor(mask.patches_across),
                            Divisor(mask.patches_down),
                            Divisor(mask.head_step ? plan.heads : 1),
                            matrices * mask.patches_down * mask.patches_across};
  enqueue<pack_mask>(task_grid(packing.patches, kThreads), launch, packing);
}

void enqueue_softmax_merge(const Job& job, const Launch& launch) {
  const Merge merge = merge_of(job, job.plan.y, {}, job.plan.queries, job.plan.heads);
  Grid grid = task_grid(ceil_div(merge.all_rows, kWarps), kThreads);
  grid.starts_early = true;
  enqueue<merge_softmaxes>(grid, launch, merge);
}

void enqueue_gradient_merge(const Job& job, const HeadRows& grad_k, const HeadRows& grad_v, const Launch& launch) {
  const Merge merge = merge_of(job, grad_k, grad_v, job.plan.keys, job.plan.kv_heads);
  Grid grid = task_grid(ceil_div(merge.all_rows, kWarps), kThreads);
  grid.blocks.y = 2;
  enqueue<merge_gradients>(grid, launch, merge);
}

}  // namespace lightop::attention::hopper
