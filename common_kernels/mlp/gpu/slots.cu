#include "mlp/gpu/slots.cuh"

namespace lightop::mlp::gpu {

using namespace lightop::gemm::gpu;

namespace {

constexpr int kThreads = 128, kSlotsInFlight = 4;

// A block for each token. `rows` is a temporary, whose rows are aligned.
template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads)
    sum_slots(const __grid_constant__ Routing r, MatrixView rows, bool weighs, MatrixView result, MatrixView pre) {
  for_each_block_task(result.rows, [&](int64_t token) {
    const int* const own_rows = r.rows + token * r.top_k;
    for (int64_t column = threadIdx.x * kChunk; column < result.columns; column += kThreads * kChunk) {
      const ElementSet elements = elements_within<kChunk>(column, result.columns);
      Chunk<kChunk> sum{};
#pragma unroll 1
      for (int first = 0; first < r.top_k; first += kSlotsInFlight) {
        RawChunk<kChunk> raws[kSlotsInFlight] = {};
        int sources[kSlotsInFlight];
        float weights[kSlotsInFlight];
        unrolled<kSlotsInFlight>([&](int i) { sources[i] = first + i < r.top_k ? own_rows[first + i] : kNoExpert; });
        auto load_all = [&](auto load) {
          unrolled<kSlotsInFlight>([&](int i) {
            if (sources[i] >= 0)
              raws[i] = load(rows.data + (sources[i] * rows.row_stride + column) * float_bytes(kDtype));
            weights[i] = sources[i] == kBadId ? NAN : sources[i] >= 0 && weighs ? r.weights[sources[i]] : 1;
          });
        };
        if (elements == kAllElements<kChunk>) {
          load_all([](const char* address) { return load_whole<kChunk>(address, kDtype); });
        } else {
          load_all([&](const char* address) { return load_each<kChunk>(address, kDtype, elements, 1); });
        }
        unrolled<kSlotsInFlight>([&](int i) {
          const Chunk<kChunk> row = unpack(raws[i], kDtype);
          unrolled<kChunk>([&](int j) { sum[j] += row[j] * weights[i]; });
        });
      }
      store_some(result.address(token, column), result.dtype, elements, pack(sum, result.dtype));
    }
    for (int choice = 0; pre && choice < r.top_k; ++choice) {
      for (int64_t column = threadIdx.x * kChunk; own_rows[choice] < 0 && column < pre.columns;
           column += kThreads * kChunk) {
        store_some(pre.address(token * r.top_k + choice, column), kDtype, elements_within<kChunk>(column, pre.columns),
                   RawChunk<kChunk>{});
      }
    }
  });
}

// With a bias, a warp takes each slot. Otherwise a thread does.
__global__ void __launch_bounds__(kThreads) sum_dots(const __grid_constant__ Routing r, MatrixView dots,
                                                     MatrixView grad_y, MatrixView bias, MatrixView result) {
  const int lanes = bias ? kWarpSize : 1, lane = threadIdx.x % lanes;
  for_each_block_task(ceil_div(int64_t{r.slot_count} * lanes, kThreads), [&](int64_t task) {
    const int64_t slot = (task * kThreads + threadIdx.x) / lanes;
    if (slot >= r.slot_count) return;
    const int row = r.rows[slot], token = static_cast<int>(slot) / r.top_k, choice = slot - token * r.top_k;
    float sum = row == kBadId ? NAN : 0;
    for (int64_t i = lane; row >= 0 && i < dots.columns; i += lanes) sum += element(dots, row, i, 0);
    if (bias && row >= 0) {
      const int expert = r.ids.expert(token, choice, r.experts);
      for (int64_t column = lane * kChunk; column < bias.columns; column += lanes * kChunk) {
        const ElementSet elements = elements_within<kChunk>(column, bias.columns);
        auto chunk_of = [&](const MatrixView& matrix, int64_t row, int group) {
          return unpack(
              load_some<kChunk>(matrix.address(row, column, group), matrix.dtype, elements, matrix.column_stride),
              matrix.dtype);
        };
        const Chunk<kChunk> grads = chunk_of(grad_y, token, 0), biases = chunk_of(bias, 0, expert);
        unrolled<kChunk>([&](int i) { sum += grads[i] * biases[i]; });
      }
    }
    if (bias) sum_over_lanes(kWarpSize, sum);
    if (lane == 0) store_whole(result.address(token, choice), result.dtype, pack(Chunk<1>{sum}, result.dtype));
  });
}

}  // namespace

void enqueue_slot_sums(const Routing& routing, const MatrixView& rows, bool weighs, const MatrixView& result,
                       const MatrixView& pre, const Launch& launch) {
  if (!result || result.rows == 0) return;
  with_constant<LIGHTOP_FLOAT32, LIGHTOP_FLOAT16, LIGHTOP_BFLOAT16>(rows.dtype, [&](auto dtype) {
    enqueue<sum_slots<decltype(dtype)::value>>(task_grid(result.rows, kThreads), launch, routing, rows, weighs, result,
                                               pre);
  });
}

void enqueue_weight_gradients(const Routing& routing, const MatrixView& dots, const MatrixView& grad_y,
                              const MatrixView& bias, const MatrixView& result, const Launch& launch) {
  if (!result || routing.slot_count == 0) return;
  const int64_t threads = int64_t{routing.slot_count} * (bias ? kWarpSize : 1);
  enqueue<sum_dots>(task_grid(ceil_div(threads, kThreads), kThreads), launch, routing, dots, grad_y, bias, result);
}

}  // namespace lightop::mlp::gpu
