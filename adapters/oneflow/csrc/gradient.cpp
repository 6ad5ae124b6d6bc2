// One gradient function for all operators, wired by each one's GradientSpec. It serves eager mode and nn.Graph.
#include "adapter.h"
#include "oneflow/core/framework/op_expr.h"
#include "oneflow/core/framework/op_expr_grad_function.h"
#include "oneflow/core/framework/op_interpreter.h"

namespace lightop {
namespace {

using of::one::TensorTuple;

class GradientFunction final : public of::one::OpExprGradFunctionIf {
 public:
  explicit GradientFunction(const OpSpec& op) : op_(op) {}

  // OneFlow's tuples hold only the tensors that are present. This notes where each declared one is.
  of::Maybe<void> Init(const of::one::OpExpr& expression) override {
    const auto& user_expression = dynamic_cast<const of::one::UserOpExpr&>(expression);
    auto place = [](const auto& names, const char* name) {
      const auto found = std::find_if(names.begin(), names.end(), [&](const auto& pair) { return pair.first == name; });
      return found == names.end() ? kNone : static_cast<int>(found - names.begin());
    };
    for (const InputSpec& input : op_.inputs) {
      input_places_.push_back(place(user_expression.indexed_input_pairs(), input.name));
    }
    for (const OutputSpec& output : op_.outputs) {
      output_places_.push_back(place(user_expression.indexed_output_pairs(), output.name));
    }
    return of::Maybe<void>::Ok();
  }

  std::shared_ptr<of::one::AutoGradCaptureState> MakeCustomState() const override { return std::make_shared<State>(); }

  of::Maybe<void> CaptureIf(of::one::AutoGradCaptureState* captured, const TensorTuple& inputs,
                            const TensorTuple& outputs, const of::one::OpExprInterpContext& context) const override {
    State& state = static_cast<State&>(*captured);
    auto get = [&](const char* name, auto type) { return context.attrs.GetAttr<decltype(type)>(name).GetOrThrow(); };
    for (size_t i = 0; i < op_.attrs.size(); ++i) read_attr(op_.attrs[i], get, state.attrs[i]);
    for (const auto& input : inputs) {
      const bool wanted = input->requires_grad();
      state.wanted_dtypes.push_back(wanted ? kOneFlowDtypes.to_core(input->dtype()->data_type()) : LIGHTOP_NONE);
    }
    for (const Source& source : op_.gradient.sources) {
      const int place = (source.kind == Source::kInput ? input_places_ : output_places_)[source.index];
      if (source.kind == Source::kOutputGrad || place == kNone) continue;
      // Detached, or a saved output would own the node that owns it.
      state.SaveTensorForBackward(JUST((source.kind == Source::kInput ? inputs : outputs)[place]->detach()));
    }
    // The engine makes a tensor of zeros for each unused output that requires a gradient.
    for (size_t place = 0; place < outputs.size(); ++place) {
      const size_t output = std::find(output_places_.begin(), output_places_.end(), place) - output_places_.begin();
      if (output == op_.outputs.size() || !takes_gradient(state, output))
        JUST(outputs[place]->set_requires_grad(false));
    }
    return of::Maybe<void>::Ok();
  }

  of::Maybe<void> ApplyIf(const of::one::AutoGradCaptureState* captured, const TensorTuple& output_grads,
                          TensorTuple* input_grads) const override {
    const State& state = static_cast<const State&>(*captured);
    const OpSpec& gradient = op_specs()[op_.gradient.op];
    // The saved tensors are detached, so a second differentiation could only go wrong silently.
    if (of::autograd::GradMode::is_enabled()) return of::Error::RuntimeError() << no_gradient_message(gradient);

    TensorTuple inputs;
    auto next_saved = state.SavedTensors().begin();
    for (const Source& source : op_.gradient.sources) {
      const int place = (source.kind == Source::kInput ? input_places_ : output_places_)[source.index];
      if (source.kind == Source::kOutputGrad) {
        inputs.push_back(place != kNone && takes_gradient(state, source.index) ? output_grads[place] : nullptr);
      } else {
        inputs.push_back(place != kNone ? *next_saved++ : nullptr);
      }
    }
    Frame frame(gradient);
    for (const SharedAttr attr : op_.gradient.attrs) {
      frame.attr(attr.in_gradient).integer = state.attrs[attr.in_forward].integer;
      frame.attr(attr.in_gradient).real = state.attrs[attr.in_forward].real;
    }
    input_grads->resize(state.wanted_dtypes.size());
    bool needs_kernel = false;
    for (const Target target : op_.gradient.targets) {
      const int place = input_places_[target.input];
      int32_t dtype = place == kNone ? LIGHTOP_NONE : state.wanted_dtypes[place];
      if (dtype != LIGHTOP_NONE && target.input == op_.gradient.addend) {
        (*input_grads)[place] = inputs[0];
        dtype = LIGHTOP_NONE;
      }
      frame.attr(target.dtype_attr).integer = dtype;
      needs_kernel |= dtype != LIGHTOP_NONE;
    }
    if (!needs_kernel) return of::Maybe<void>::Ok();

    const auto grads = JUST(dispatch(frame, inputs));
    for (size_t i = 0; i < grads->size(); ++i) {
      if ((*grads)[i]) (*input_grads)[input_places_[op_.gradient.targets[i].input]] = (*grads)[i];
    }
    return of::Maybe<void>::Ok();
  }

 private:
  struct State : of::one::AutoGradCaptureState {
    lightop_attr attrs[kMaxArguments] = {};
    std::vector<int32_t> wanted_dtypes;  // of each present input's gradient
  };

  bool takes_gradient(const State& state, size_t output) const {
    const OutputSpec& spec = op_.outputs[output];
    return spec.differentiable && (spec.gradient_switch == kNone || state.attrs[spec.gradient_switch].integer);
  }

  const OpSpec& op_;
  std::vector<int> input_places_, output_places_;
};

// Fails in backward. Without it, OneFlow would refuse the forward call of any input that requires a gradient.
class NoGradient final : public of::one::OpExprGradFunctionIf {
 public:
  explicit NoGradient(const OpSpec& op) : op_(op) {}

  of::Maybe<void> Init(const of::one::OpExpr&) override { return of::Maybe<void>::Ok(); }

  std::shared_ptr<of::one::AutoGradCaptureState> MakeCustomState() const override {
    return std::make_shared<of::one::AutoGradCaptureState>();
  }

  of::Maybe<void> CaptureIf(of::one::AutoGradCaptureState*, const TensorTuple&, const TensorTuple&,
                            const of::one::OpExprInterpContext&) const override {
    return of::Maybe<void>::Ok();
  }

  of::Maybe<void> ApplyIf(const of::one::AutoGradCaptureState*, const TensorTuple&, TensorTuple*) const override {
    return of::Error::RuntimeError() << no_gradient_message(op_);
  }

 private:
  const OpSpec& op_;
};

}  // namespace

void register_gradients() {
  using Factory = of::AutoRegistrationFactory<std::string, of::one::OpExprGradFunctionIf>;
  for (const OpSpec& op : op_specs()) {
    Factory::CreatorRegisterType(type_name(op), [&op]() -> of::one::OpExprGradFunctionIf* {
      if (op.gradient.op == kNone) return new NoGradient(op);
      return new GradientFunction(op);
    });
  }
}

}  // namespace lightop
