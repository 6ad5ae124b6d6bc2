// What the kernel needs from Paddle's tensors: plain memory and Paddle's threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <vector>

#include "frame.h"
#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "places.h"

namespace lightop {

using phi::DataType;

constexpr DtypeTable<DataType> kPaddleDtypes{
    {DataType::UNDEFINED, DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16, DataType::FLOAT64, DataType::INT8,
     DataType::UINT8, DataType::INT16, DataType::INT32, DataType::INT64, DataType::BOOL, DataType::COMPLEX64,
     DataType::COMPLEX128, DataType::UNDEFINED, DataType::FLOAT8_E4M3FN, DataType::FLOAT8_E5M2}};

// Not PD_CHECK, whose message the predictor loses.
template <class Body>
void with_paddle_errors(Body body) {
  try {
    body();
  } catch (const Refusal& refusal) {
    if (refusal.status == LIGHTOP_INVALID_VALUE) PADDLE_THROW(common::errors::InvalidArgument("%s", refusal.what()));
    if (refusal.status == LIGHTOP_INVALID_TYPE) PADDLE_THROW(common::errors::InvalidType("%s", refusal.what()));
    PADDLE_THROW(common::errors::PreconditionNotMet("%s", refusal.what()));
  }
}

// With oneDNN on, the predictor hands custom ops blocked memory as if it were plain.
inline paddle::Tensor in_plain_layout(const paddle::Tensor& tensor) {
  if (tensor.layout() != phi::DataLayout::ONEDNN) return tensor;
  // Found by name, because the wheel's oneDNN headers are incomplete and some wheels have no oneDNN.
  using Reorder = void (*)(const phi::DeviceContext&, const phi::DenseTensor&, int, phi::DenseTensor*);
  const phi::KernelKey key(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, tensor.dtype());
  const auto found = phi::KernelFactory::Instance().SelectKernelOrThrowError("onednn_to_paddle_layout", key);
  auto plain = std::make_shared<phi::DenseTensor>();
  found.kernel.GetVariadicKernelFn<Reorder>()(*paddle::experimental::DeviceContextPool::Instance().Get(tensor.place()),
                                              static_cast<const phi::DenseTensor&>(*tensor.impl()),
                                              static_cast<int>(phi::DataLayout::ANY), plain.get());
  return paddle::Tensor(plain);
}

// The adapter is linked to the OpenMP runtime that Paddle uses, so this obeys Paddle's thread count.
//
// A thread begins with the same share of every op, which it finds in its own cache, and then helps with the others':
// the predictor's garbage collector wakes after each op, and holds one of the threads up.
inline void run_on_paddle_threads(void*, int64_t count, lightop_task task, void* closure) {
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };
  std::vector<Share> shares(std::min<int64_t>(omp_get_max_threads(), count));
  const int64_t parts = shares.size();
#pragma omp parallel
  for (int64_t turn = 0; turn < parts; ++turn) {
    const int64_t part = (omp_get_thread_num() + turn) % parts;
    const int64_t first = count * part / parts, end = count * (part + 1) / parts;
    for (int64_t index; (index = first + shares[part].taken++) < end;) task(closure, index);
  }
}

inline lightop_context context_for(const phi::Place& place) {
  lightop_context context = make_context(is_gpu(place)   ? LIGHTOP_CUDA
                                         : is_cpu(place) ? LIGHTOP_CPU
                                                         : LIGHTOP_UNKNOWN,
                                         place.GetDeviceId());
  context.parallel_for = run_on_paddle_threads;
  if (is_gpu(place)) context.stream = stream_of(place);
  return context;
}

}  // namespace lightop
