// GEMMs over experts: sort the slots, gather their rows, and multiply for all experts in one launch. The whole expert
// block sorts once, and its second gather applies SwiGLU and quantises. Nothing about the routing reaches the host.
// A few slots of 16-bit rows need neither sort nor gather.
#include "generated/moe_gemm_args.h"
#include "quant_gemm/gpu/few_rows.h"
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

FewRows few_slots(const Experts& experts, const StridedRows& x, const Routing& routing, Matrix y,
                  const Launch& launch) {
  return {packed_product(experts, x.dtype, routing.slots, y, launch), x, static_cast<int>(experts.in_channels),
          routing};
}

StridedRows rows_of(const Matrix& matrix, int64_t count) {
  StridedRows rows(matrix.data, matrix.dtype);
  const int64_t spacing = matrix.row_bytes / float_bytes(matrix.dtype);
  rows.row_offset = RowIndexer(&count, &spacing, 1);
  return rows;
}

// Both give the slots' results.
Matrix multiply_few_slots(const FusedExpertsArgs& args, const Experts& w1, const Experts& w2, const Routing& routing,
                          Launch& launch) {
  const Matrix hidden = take_matrix(routing.slots, w2.in_channels, args.x.dtype(), launch),
               results = take_matrix(routing.slots, w2.out_channels, args.x.dtype(), launch);
  FewRows up = few_slots(w1, StridedRows(args.x), routing, hidden, launch),
          down = few_slots(w2, rows_of(hidden, routing.slots), routing, results, launch);
  up.is_gated = down.is_by_slot = true, down.topk_weights = SlotValues(args.topk_weights);
  if (!launch.sizing()) up.enqueue(launch), down.enqueue(launch);
  return results;
}

Matrix multiply_sorted_slots(const FusedExpertsArgs& args, const Experts& w1, const Experts& w2, Routing& routing,
                             Launch& launch) {
  const Dtype dtype = args.x.dtype(), row_dtype = w1.row_dtype(dtype, args.activation_bits);
  const int64_t slots = args.topk_ids.elements();
  // The second product's results overwrite the first's, which its gather has read by then.
  const Matrix results = take_matrix(slots, std::max(w1.out_channels, w2.out_channels), dtype, launch);
  const GatheredProduct up(w1, row_dtype, slots, results, launch), down(w2, row_dtype, slots, results, launch);
  if (launch.sizing()) return results;

  const Tiling tiling = choose_tiling({up.product(), down.product()}, launch);
  routing.enqueue_sort(tiling.rows, launch);
  up.enqueue({routing, StridedRows(args.x)}, tiling, launch);
  Gather gated{routing, rows_of(results, slots), true, true};
  gated.topk_weights = SlotValues(args.topk_weights);
  down.enqueue(gated, tiling, launch);
  return results;
}

}  // namespace

void moe_gemm(const MoeGemmArgs& args, Launch& launch) {
  if (args.y.elements() == 0) return;
  const Experts experts = Experts::of(args);
  const Tensor& rows = args.a ? args.a : args.x;
  const Dtype dtype = experts.row_dtype(rows.dtype(), 16);
  Routing routing(args.topk_ids, experts.count(), launch);
  if (FewRows::suit(experts, dtype, args.topk_ids.size(0), args.topk_ids.size(1))) {
    FewRows few = few_slots(experts, StridedRows(rows), routing, dense_matrix(args.y), launch);
    few.is_by_slot = rows.rank() == 3, few.topk_weights = SlotValues(args.topk_weights);
    return launch.sizing() ? void() : few.enqueue(launch);
  }
  const GatheredProduct product(experts, dtype, args.topk_ids.elements(), dense_matrix(args.y), launch);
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
  auto are_few = [&](const Experts& experts) {
    const Dtype dtype = experts.row_dtype(args.x.dtype(), args.activation_bits);
    return FewRows::suit(experts, dtype, tokens, args.topk_ids.size(1));
  };
  Routing routing(args.topk_ids, w1.count(), launch);
  const Matrix results = are_few(w1) && are_few(w2) && w2.in_channels % kSlabChannels == 0
                             ? multiply_few_slots(args, w1, w2, routing, launch)
                             : multiply_sorted_slots(args, w1, w2, routing, launch);
  if (launch.sizing()) return;
  enqueue<sum_choices>(striding_grid(tokens * ceil_div(hidden, kSumChunk), kSumThreads, launch), launch, routing,
                       results, dense_matrix(args.y), tokens, static_cast<int>(hidden));
}

}  // namespace lightop::quant_gemm::gpu
