// The product of a few rows. It only has to read the weights at the speed of memory, from the first microsecond.
//
// A tile's kernel has too few warps to hide their own expanding. Here a team of warps shares out the steps of one slab,
// and no warp waits for another until the end. A warp fetches a run of four groups at once: its weights straight into
// registers, and its piece of the rows into shared memory. Issuing instructions is nearly the limit, so the host works
// out all that it can.
#include "quant_gemm/gpu/few_rows.h"

#include "gpu/launch.cuh"
#include "gpu/math.cuh"
#include "gpu/shared_memory.cuh"
#include "quant_gemm/sm80/nibbles.cuh"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kFragmentRows = 8;
static_assert(FewRows::kMost <= kFragmentRows);
constexpr int kRunGroups = 4, kChunk = 8, kChunkBytes = 16, kStepRowBytes = 2 * kStepDepth;
constexpr int kRowPitch = kRunGroups * kStepRowBytes + 32;  // so that four rows' fragments fall in different banks
// For each warp. It is about what memory can deliver during the kernel before.
constexpr int kPrefetchedSteps = 4;

struct Plan {
  int team_shift, warp_steps;  // a team has 1 << team_shift warps
  int slabs, channels;         // of the result
  int block_slabs_shift;
  int rows;  // that a block multiplies
  bool has_whole_chunks;
  int64_t row_bytes;  // between rows, if so
};

// Zeros past the row's end.
__device__ __noinline__ void copy_slowly(const FewRows& job, int row, int column, uint32_t target) {
  const ElementSet elements = elements_within<kChunk>(column, job.width);
  const auto raw = load_each<kChunk>(job.x.address(row, column), LIGHTOP_FLOAT16, elements, job.x.column_stride);
  store_words<4>(shared_at<char>(target), raw.words);
}

LIGHTOP_DEVICE void copy_rows(const FewRows& job, const Plan& plan, int first_row, int first_step, int steps,
                              uint32_t target) {
#pragma unroll 1
  for (int row = first_row; row < first_row + plan.rows; ++row, target += kRowPitch) {
    const char* const source = job.x.data + row * plan.row_bytes;
#pragma unroll 1
    for (int byte = lane_id() * kChunkBytes; byte < steps * kStepRowBytes; byte += kWarpSize * kChunkBytes) {
      const int column = first_step * kStepDepth + byte / 2;
      if (plan.has_whole_chunks && column + kChunk <= job.width) {
        ptx::copy_async<kChunkBytes>(target + byte, source + 2 * int64_t{column}, kChunkBytes);
      } else {
        copy_slowly(job, row, column, target + byte);
      }
    }
  }
  ptx::end_copy_batch();
}

template <Form kForm, int kStepGroups>
LIGHTOP_DEVICE void multiply_steps(const FewRows& job, const Plan& plan, int slab, int first_row, int first, int end,
                                   float (&totals)[4]) {
  using S = Stage<kForm, 0>;
  using Weights = Nibbles<kForm, 0>;
  constexpr int kRunSteps = kRunGroups / kStepGroups, kGroupSlices = S::kSlices / kStepGroups;
  const Product& p = job.product;
  const Records<kForm, 0> reader(p, 0);
  const char* const records = p.records.data + slab * p.records.pitch - S::kRecords;
  const char* weights =
      p.weights.data + slab * p.weights.pitch + int64_t{first} * S::kSlabBytes + lane_id() * kChunkBytes;
  const uint32_t staged =
      pinned_address(ptx::dynamic_shared_memory()) + threadIdx.x / kWarpSize * plan.rows * kRowPitch;
  const char* const row = shared_at<char>(staged + min(lane_id() / 4, plan.rows - 1) * kRowPitch + lane_id() % 4 * 8);
#pragma unroll 1
  for (; first < end; first += kRunSteps, weights += kRunSteps * S::kSlabBytes) {
    const int count = min(end - first, kRunSteps);
    copy_rows(job, plan, first_row, first, count, staged);
    typename Weights::Step steps[kRunSteps];
    typename Weights::Group groups[kRunGroups];
    // A short run reads its last step again, which keeps all these loads together.
    unrolled<2 * kRunSteps>([&](int i) {
      load_words<4>(weights + min(i / 2, count - 1) * S::kSlabBytes + i % 2 * S::kSlabBytes / 2,
                    steps[i / 2].words[i % 2]);
    });
    unrolled<kRunGroups>([&](int i) {
      groups[i] = reader.load_group(records, p.is_grouped * (first * kStepGroups + min(i, count * kStepGroups - 1)));
    });
    unrolled<kRunSteps>([&](int at) {
      if (at >= count) return;
      if (at == 0) ptx::await_copy_batches<0>(), __syncwarp();  // past the branch, or ptxas waits before those loads
      // With its middle bytes swapped, a word's fragments meet four consecutive positions of a row.
      auto& words = steps[at].words;
      unrolled<8>([&](int i) { words[i / 4][i % 4] = __byte_perm(words[i / 4][i % 4], 0, 0x3120); });
      unrolled<kStepGroups>([&](int index) {
        const auto& group = groups[at * kStepGroups + index];
        float sums[4] = {};
        unrolled<kGroupSlices>([&](int i) {
          const int slice = index * kGroupSlices + i;
          const uint2 fragment = *reinterpret_cast<const uint2*>(row + at * kStepRowBytes + slice * kSliceBytes);
          ptx::multiply_add<row_dtype(kForm)>(sums, Weights::operand(steps[at], group, slice), fragment);
        });
        reader.add_scaled(group, sums, totals);
      });
    });
    __syncwarp();
  }
}

