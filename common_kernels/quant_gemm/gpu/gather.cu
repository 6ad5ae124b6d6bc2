// A block takes one source row. It converts the row once and stores it for all the token's experts, unless each of
// them has an order of its own.
#include "gpu/ptx.cuh"
#include "quant_gemm/gpu/gather.cuh"
#include "quant_gemm/gpu/source_row.cuh"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kMostCopies = 16;

// Even positions come first, as Nibbles wants them. Two lanes then trade halves, so that each has the same half of both
// their runs, and every store fills whole sectors. The whole warp calls it.
struct NarrowRuns {
  LIGHTOP_DEVICE NarrowRuns(const FloatRun& run, Dtype dtype) {
    Chunk<kRunLength / 2> evens, odds;
    unrolled<kRunLength / 2>([&](int i) { evens[i] = run[2 * i], odds[i] = run[2 * i + 1]; });
    const auto first = pack(evens, dtype), second = pack(odds, dtype);
    const bool is_odd = threadIdx.x % 2;
    unrolled<4>([&](int i) {
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, is_odd ? first.words[i] : second.words[i], 1);
      halves[0][i] = is_odd ? traded : first.words[i], halves[1][i] = is_odd ? second.words[i] : traded;
    });
  }

  LIGHTOP_DEVICE void store(char* own_run) const {
    unrolled<2>(
        [&](int i) { store_words<4>(own_run + 2 * kRunLength * i - kRunLength * (threadIdx.x % 2), halves[i]); });
  }

  uint32_t halves[2][4];
};

// Takes the top 8 bits of each float32 off it, as a bfloat16. Three such terms leave nothing.
LIGHTOP_DEVICE FloatRun take_term(FloatRun& rest) {
  FloatRun top;
  unrolled<kRunLength>([&](int i) {
    const bool is_finite = fabsf(rest[i]) < INFINITY;
    top[i] = is_finite ? __uint_as_float(__float_as_uint(rest[i]) & 0xFFFF0000) : rest[i];
    rest[i] = is_finite ? rest[i] - top[i] : 0;
  });
  return top;
}

LIGHTOP_DEVICE void fill_result(const Gather& g, int slot, float value) {
  const RawChunk<1> raw = pack(Chunk<1>{value}, g.y.dtype);
  for (int channel = threadIdx.x; channel < g.channels; channel += blockDim.x) {
    store_whole(g.y.address(slot, channel), g.y.dtype, raw);
  }
}

enum class Conversion { kNone, kToInt8, kToFp8, kToFloats };

template <Conversion kConversion>
__global__ void __launch_bounds__(kMaxReducedThreads) gather_rows(const __grid_constant__ Gather g, int copies) {
  __shared__ int targets[kMostCopies];  // a row of the product, or why there is none
  const Routing& routing = g.routing;
  ptx::let_next_kernel_start();
  const int token_tasks = ceil_div(routing.top_k, copies);
  const int token = blockIdx.x / token_tasks, first_choice = blockIdx.x % token_tasks * copies;
  const int first_slot = token * routing.top_k + first_choice, count = min(copies, routing.top_k - first_choice);

  const int64_t offset = g.source.row_offset.offset_of<uint32_t>(g.is_by_slot ? first_slot : token);
  SourceRow source{g.source.data + offset * (kConversion == Conversion::kNone ? 1 : float_bytes(g.source.dtype)),
                   g.source.dtype, g.width, g.source.column_stride, nullptr};
  // The row travels while the routing is looked up.
  if (kConversion != Conversion::kNone) source.prefetch(threadIdx.x * kRunLength, g.is_gated);

  int own_target = kNoExpert;
  float own_scale = 0;
  if (threadIdx.x < count) {
    const int choice = first_choice + threadIdx.x;
    own_target = routing.row_of(token, choice);
    own_scale = g.source_scales.factor(token, choice) * g.topk_weights.factor(token, choice);
    targets[threadIdx.x] = own_target;
  }
  __syncthreads();
  bool has_target = false;
  for (int copy = 0; copy < count; ++copy) {
    has_target |= targets[copy] >= 0;
    if (targets[copy] < 0 && g.y) fill_result(g, first_slot + copy, targets[copy] == kNoExpert ? 0 : NAN);
  }
  if (!has_target) return;

  if (g.order)
    source.order = g.order + int64_t{g.positions} * (routing.is_dense() ? 0 : routing.expert_of(token, first_choice));
  auto for_each_target = [&](auto body) {
#pragma unroll 1
    for (int copy = 0; copy < count; ++copy) {
      if (targets[copy] >= 0) body(g.rows + targets[copy] * g.pitch);
    }
  };
  auto store_bytes = [&](int64_t first, const ByteRun& run) {
    for_each_target([&](char* row) { store_words<4>(row + first, run.words); });
  };
  if constexpr (kConversion == Conversion::kToInt8 || kConversion == Conversion::kToFp8) {
    using Codes = std::conditional_t<kConversion == Conversion::kToFp8, Fp8Codes, Int8Codes>;
    own_scale *=
        quantize_row<Codes>(g.positions, [&](int64_t first) { return source.floats(first, g.is_gated); }, store_bytes);
  } else if constexpr (kConversion == Conversion::kNone) {
#pragma unroll 1
    for (int first = threadIdx.x * kRunLength; first < g.positions; first += blockDim.x * kRunLength) {
      store_bytes(first, source.bytes(first));
    }
  } else {
    const bool is_wide = g.dtype == LIGHTOP_FLOAT32;
    const int terms = is_wide ? Product::kFloat32Terms : 1;
#pragma unroll 1
    for (int first = threadIdx.x * kRunLength; first - lane_id() * kRunLength < g.positions;
         first += blockDim.x * kRunLength) {
      FloatRun run = first < g.positions ? source.floats(first, g.is_gated) : FloatRun{};
#pragma unroll 1
      for (int term = 0; term < terms; ++term) {
        const NarrowRuns runs = is_wide ? NarrowRuns(take_term(run), LIGHTOP_BFLOAT16) : NarrowRuns(run, g.dtype);
        const int position = (first / kStepDepth * terms + term) * kStepDepth + first % kStepDepth;
        if (first < g.positions) for_each_target([&](char* row) { runs.store(row + 2 * position); });
      }
    }
  }
  if (own_target < 0) return;
  g.row_scales[own_target] = own_scale;
  if (!routing.is_dense()) routing.slots_by_row[own_target] = first_slot + threadIdx.x;
}

}  // namespace

void Gather::enqueue_rows(const Launch& launch) const {
  const int copies = is_by_slot || order ? 1 : std::min(routing.top_k, kMostCopies);
  const int blocks = routing.slots / routing.top_k * ceil_div(routing.top_k, copies);
  const Grid grid{dim3(blocks), row_grid(1, positions, runs_for_each_thread(blocks, launch)).threads};
  const Conversion conversion = source.dtype == LIGHTOP_INT8     ? Conversion::kNone
                                : dtype == LIGHTOP_INT8          ? Conversion::kToInt8
                                : dtype == LIGHTOP_FLOAT8_E4M3FN ? Conversion::kToFp8
                                                                 : Conversion::kToFloats;
  with_constant<Conversion::kNone, Conversion::kToInt8, Conversion::kToFp8, Conversion::kToFloats>(
      conversion, [&](auto each) { enqueue<gather_rows<decltype(each)::value>>(grid, launch, *this, copies); });
}

}  // namespace lightop::quant_gemm::gpu
