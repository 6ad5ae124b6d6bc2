// Checks a call and hands it to OneFlow's interpreter.
#include <map>
#include <mutex>

#include "adapter.h"
#include "oneflow/core/framework/autocast.h"
#include "oneflow/core/framework/mutable_attr_map.h"
#include "oneflow/core/framework/op_builder.h"
#include "oneflow/core/framework/op_interpreter/op_interpreter_util.h"

namespace lightop {
namespace {

using of::one::TensorTuple;

// Autocast would narrow float32 parameters, scales and saved statistics. The front end has chosen every dtype already.
struct AutocastPause {
  AutocastPause() { of::autocast::set_enabled(false); }
  ~AutocastPause() { of::autocast::set_enabled(was_enabled); }
  const bool was_enabled = of::autocast::is_enabled();
};

// An op expression fixes which tensors are present, so there is one for each combination that is used.
const of::one::OpExpr& expression_for(Frame& frame) {
  const OpSpec& op = frame.op();
  uint64_t present = 0;
  for (size_t i = 0; i < op.inputs.size(); ++i) present = present << 1 | (frame.input(i).dtype != LIGHTOP_NONE);
  for (size_t i = 0; i < op.outputs.size(); ++i) present = present << 1 | frame.produces(i);

  // Never freed: expressions hold kernels, which must not be destroyed after OneFlow has shut down.
  static auto& expressions = *new std::map<std::pair<const OpSpec*, uint64_t>, std::shared_ptr<of::one::UserOpExpr>>;
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  auto& expression = expressions[{&op, present}];
  if (!expression) {
    of::one::OpBuilder builder(type_name(op));
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (frame.input(i).dtype != LIGHTOP_NONE) builder.Input(op.inputs[i].name);
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (frame.produces(i)) builder.Output(op.outputs[i].name);
    }
    expression = builder.Build().GetPtrOrThrow();
  }
  return *expression;
}

of::AttrMap attr_map(Frame& frame) {
  const OpSpec& op = frame.op();
  thread_local std::map<const OpSpec*, std::unique_ptr<of::MutableAttrMap>> maps;
  auto& map = maps[&op];
  if (!map) {
    std::vector<std::string> names;
    for (const AttrSpec& attr : op.attrs) names.push_back(attr.name);
    map = std::make_unique<of::MutableAttrMap>(names);
  }
  for (size_t i = 0; i < op.attrs.size(); ++i) {
    const lightop_attr& attr = frame.attr(i);
    if (op.attrs[i].kind == AttrKind::kBool) {
      map->SetAttr(attr.name, attr.integer != 0);
    } else if (op.attrs[i].kind == AttrKind::kFloat) {
      map->SetAttr(attr.name, static_cast<float>(attr.real));
    } else {
      map->SetAttr(attr.name, attr.integer);
    }
  }
  return of::AttrMap(*map);
}

// Asks the core now whatever could later fail inside a kernel. Global tensors' placements are OneFlow's to check.
void check_call(Frame& frame, const TensorTuple& inputs) {
  const of::one::Tensor* first = nullptr;
  auto device_of = [](const of::one::Tensor* tensor) { return tensor->device().GetOrThrow(); };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const of::one::Tensor* tensor = inputs[i].get();
    if (!tensor) continue;
    if (!first) first = tensor;
    if (first->is_local() && tensor->is_local() && device_of(first) != device_of(tensor)) {
      throw wrong_device(frame.op(), i, device_of(first)->ToString(), device_of(tensor)->ToString());
    }
    const auto shape = tensor->shape();
    frame.set_input(i, nullptr, kOneFlowDtypes.to_core(tensor->dtype()->data_type()), shape->NumAxes(), shape->data());
  }
  frame.infer();
  const of::DeviceType device =
      first->is_local() ? device_of(first)->enum_type() : first->parallel_desc().GetOrThrow()->device_type();
  frame.workspace_size(context_before_launch(device));
}

}  // namespace

of::Maybe<TensorTuple> dispatch(Frame& frame, const TensorTuple& inputs) {
  check_call(frame, inputs);
  const of::one::OpExpr& expression = expression_for(frame);
  TensorTuple given, produced(expression.output_size());
  for (const auto& tensor : inputs) {
    if (tensor) given.push_back(tensor);
  }
  const AutocastPause pause;
  JUST(of::one::OpInterpUtil::Dispatch(expression, given, &produced, of::one::OpExprInterpContext(attr_map(frame))));

  auto outputs = std::make_shared<TensorTuple>(frame.op().outputs.size());
  auto next = produced.begin();
  for (size_t i = 0; i < outputs->size(); ++i) {
    if (frame.produces(i)) (*outputs)[i] = *next++;
  }
  return outputs;
}

}  // namespace lightop
