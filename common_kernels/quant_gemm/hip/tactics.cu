// The rule that picks a HIP build's kernel. It follows from counts of instructions, since no card has timed them.
#include "quant_gemm/hip/tactics.h"

namespace lightop::quant_gemm::gpu {

Tiling choose_tiling(std::initializer_list<const Product*> products, const Launch& launch) {
  constexpr int kMostStreamedRows = 8;  // of an expert, on average
  const Product& first = **products.begin();
  const bool has_few_rows = first.row_count <= int64_t{kMostStreamedRows} * expert_count(first);
  const bool is_too_deep = std::any_of(products.begin(), products.end(), [](const Product* p) {
    return p->form == Form::kW8A8 && p->row_bytes > kMostExactDepth;
  });
  bool streams = has_few_rows || is_too_deep;
  if (tuning::has_a_say()) {
    std::vector<const char*> names{streams ? "streamed" : "staged"};
    if (!is_too_deep) names.push_back(streams ? "staged" : "streamed");
    streams ^= tactic_on_trial(names, first, launch) == 1;
  }
  return {streams ? kFewestBandRows : kStagedRows, false};
}

void enqueue_product(const Product& p, Tiling tiling, const Launch& launch) {
  if (p.bands == 0) return;
  require_product_extents({int64_t{p.bands} * p.columns()});
  tiling.rows == kStagedRows ? enqueue_staged_tiles(p, launch) : enqueue_streamed_slabs(p, launch);
}

}  // namespace lightop::quant_gemm::gpu
