// A call of one of the core's ops from inside an op of the passes', on float32 memory of the CPU.
#pragma once

#include <cstring>

#include "forms.h"
#include "pass_ops.h"

namespace lightop::pass_ops {

class CoreCall {
 public:
  explicit CoreCall(const OpSpec& op) : frame(op) {}

  lightop_attr& attr(const char* name) { return frame.attr(index_in(frame.op().attrs, name)); }

  // Without strides it is dense.
  void set_input(const char* name, const float* data, const Ints& shape, const int64_t* strides = nullptr) {
    frame.set_input(index_in(frame.op().inputs, name), data, LIGHTOP_FLOAT32, shape.size(), shape.data(), strides);
  }

  // Checks the call.
  Ints result_shape() {
    with_paddle_errors([&] { frame.infer(); });
    const lightop_tensor& y = frame.output(0);
    return {y.shape, y.shape + y.rank};
  }

  // On Paddle's threads. The op must make one result.
  Floats run() {
    const Floats y(result_shape());
    frame.output(0).data = y.data;
    lightop_context context = context_for(phi::CPUPlace());
    with_paddle_errors([&] {
      context.workspace_size = frame.workspace_size(context);
      paddle::Tensor workspace;
      if (context.workspace_size > 0) {
        workspace = RecycledMemory::empty({static_cast<int64_t>(context.workspace_size)}, DataType::UINT8);
        context.workspace = workspace.data();
      }
      frame.run(context);
    });
    return y;
  }

  Frame frame;

 private:
  template <class Specs>
  static size_t index_in(const Specs& specs, const char* name) {
    size_t index = 0;
    while (std::strcmp(specs.at(index).name, name) != 0) ++index;
    return index;
  }
};

}  // namespace lightop::pass_ops
