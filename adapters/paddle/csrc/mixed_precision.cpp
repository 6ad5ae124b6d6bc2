// Tells Paddle's mixed-precision pass that the ops which the passes add can run in 16 bits.
//
// That pass casts the inputs of an op back to float32 unless its table of kernels has a 16-bit one of the op's name.
// A custom op is never run from that table, so these entries only state dtypes.
#include "planned_call.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

void declare_16_bit_kernels(const OpSpec& op, int form) {
  for (const DataType dtype : {DataType::FLOAT16, DataType::BFLOAT16}) {
    auto dtype_for = [&](const char* tensor) {
      return Names{"x", "packed", "residual", "y"}.count(tensor) ? dtype : DataType::FLOAT32;
    };
    phi::Kernel kernel(
        [](phi::KernelContext*) { PADDLE_THROW(common::errors::Unimplemented("lightop's ops are custom ops")); },
        nullptr);
    constexpr auto kAnyLayout = phi::DataLayout::ALL_LAYOUT;
    for (const InputSpec& input : op.inputs) {
      if (input.argument.since > form) break;
      kernel.mutable_args_def()->AppendInput(phi::Backend::GPU, kAnyLayout, dtype_for(input.name),
                                             typeid(const phi::DenseTensor&));
    }
    for (const OutputSpec& output : op.outputs) {
      kernel.mutable_args_def()->AppendOutput(phi::Backend::GPU, kAnyLayout, dtype_for(output.name),
                                              typeid(phi::DenseTensor*));
    }
    phi::KernelFactory::Instance().kernels()[custom_op_name(op, form)][{phi::Backend::GPU, kAnyLayout, dtype}] = kernel;
  }
}

// On loading and not in a pass, because a saved optimised model meets Paddle's pass without meeting ours.
const bool declared_16_bit_kernels = [] {
  const Names names{"conv2d_packed", "layernorm", "bias_gelu", "softmax", "log_softmax"};
  for (const Form form : kForms) {
    if (names.count(op_specs()[form.op].name)) declare_16_bit_kernels(op_specs()[form.op], form.number);
  }
  return true;
}();

}  // namespace

void let_results_follow_precision(Editor&) {}

}  // namespace lightop::passes
