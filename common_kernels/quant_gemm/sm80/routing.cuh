// Sorts the slots of a call by expert, on the device. Slot token * top_k + choice becomes one row of the product.
#pragma once

#include "quant_gemm/sm80/product.cuh"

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
  void enqueue_sort(int rows_of_band, const Launch& launch);

  // An expert's number, kNoExpert or kBadId.
  LIGHTOP_DEVICE int expert_of(int token, int choice) const {
    const int64_t at = ids.offset(token, choice);
    const int64_t id = ids.dtype == LIGHTOP_INT64 ? reinterpret_cast<const int64_t*>(ids.data)[at]
                                                  : reinterpret_cast<const int32_t*>(ids.data)[at];
    return id >= kNoExpert && id < experts ? id : kBadId;
  }

  SlotValues ids;
  int top_k, slots, experts, band_rows = 0, bands = 0;
  // A slot's row is its expert's first plus its rank. Ranks vary from run to run, and no result depends on them.
  int *first_rows, *ranks;
  int* slots_by_row;  // written with the rows themselves
  Panel* panels;
};

}  // namespace lightop::quant_gemm::gpu
