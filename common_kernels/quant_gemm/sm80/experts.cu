// GEMMs over experts: sort the slots, gather their rows, and multiply for all experts in one launch. The whole expert
// block sorts once, and its second gather applies SwiGLU and quantises. Nothing about the routing reaches the host.
#include "quant_gemm/sm80/gather.cuh"
#include "quant_gemm/sm80/tactics.h"

namespace lightop::quant_gemm::gpu {
namespace {

Form form_for(const Experts& experts, Dtype dtype) {
  if (dtype != LIGHTOP_INT8) return dtype == LIGHTOP_FLOAT16 ? Form::kW4Float16 : Form::kW4Bfloat16;
  if (experts.bits == 8) return Form::kW8A8;
  // A nibble less its zero point is at most an eighth of an int8.
  return experts.group_size == 0 && experts.in_channels <= 8 * kMostExactDepth ? Form::kW4A8 : Form::kW4A8Grouped;
}

// The product of some experts with rows in the workspace, which it takes.
class ExpertProduct {
 public:
  // `dtype` is that of Gather.
  ExpertProduct(const Experts& experts, Dtype dtype, int64_t slots, Matrix y, Launch& launch)
      : experts_(experts), dtype_(dtype) {
    experts.require_dense();
    if (!launch.sizing() && !(is_aligned(experts.weight.data(), 16) && is_aligned(experts.scales.data(), 16))) {
      fail(LIGHTOP_INVALID_VALUE, "on CUDA the tensors of packed experts must be aligned to 16 bytes");
    }
    Product& p = product_;
    p.form = form_for(experts, dtype);
    p.terms = dtype == LIGHTOP_FLOAT32 ? Product::kFloat32Terms : 1;
    const int64_t steps = experts.steps() * p.terms, row_bytes = steps * row_planes(p.form) * kTileRowBytes;
    require_product_extents(
        {slots, experts.weight.rows(), row_bytes, experts.steps() * kStepDepth * kSlabChannels / 8});
    p.steps = steps, p.row_bytes = row_bytes, p.row_count = slots;
    p.channels = experts.out_channels, p.expert_channels = experts.weight.size(1),
    p.weight_rows = experts.weight.rows();
    p.rows = {rows_ = launch.take<char>(slots, row_bytes), row_bytes};
    p.row_scales = {launch.take<float>(slots), 1, LIGHTOP_FLOAT32};
    p.y = y;
    if (!scales_groups(p.form)) {
      p.channel_scales = {experts.scales.data(), 1, experts.scale_dtype};
      p.slab_scale_spacing = experts.record_bytes() / float_bytes(experts.scale_dtype);
    }
    if (experts.bits == 8) {
      p.weights = {experts.weight.data(), experts.weight.width()};
      return;
    }
    p.weights = {experts.weight.data(), experts.weight.width() * kSlabChannels};
    p.records = {experts.scales.data(), experts.groups() * experts.record_bytes()};
    p.is_grouped = experts.group_size > 0, p.step_groups = p.is_grouped ? kStepDepth / experts.group_size : 1;
    p.record_bytes = experts.record_bytes(), p.scale_dtype = experts.scale_dtype;
    p.has_zero_points = experts.has_zero_points;
  }

  const Product* product() const { return &product_; }

  // `gather` comes with its source and scales.
  void enqueue(Gather gather, Tiling tiling, const Launch& launch) const {
    gather.width = experts_.in_channels, gather.order = experts_.order.data<int>();
    gather.dtype = dtype_, gather.positions = experts_.steps() * kStepDepth;
    gather.rows = rows_, gather.pitch = product_.rows.pitch;
    gather.row_scales = reinterpret_cast<float*>(product_.row_scales.data), gather.channels = product_.channels;
    gather.enqueue_rows(launch);
    Product routed = product_;
    routed.bands = gather.routing.bands, routed.panels = gather.routing.panels;
    routed.destinations = gather.routing.slots_by_row;
    enqueue_product(routed, tiling, launch);
  }

 private:
  Experts experts_;
  Dtype dtype_;
  char* rows_;
  Product product_{};
};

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
  const ExpertProduct product(experts, rows.dtype(), args.topk_ids.elements(), dense_matrix(args.y), launch);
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
  const Dtype dtype = args.x.dtype(), row_dtype = args.activation_bits == 8 ? Dtype{LIGHTOP_INT8} : dtype;
  // The second product's results overwrite the first's, which its gather has read by then.
  const Matrix results = take_matrix(slots, std::max(w1.out_channels, hidden), dtype, launch);
  const ExpertProduct up(w1, row_dtype, slots, results, launch), down(w2, row_dtype, slots, results, launch);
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
