// Checks a call and hands it to OneFlow's interpreter.
#include <bitset>
#include <map>
#include <mutex>
#include <unordered_map>

#include "adapter.h"
#include "oneflow/core/framework/autocast.h"
#include "oneflow/core/framework/mutable_attr_map.h"
#include "oneflow/core/framework/op_builder.h"
#include "oneflow/core/framework/op_interpreter/op_interpreter_util.h"
#include "oneflow/core/framework/tensor_name_scope.h"
#include "oneflow/core/job/job_build_and_infer_ctx_mgr.h"
#include "oneflow/core/job/lazy_mode.h"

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
const of::one::OpExpr& expression_for(Frame& frame, const std::vector<size_t>& renewed) {
  using Presence = std::bitset<2 * kMaxArguments + 1>;
  const OpSpec& op = frame.op();
  Presence present;
  for (size_t i = 0; i < op.inputs.size(); ++i) present[i] = frame.input(i).dtype != LIGHTOP_NONE;
  for (size_t i = 0; i < op.outputs.size(); ++i) present[kMaxArguments + i] = frame.produces(i);
  present[2 * kMaxArguments] = !renewed.empty();

  // Never freed: expressions hold kernels, which must not be destroyed after OneFlow has shut down.
  static auto& expressions =
      *new std::map<const OpSpec*, std::unordered_map<Presence, std::shared_ptr<of::one::UserOpExpr>>>;
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  auto& expression = expressions[&op][present];
  if (!expression) {
    of::one::OpBuilder builder(type_name(op));
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      if (frame.input(i).dtype != LIGHTOP_NONE) builder.Input(op.inputs[i].name);
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (frame.produces(i)) builder.Output(op.outputs[i].name);
    }
    for (const size_t input : renewed) builder.Output(updated_name(op.inputs[input]));
    expression = builder.Build().GetPtrOrThrow();
  }
  return *expression;
}

of::AttrMap attr_map(Frame& frame, int64_t device_index) {
  const OpSpec& op = frame.op();
  thread_local std::map<const OpSpec*, std::unique_ptr<of::MutableAttrMap>> maps;
  auto& map = maps[&op];
  if (!map) {
    std::vector<std::string> names{kDeviceIndex};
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
  map->SetAttr(kDeviceIndex, device_index);
  return of::AttrMap(*map);
}

// Asks the core now whatever could later fail inside a kernel. Global tensors' placements are OneFlow's to check.
// Returns the value of kDeviceIndex.
int64_t check_call(Frame& frame, const TensorTuple& inputs) {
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
    const bool is_strided = frame.op().updates_inputs() && tensor->is_local() && tensor->is_eager();
    frame.set_input(i, nullptr, kOneFlowDtypes.to_core(tensor->dtype()->data_type()), shape->NumAxes(), shape->data(),
                    is_strided ? tensor->stride().GetPtrOrThrow()->data() : nullptr);
  }
  frame.infer();
  const of::DeviceType device =
      first->is_local() ? device_of(first)->enum_type() : first->parallel_desc().GetOrThrow()->device_type();
  const int64_t device_index = first->is_local() ? device_of(first)->device_id() : kNone;
  frame.workspace_size(context_before_launch(device, device_index));
  return device_index;
}

// Gradient accumulation hands each variable on through a `repeat`, which shares its memory.
bool is_variable(const std::string& blob) {
  const std::string producer = blob.substr(0, blob.find('/'));
  for (const of::OperatorConf& op : of::GetCurInferCtx().GetOrThrow()->job().net().op()) {
    if (op.name() != producer) continue;
    return op.has_variable_conf() ||
           (op.user_conf().op_type_name() == "repeat" && is_variable(op.user_conf().input().at("in").s(0)));
  }
  return false;
}

// A graph can update only variables, and OneFlow would end the process on anything else. An eager tensor becomes one
// when it is first used.
bool graph_can_update(const std::shared_ptr<of::one::Tensor>& tensor) {
  const std::string& blob = of::one::TensorNameScope::Global()->Lookup(tensor);
  return blob.empty() ? tensor->is_contiguous() : is_variable(blob);
}

// The inputs that get an output of updated_name().
std::vector<size_t> renewed_inputs(const OpSpec& op, const TensorTuple& inputs) {
  std::vector<size_t> renewed;
  for (size_t i = 0; of::LazyMode::is_enabled() && i < inputs.size(); ++i) {
    if (!op.inputs[i].is_mutable || !inputs[i]) continue;
    if (!graph_can_update(inputs[i])) {
      throw Refusal(LIGHTOP_INVALID_VALUE,
                    op.qualified_name() + ": " + op.inputs[i].name +
                        " is updated in place, so in a graph it must be a whole buffer that no earlier op has updated");
    }
    renewed.push_back(i);
  }
  return renewed;
}

}  // namespace

of::Maybe<TensorTuple> dispatch(Frame& frame, const TensorTuple& inputs) {
  const int64_t device_index = check_call(frame, inputs);
  const std::vector<size_t> renewed = renewed_inputs(frame.op(), inputs);
  const of::one::OpExpr& expression = expression_for(frame, renewed);
  TensorTuple given, produced(expression.output_size());
  for (const auto& tensor : inputs) {
    if (tensor) given.push_back(tensor);
  }
  const AutocastPause pause;
  JUST(of::one::OpInterpUtil::Dispatch(expression, given, &produced,
                                       of::one::OpExprInterpContext(attr_map(frame, device_index))));

  auto outputs = std::make_shared<TensorTuple>(frame.op().outputs.size());
  auto next = produced.begin();
  for (size_t i = 0; i < outputs->size(); ++i) {
    if (frame.produces(i)) (*outputs)[i] = *next++;
  }
  auto& names = *of::one::TensorNameScope::Global();
  for (const size_t input : renewed) names.Record(inputs[input], std::string(names.Lookup(*next++)));
  return outputs;
}

}  // namespace lightop
