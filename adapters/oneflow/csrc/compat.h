// Declares what the OneFlow 0.9.0 wheel's headers expect from headers that it does not ship.
// No object of these classes is made here, so no layout is assumed.
#pragma once

#include <Python.h>

#include <functional>
#include <memory>
#include <vector>

#include "oneflow/core/framework/framework.h"

#define OF_PROFILER_RANGE_GUARD(name)
#define OF_PROFILER_RANGE_PUSH(name)
#define OF_PROFILER_RANGE_POP()

struct CUstream_st;

namespace oneflow {

class LocalDepObject;

struct GlobalProcessCtx {
  static int64_t LocalRank();
};

void AutoMemcpy(ep::Stream*, void* target, const void* source, size_t bytes, const MemoryCase&, const MemoryCase&);

namespace autograd {
struct GradMode {
  static bool is_enabled();
};
}  // namespace autograd

namespace intrusive {
template <typename T>
class shared_ptr;
}

namespace ep {
// Its own header needs those of cuBLAS, cuDNN, cuRAND and nvJPEG. Weak, for wheels without CUDA.
class CudaStream : public Stream {
 public:
  __attribute__((weak)) CUstream_st* cuda_stream() const;
};
}  // namespace ep

namespace one {

class FunctionAutoGradCaptureState;
class Tensor;
class TensorTuple;

struct AutogradCapturedTensor {
  static Maybe<Tensor> MakeTensor(const std::shared_ptr<Tensor>&);
};
struct AutogradFunctionBase {
  using FType = std::function<std::shared_ptr<TensorTuple>(const std::shared_ptr<FunctionAutoGradCaptureState>&,
                                                           const TensorTuple&)>;
};
Maybe<void> AddAccumulateFunctionNode(const std::shared_ptr<Tensor>&);

// From OneFlow's Python module.
extern PyTypeObject* PyTensorObject_Type;
PyObject* PyTensor_New(const std::shared_ptr<Tensor>&);
namespace functional {
std::vector<std::shared_ptr<Tensor>> PyUnpackTensorSequence(PyObject*);
}

}  // namespace one
}  // namespace oneflow
