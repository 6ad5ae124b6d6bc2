// GEMMs over experts: sort the slots, gather their rows, and multiply for all experts in one launch. The whole expert
// block sorts once, and its second gather applies SwiGLU and quantises. Nothing about the routing reaches the host.
#include "generated/moe_gemm_args.h"
#include "quant_gemm/gpu/packed_product.h"

namespace lightop::quant_gemm::gpu {
namespace {

Matrix take_matrix(int64_t rows, int64_t width, Dtype dtype, Launch& launch) {
  const int64_t row_bytes = round_up(width * float_bytes(dtype), 16);
  return {launch.take<char>(rows, row_bytes), row_bytes, dtype};
}

SlotValues scales_by_slot(const Tensor& scales, const Tensor& rows) {
  if (!scales) return {};
  const View view = View(scales).broadcast_to(rows);
  return {scales, view.tensor().stride(0), rows.rank() == 3 ? view.tensor().stride(1) : 0};
}

constexpr int kSumThreads = 128, kSumChunk = 8;

__global__ void __launch_bounds__(kSumThreads)
    sum_choices(const __grid_constant__ Routing routing, Matrix parts, Matrix y, int64_t tokens, int width) {
  const int chunks = ceil_div(width, kSumChunk);
  for (int64_t i = int64_t{blockIdx.x} * kSumThreads + threadIdx.x; i < tokens * chunks;
       i += int64_t{gridDim.x} * kSumThreads) {
    const int token = i / chunks, column = i % chunks * kSumChunk;
    const ElementSet elements = elements_within<kSumChunk>(column, width);
    Chunk<kSumChunk> sum{};
#pragma unroll 4
    for (int choice = 0; choice < routing.top_k; ++choice) {
      const int expert = routing.expert_of(token, choice);
      if (expert == Routing::kBadId) sum = filled<kSumChunk>(NAN);
      if (expert < 0) continue;
      add(sum, unpack(load_some<kSumChunk>(parts.address(token * routing.top_k + choice, column), y.dtype, elements),
                      y.dtype));
    }
    store_some(y.address(token, column), y.dtype, elements, pack(sum, y.dtype));
  }
}

}  // namespace

void moe_gemm(const MoeGemmArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const Experts experts = Experts::of(args);
  const Tensor& rows = args.a ? args.a : args.x;
  const GatheredProduct product(experts, experts.row_dtype(rows.dtype(), 16), args.topk_ids.elements(),
                                dense_matrix(args.y), launch);
  Routing routing(args.topk_ids, experts.count(), launch);
  if (launch.sizing()) return;

  const Tiling tiling = choose_tiling({product.product()}, launch);
  routing.enqueue_sort(tiling.rows, launch);
  Gather gather{routing, StridedRows(rows), rows.rank() == 3};
  gather.source_scales = scales_by_slot(args.scale_a, rows), gather.topk_weights = SlotValues(args.topk_weights);
  gather.y = dense_matrix(args.y);
  product.enqueue(gather, tiling, launch);
}

void fused_experts(const FusedExpertsArgs& args, Launch& launch) {
  const int64_t slots = args.topk_ids.elements(), tokens = args.x.size(0), hidden = args.x.size(1);
  if (slots == 0) return fill_zero(args.y, launch);
  const Experts w1 = Experts::first_of(args), w2 = Experts::second_of(args);
  const Dtype dtype = args.x.dtype(), row_dtype = w1.row_dtype(dtype, args.activation_bits);
  // The second product's results overwrite the first's, which its gather has read by then.
  const Matrix results = take_matrix(slots, std::max(w1.out_channels, hidden), dtype, launch);
  const GatheredProduct up(w1, row_dtype, slots, results, launch), down(w2, row_dtype, slots, results, launch);
  Routing routing(args.topk_ids, w1.count(), launch);
  if (launch.sizing()) return;

  const Tiling tiling = choose_tiling({up.product(), down.product()}, launch);
  routing.enqueue_sort(tiling.rows, launch);
  up.enqueue({routing, StridedRows(args.x)}, tiling, launch);
  Gather gated{routing, StridedRows(results.data, dtype), true, true};
  const int64_t spacing = results.row_bytes / float_bytes(dtype);
  gated.source.row_offset = RowIndexer(&slots, &spacing, 1);
  gated.topk_weights = SlotValues(args.topk_weights);
  down.enqueue(gated, tiling, launch);
  enqueue<sum_choices>(striding_grid(tokens * ceil_div(hidden, kSumChunk), kSumThreads, launch), launch, routing,
                       results, dense_matrix(args.y), tokens, static_cast<int>(hidden));
}

}  // namespace lightop::quant_gemm::gpu
