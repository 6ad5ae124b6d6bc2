// Sorts the slots of a call by expert, on the device. Slot token * top_k + choice becomes one row of the product.
#pragma once

#include "quant_gemm/gpu/product.cuh"

namespace lightop::quant_gemm::gpu {

// A value for each slot, from a tensor that broadcasts to [tokens, top_k], with any strides.
struct SlotValues {
  SlotValues() = default;
  SlotValues(const Tensor& tensor, int64_t token_stride, int64_t choice_stride)
      : data(tensor.data()), token_stride(token_stride), choice_stride(choice_stride), dtype(tensor.dtype()) {}
  explicit SlotValues(const Tensor& tensor)
      : SlotValues(tensor, tensor ? tensor.stride(0) : 0, tensor ? tensor.stride(1) : 0) {}

  LIGHTOP_DEVICE int64_t offset(int token, int choice) const { return token * token_stride + choice * choice_stride; }
  // 1 if the tensor is absent.
  LIGHTOP_DEVICE float factor(int token, int choice) const {
    if (dtype == LIGHTOP_NONE) return 1;
    return unpack(load_whole<1>(data + offset(token, choice) * float_bytes(dtype), dtype), dtype)[0];
  }

  const char* data = nullptr;
  int64_t token_stride = 0, choice_stride = 0;
  Dtype dtype = LIGHTOP_NONE;
};

struct Routing {
  static constexpr int kBadId = -2;

  // Takes its workspace.
  Routing(const Tensor& topk_ids, int64_t experts, Launch& launch);
  // A dense product's, which needs no sort: each token is the row of its own number.
  explicit Routing(int tokens) : top_k(1), slots(tokens), experts(1) {}
  void enqueue_sort(int rows_of_band, const Launch& launch);

  // An expert's number, kNoExpert or kBadId.
  LIGHTOP_DEVICE int expert_of(int token, int choice) const {
    const int64_t at = ids.offset(token, choice);
    const int64_t id = ids.dtype == LIGHTOP_INT64 ? reinterpret_cast<const int64_t*>(ids.data)[at]
                                                  : reinterpret_cast<const int32_t*>(ids.data)[at];
    return id >= kNoExpert && id < experts ? id : kBadId;
  }

  LIGHTOP_HOST_DEVICE bool is_dense() const { return ids.dtype == LIGHTOP_NONE; }
  // Once sorted, a row of the product, kNoExpert or kBadId.
  LIGHTOP_DEVICE int row_of(int token, int choice) const {
    if (is_dense()) return token;
    const int expert = expert_of(token, choice);
    return expert < 0 ? expert : first_rows[expert] + ranks[token * top_k + choice];
  }

  SlotValues ids;
  int top_k, slots, experts, band_rows = 0, bands = 0;
  // A slot's row is its expert's first plus its rank. Ranks vary from run to run, and no result depends on them.
  int *first_rows = nullptr, *ranks = nullptr;
  int* slots_by_row = nullptr;  // written with the rows themselves
  Panel* panels = nullptr;
};

}  // namespace lightop::quant_gemm::gpu
