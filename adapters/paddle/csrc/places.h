// Where a call runs, and its stream and memory on a GPU.
//
// Those come from the calling thread's device context. Tensor::stream() and paddle::empty() use a pool that the whole
// process shares, and each predictor with a stream of its own overwrites that when it runs.
#pragma once

#include <dlfcn.h>

#include "frame.h"
#include "paddle/extension.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/tensor_utils.h"

namespace lightop {

inline bool is_cpu(const phi::Place& place) { return place.GetType() == phi::AllocationType::CPU; }
inline bool is_gpu(const phi::Place& place) { return place.GetType() == phi::AllocationType::GPU; }
inline bool is_pinned(const phi::Place& place) { return place.GetType() == phi::AllocationType::GPUPINNED; }
inline bool is_on_host(const phi::Place& place) { return is_cpu(place) || is_pinned(place); }

// As for Paddle's own ops, any tensor on a device decides. Pinned memory, which a DataLoader's batches are in, stands
// for the current GPU.
inline phi::Place place_to_run(const std::vector<paddle::Tensor>& inputs) {
  bool any_pinned = false;
  for (const paddle::Tensor& input : inputs) {
    if (!input.defined()) continue;
    if (!is_on_host(input.place())) return input.place();
    any_pinned |= is_pinned(input.place());
  }
  return any_pinned ? phi::TransToPhiPlace(phi::Backend::GPU) : phi::CPUPlace();
}

inline const phi::DeviceContext& thread_context(const phi::Place& place) {
  return *phi::DeviceContextPool::Instance().Get(place);
}

// phi::GPUContext::stream(), which only GPU wheels have. Declaring it would take the cuBLAS and cuDNN headers.
inline void* stream_of(const phi::Place& gpu) {
  static const auto stream =
      reinterpret_cast<void* (*)(const phi::DeviceContext*)>(dlsym(RTLD_DEFAULT, "_ZNK3phi10GPUContext6streamEv"));
  if (!stream) throw Refusal(LIGHTOP_FAILED, "lightop: Paddle gave no CUDA stream");
  return stream(&thread_context(gpu));
}

inline paddle::Tensor empty_on(const phi::Place& place, const std::vector<int64_t>& shape, phi::DataType dtype) {
  if (!is_gpu(place)) return paddle::empty(shape, dtype, place);
  auto tensor = std::make_shared<phi::DenseTensor>();
  tensor->Resize(common::make_ddim(shape));
  thread_context(place).Alloc(tensor.get(), dtype);
  return paddle::Tensor(tensor);
}

// Paddle makes this copy for its own ops, but not for custom ones.
inline paddle::Tensor sent_to(const phi::Place& gpu, const paddle::Tensor& on_host) {
  const phi::DeviceContext& context = thread_context(gpu);
  auto copy = std::make_shared<phi::DenseTensor>();
  phi::Copy(context, static_cast<const phi::DenseTensor&>(*on_host.impl()), gpu, /*blocking=*/false, copy.get());
  // The card reads pinned memory later, by when the loader could have put another batch there.
  if (is_pinned(on_host.place())) context.Wait();
  return paddle::Tensor(copy);
}

}  // namespace lightop
