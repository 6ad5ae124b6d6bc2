// One autograd node for all operators, wired by each one's GradientSpec.
//
// It is a plain Node, as PyTorch's own operators have. torch::autograd::Function would add several
// microseconds to each call, which is the margin between a fused norm and a built-in one.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <bitset>

#include "adapter.h"

namespace lightop {

using torch::autograd::variable_list;
using ArgumentSet = std::bitset<kMaxArguments>;
using Tensors = c10::SmallVector<at::Tensor, 12>;

// All that backward needs of a call, apart from its tensors.
struct RecordedCall {
  explicit RecordedCall(Operator target) : target(target) {}

  // The gradient op's inputs. `saved` lacks the outputs if they `were_edited`.
  Tensors operands(Tensors saved, bool were_edited, variable_list grad_outputs) const;
  variable_list run_gradient_op(Tensors operands, ArgumentSet wanted) const;

  Operator target;
  c10::SmallVector<c10::IValue, 8> attrs;
  c10::IValue output_shard, input_shard;
  c10::ScalarType input_dtypes[kMaxArguments] = {};
  int grad_places[kMaxArguments];  // of each output's gradient among those that the node gets, or kNone
};

// Has an edge for each of the op's inputs, present or not.
struct GradientNode final : torch::autograd::Node {
  explicit GradientNode(Operator target) : op(target.spec()), call(target) {}

  // Call it once the outputs have their history.
  void save(const Tensors& inputs, const c10::IValue* outputs);

  std::string name() const override { return op.qualified_name() + "_backward"; }
  void release_variables() override;
  variable_list apply(variable_list&& grad_outputs) override;

  // Compiled autograd's: the first adds to the key of its cache, and the second to its graph.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  variable_list apply_with_saved(const variable_list& grad_outputs,
                                 torch::dynamo::autograd::SwapSavedVariables& swap) override;

  const OpSpec& op;
  RecordedCall call;

 private:
  struct Saved {
    Saved(const at::Tensor& tensor, bool is_input, bool has_this_history)
        : variable(tensor, has_this_history), is_input(is_input), has_this_history(has_this_history) {}

    torch::autograd::SavedVariable variable;
    bool is_input, has_this_history;
  };
  struct Watched {
    c10::VariableVersion counter;
    uint32_t version;
  };

  bool outputs_were_edited() const;
  bool needs(const Saved& saved) const { return saved.is_input || !outputs_were_edited(); }
  Tensors unpacked();
  ArgumentSet wanted_inputs() const;
  Tensors zeros_with_input_history() const;

  std::vector<Saved> saved_;
  c10::SmallVector<Watched, 1> watched_;  // the saved outputs that could be made again
};

}  // namespace lightop
