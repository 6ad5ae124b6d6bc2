// Describes q, k, v or their like to the copy engine.
#pragma once

#include <numeric>

#include "attention/sm90/job.h"
#include "gpu/sm90/tensor_map.h"

namespace lightop::attention::hopper {

// The copy engine fetches 128 bytes for each row of a box. Asking for more makes decoding 6% slower.
constexpr auto kPromotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;

struct Operand {
  static Operand along_queries(const HeadRows& rows, int64_t width, const AttentionPlan& plan) {
    return {rows, width, plan.query_tokens, plan.heads, plan.is_varlen() ? 1 : plan.batch, plan.is_varlen()};
  }
  static Operand along_keys(const HeadRows& rows, int64_t width, const AttentionPlan& plan) {
    return {rows,
            width,
            plan.key_tokens,
            plan.kv_heads,
            plan.is_varlen() ? 1 : plan.batch,
            plan.is_varlen() || plan.key_lengths};
  }

  // Whether its strides and coordinates fit in a map.
  bool can_be_mapped() const { return !is_ragged || (rows.row_bytes < kWrappingBytes && ends() <= INT32_MAX); }

  RowMap tiles(int box_rows, int box_heads = 1) const {
    const CUtensorMap map = lightop::gpu::tiled_map(
        rows.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_128B,
        {{width, 2, kPanel},
         {is_ragged ? RowMap::kEndRow : tokens, rows.row_bytes, box_rows},
         {heads, rows.head_bytes, box_heads},
         {is_ragged ? ends() : samples, is_ragged ? end_bytes() : rows.batch_bytes, 1},
         {is_ragged ? RowMap::kEndRow + 1 : 1, is_ragged ? kWrappingBytes - rows.row_bytes : 0, 1}},
        kPromotion);
    if (!is_ragged) return {map, 0, 1, 0};
    return {map, RowMap::kEndRow, static_cast<int>(rows.batch_bytes / end_bytes()),
            static_cast<int>(rows.row_bytes / end_bytes())};
  }

  const HeadRows& rows;
  int64_t width, tokens, heads, samples;
  bool is_ragged;  // its samples end where the device says

 private:
  static constexpr int64_t kWrappingBytes = int64_t{1} << 34;  // 2^64 / kEndRow

  // Every sample ends at a multiple of this.
  int64_t end_bytes() const { return std::max<int64_t>(std::gcd(rows.batch_bytes, rows.row_bytes), 16); }
  int64_t ends() const { return ((samples - 1) * rows.batch_bytes + tokens * rows.row_bytes) / end_bytes() + 1; }
};

}  // namespace lightop::attention::hopper
