// Tells Paddle's mixed-precision pass that lightop's ops can run in 16 bits.
//
// That pass casts the inputs of an op back to float32 unless its table of kernels has a 16-bit one of the op's name.
// A custom op is never run from that table, so these entries only state dtypes.
#include "forms.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

void declare_16_bit_kernel(const OpSpec& op, int form, DataType dtype) {
  constexpr auto kGpu = phi::Backend::GPU;
  constexpr auto kAnyLayout = phi::DataLayout::ALL_LAYOUT;
  // The pass leaves alone a tensor that is no float, whatever is said of it.
  auto dtype_for = [&](const auto& tensor) { return tensor.follows_precision ? dtype : DataType::FLOAT32; };
  phi::Kernel kernel(
      [](phi::KernelContext*) { PADDLE_THROW(common::errors::Unimplemented("lightop's ops are custom ops")); },
      nullptr);
  phi::KernelArgsDef& arguments = *kernel.mutable_args_def();
  auto add_output = [&](const auto& tensor) {
    arguments.AppendOutput(kGpu, kAnyLayout, dtype_for(tensor), typeid(phi::DenseTensor*));
  };
  std::for_each(op.outputs.begin(), op.outputs.end(), add_output);
  std::string name = custom_op_name(op, form), in_place_suffix;
  for (size_t i = 0; i < count_in_form(op.inputs, form); ++i) {
    arguments.AppendInput(kGpu, kAnyLayout, dtype_for(op.inputs[i]), typeid(const phi::DenseTensor&));
    if (!op.inputs[i].is_mutable) continue;
    add_output(op.inputs[i]);
    in_place_suffix = "_";
  }
  phi::KernelFactory::Instance().kernels()[name + in_place_suffix][{kGpu, kAnyLayout, dtype}] = kernel;
}

// On loading and not in a pass, because a saved optimised model meets Paddle's pass without meeting ours.
const bool declared_16_bit_kernels = [] {
  for (const Form form : kForms) {
    const OpSpec& op = op_specs()[form.op];
    if (!op.inputs[0].follows_precision) continue;
    for (const DataType dtype : {DataType::FLOAT16, DataType::BFLOAT16}) declare_16_bit_kernel(op, form.number, dtype);
  }
  return true;
}();

}  // namespace

// Paddle gives an op's result the type that the table says. It amends a cast's dtype to match, but not `out_dtype`.
void let_results_follow_precision(Editor& editor) {
  if (!editor.has_mixed_precision()) return;
  const std::string dialect = "custom_op.";
  for (Operation* op : editor.ops()) {
    if (op->name().rfind(dialect + "lightop_", 0) != 0 || !op->HasAttribute("out_dtype")) continue;
    if (!phi::KernelFactory::Instance().kernels().count(op->name().substr(dialect.size()))) continue;
    const double dtype = number(op, "out_dtype");
    if (dtype == LIGHTOP_FLOAT32 || dtype == LIGHTOP_FLOAT16 || dtype == LIGHTOP_BFLOAT16) {
      op->set_attribute("out_dtype", editor.builder().int32_attr(LIGHTOP_NONE));
    }
  }
}

}  // namespace lightop::passes