// The grid's other axes are the choices and the tokens. With a gate, neighbouring teams take a slab of each half.
template <Form kForm, int kStepGroups>
__global__ void __launch_bounds__(kMultiplyingThreads, 3)
    multiply_few_rows(const __grid_constant__ FewRows job, const __grid_constant__ Plan plan) {
  __shared__ float sums[kTileSlabs][kFragmentRows][kSlabChannels + 4];
  constexpr Dtype kDtype = row_dtype(kForm);
  const Product& p = job.product;
  const Routing& routing = job.routing;
  const int warp = own_lane_value(threadIdx.x / kWarpSize), team = warp >> plan.team_shift;
  const int first_slab = blockIdx.x << plan.block_slabs_shift;
  const int slab = min(first_slab + (team >> job.is_gated), plan.slabs - 1) + (team & job.is_gated) * plan.slabs;
  const int first = (warp - (team << plan.team_shift)) * plan.warp_steps, end = min(first + plan.warp_steps, p.steps);
  if (routing.is_dense() && first < end && lane_id() == 0) {
    constexpr int kSlabBytes = Stage<kForm, 0>::kSlabBytes;
    const int steps = min(end - first, kPrefetchedSteps);
    ptx::prefetch_bytes(p.weights.data + slab * p.weights.pitch + int64_t{first} * kSlabBytes, steps * kSlabBytes);
    ptx::prefetch_bytes(p.records.data + slab * p.records.pitch + p.is_grouped * first * p.step_record_bytes(),
                        (p.is_grouped ? steps : 1) * p.step_record_bytes());
  }
  ptx::await_previous_kernel();

  const int token = blockIdx.z, choice = blockIdx.y, slot = token * routing.top_k + choice;
  const int expert = routing.is_dense() ? 0 : routing.expert_of(token, choice);
  float totals[4] = {};
  if (expert >= 0) {
    const int own_slab = expert * (p.expert_channels / kSlabChannels) + slab;
    multiply_steps<kForm, kStepGroups>(job, plan, own_slab, job.is_by_slot ? slot : token, first, end, totals);
  }
  unrolled<4>([&](int i) { sums[warp][lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8] = totals[i]; });
  __syncthreads();

#pragma unroll 1
  for (int task = threadIdx.x / kSlabChannels; task < plan.rows << plan.block_slabs_shift;
       task += kMultiplyingThreads / kSlabChannels) {
    const int row = task >> plan.block_slabs_shift, own_slab = task - (row << plan.block_slabs_shift);
    const int within = threadIdx.x % kSlabChannels, channel = (first_slab + own_slab) * kSlabChannels + within;
    if (channel >= plan.channels) continue;
    auto total_of = [&](int team) {
      float total = 0;
      unrolled<kTileSlabs>([&](int i) {
        if (i < 1 << plan.team_shift) total += sums[(team << plan.team_shift) + i][row][within];
      });
      return total;
    };
    auto rounded = [](float value) { return unpack(pack(Chunk<1>{value}, kDtype), kDtype)[0]; };
    float value = total_of(own_slab << job.is_gated);
    if (job.is_gated) value = silu(rounded(value)) * rounded(total_of(2 * own_slab + 1));
    value = value * job.topk_weights.factor(token, choice) + p.bias.value(p.bias.load_one(channel));
    if (expert < 0) value = expert == kNoExpert ? 0 : NAN;
    store_whole(p.y.address(slot + row, channel), p.y.dtype, pack(Chunk<1>{value}, p.y.dtype));
  }
}

}  // namespace

void FewRows::enqueue_on_tensor_cores(const Launch& launch) const {
  constexpr int kBlockShift = 3;
  static_assert(1 << kBlockShift == kTileSlabs);
  const int tasks = routing.is_dense() ? 1 : routing.slots, most_shift = kBlockShift - is_gated;
  Plan plan{};
  plan.channels = product.channels >> is_gated, plan.slabs = ceil_div(plan.channels, kSlabChannels);
  auto blocks = [&] { return ceil_div(plan.slabs, 1 << (most_shift - plan.team_shift)); };
  // A warp should have about a whole run, unless that leaves multiprocessors idle.
  for (; plan.team_shift < most_shift && 2 << plan.team_shift <= product.steps; ++plan.team_shift) {
    const bool fills_the_card = int64_t{blocks()} * tasks >= device_of(launch).multiprocessors;
    if (fills_the_card && (2 << plan.team_shift) * (kRunGroups - 1) > product.steps) break;
  }
  plan.warp_steps = ceil_div(product.steps, 1 << plan.team_shift),
  plan.block_slabs_shift = most_shift - plan.team_shift;
  plan.rows = routing.is_dense() ? routing.slots : 1;
  plan.row_bytes = routing.slots > (is_by_slot ? 1 : routing.top_k) ? 2 * x.row_offset.spacing() : 0;
  plan.has_whole_chunks =
      x.column_stride == 1 && x.row_offset.evenly_spaced() && is_aligned(x.data, 16) && plan.row_bytes % 16 == 0;
  const Grid grid{dim3(blocks(), routing.top_k, tasks / routing.top_k), dim3(kMultiplyingThreads),
                  kTileSlabs * plan.rows * kRowPitch, 1, has_warpgroups(launch)};
  with_constant<Form::kW4Float16, Form::kW4Bfloat16>(product.form, [&](auto form) {
    with_constant<1, 2, 4>(product.step_groups, [&](auto groups) {
      lightop::gpu::enqueue<multiply_few_rows<decltype(form)::value, decltype(groups)::value>>(grid, launch, *this,
                                                                                               plan);
    });
  });
}

}  // namespace lightop::quant_gemm::gpu
