#include "quant_gemm/gpu/packed_product.h"

namespace lightop::quant_gemm::gpu {
namespace {

Form form_for(const Experts& experts, Dtype dtype) {
  if (experts.bits == 8) return experts.is_fp8 ? Form::kFp8 : Form::kW8A8;
  if (dtype != LIGHTOP_INT8) return dtype == LIGHTOP_FLOAT16 ? Form::kW4Float16 : Form::kW4Bfloat16;
  // A nibble less its zero point is at most an eighth of an int8.
  return experts.group_size == 0 && experts.in_channels <= 8 * kMostExactDepth ? Form::kW4A8 : Form::kW4A8Grouped;
}

}  // namespace

void require_readable(const Experts& experts, const Launch& launch) {
  experts.require_dense();
  if (!launch.sizing() && !(is_aligned(experts.weight.data(), 16) && is_aligned(experts.scales.data(), 16))) {
    fail(LIGHTOP_INVALID_VALUE, "on CUDA the tensors of packed experts must be aligned to 16 bytes");
  }
}

Product packed_product(const Experts& experts, Dtype dtype, int64_t rows, Matrix y, const Launch& launch) {
  require_readable(experts, launch);
  Product p{};
  p.form = form_for(experts, dtype);
  p.terms = dtype == LIGHTOP_FLOAT32 ? Product::kFloat32Terms : 1;
  const int64_t steps = experts.steps() * p.terms, row_bytes = steps * row_planes(p.form) * kTileRowBytes;
  require_product_extents({rows, experts.weight.rows(), row_bytes, experts.steps() * kStepDepth * kSlabChannels / 8});
  p.steps = steps, p.row_bytes = row_bytes, p.row_count = rows;
  p.channels = experts.out_channels, p.expert_channels = experts.weight.size(1), p.weight_rows = experts.weight.rows();
  p.weights = {experts.weight.data(), experts.weight.width() * (has_nibbles(p.form) ? kSlabChannels : 1)};
  p.y = y;
  if (!scales_groups(p.form)) {
    p.channel_scales = {experts.scales.data(), 1, experts.scale_dtype};
    p.slab_scale_spacing = experts.record_bytes() / float_bytes(experts.scale_dtype);
  }
  if (has_records(p.form)) {
    p.records = {experts.scales.data(), experts.groups() * experts.record_bytes()};
    p.is_grouped = experts.group_size > 0, p.step_groups = p.is_grouped ? kStepDepth / experts.group_size : 1;
    p.record_bytes = experts.record_bytes(), p.scale_dtype = experts.scale_dtype;
    p.has_zero_points = experts.has_zero_points;
  }
  return p;
}

GatheredProduct::GatheredProduct(const Experts& experts, Dtype dtype, int64_t slots, Matrix y, Launch& launch,
                                 Vector bias)
    : experts_(experts),
      dtype_(dtype),
      product_(packed_product(experts, dtype, slots, y, launch)),
      rows_(launch.take<char>(slots, product_.row_bytes)) {
  product_.rows = {rows_, product_.row_bytes};
  product_.row_scales = {launch.take<float>(slots), 1, LIGHTOP_FLOAT32};
  product_.bias = bias;
}

void GatheredProduct::enqueue(Gather gather, Tiling tiling, const Launch& launch) const {
  gather.width = experts_.in_channels, gather.order = experts_.order.data<int>();
  gather.dtype = dtype_, gather.positions = experts_.steps() * kStepDepth;
  gather.rows = rows_, gather.pitch = product_.rows.pitch;
  gather.row_scales = reinterpret_cast<float*>(product_.row_scales.data), gather.channels = product_.channels;
  gather.enqueue_rows(launch);
  const Routing& routing = gather.routing;
  Product routed = product_;
  routed.bands = routing.is_dense() ? ceil_div(routing.slots, tiling.rows) : routing.bands;
  routed.panels = routing.panels, routed.destinations = routing.slots_by_row;
  enqueue_product(routed, tiling, launch);
}

}  // namespace lightop::quant_gemm::gpu
