// Changes a PIR program and its parameters, on behalf of a pass.
#pragma once

#include <numeric>

#include "ir.h"
#include "paddle/fluid/pir/dialect/operator/ir/op_attribute.h"
#include "paddle/pir/include/core/builder.h"
#include "paddle/pir/include/core/builtin_op.h"
#include "paddle/pir/include/pass/pass_registry.h"
#include "shared_weights.h"

namespace lightop::passes {

class Editor {
 public:
  Editor(pir::Pass& pass, Operation* module)
      : block_(module->region(0).front()),
        builder_(module->ir_context()),
        scope_(pir::GetScopeImpl(&pass)),
        place_(pass.Get<phi::Place>(pir::Pass::kPlaceAttr)),
        mixed_precision_(pass.Has("enable_gpu_mixed") && pass.Get<bool>("enable_gpu_mixed")) {}

  bool has_mixed_precision() const { return mixed_precision_ && !on_cpu(); }
  bool on_cpu() const { return place_.GetType() == phi::AllocationType::CPU; }
  int32_t device() const {
    return on_cpu() ? LIGHTOP_CPU : place_.GetType() == phi::AllocationType::GPU ? LIGHTOP_CUDA : LIGHTOP_UNKNOWN;
  }

  // Paddle lowers the precision after the passes, and does not tell them to which dtype. If that is bfloat16, it
  // changes their casts to suit.
  DataType dtype_at_run_time(Value value) const {
    const bool is_lowered = has_mixed_precision() && dtype_of(value) == DataType::FLOAT32;
    return is_lowered ? DataType::FLOAT16 : dtype_of(value);
  }

  // In order, with those inside control flow.
  std::vector<Operation*> ops() const {
    std::vector<Operation*> found;
    for (Operation& op : block_) op.Walk([&](Operation* inner) { found.push_back(inner); });
    return found;
  }

  // The parameter that the value is, apart from its shape, if nothing changes it.
  Operation* parameter_behind(Value value) const {
    Operation* op = producer(value);
    if (!is_tensor(value) || may_be_overwritten(value)) return nullptr;
    if (is_any(op, {"reshape", "squeeze", "unsqueeze"})) return parameter_behind(op->operand_source(0));
    return kind(op) == "builtin.parameter" ? op : nullptr;
  }

  bool is_constant(Value value) const {
    const Ints shape = shape_of(value);
    const DataType dtype = dtype_of(value);
    if (dtype != DataType::FLOAT32 && dtype != DataType::FLOAT16 && dtype != DataType::BFLOAT16) return false;
    if (std::count(shape.begin(), shape.end(), kUnknown) > 0) return false;
    const phi::DenseTensor* tensor = stored(parameter_behind(value));
    return tensor ? tensor->initialized() && tensor->numel() == element_count(shape) && tensor->dtype() == dtype
                  : constant_scalar(value).has_value();
  }

  // The elements of a value for which is_constant holds.
  std::vector<float> read(Value value) const {
    if (const auto scalar = constant_scalar(value)) return std::vector<float>(element_count(shape_of(value)), *scalar);
    auto copy = std::make_shared<phi::DenseTensor>();
    pir::TensorCopySync(*stored(parameter_behind(value)), copy.get(), phi::CPUPlace());
    const paddle::Tensor floats = paddle::Tensor(copy).cast(DataType::FLOAT32);
    return {floats.data<float>(), floats.data<float>() + floats.numel()};
  }

  // A parameter is never changed, because other ops may share it. Paddle moves the new one to the device.
  Value add_parameter(const paddle::Tensor& tensor) {
    std::string name;
    do name = "lightop_" + std::to_string(parameters_tried_++);
    while (pir::ScopeFindVar(scope_, name));
    phi::DenseTensor& parameter = *pir::VarGetMutable<phi::DenseTensor>(pir::ScopeVar(scope_, name));
    parameter = static_cast<phi::DenseTensor&>(*tensor.impl());
    if (on_cpu()) share_memory_with_equal(parameter);
    pir::Builder at_start(context(), &block_, block_.begin());
    Operation* op = at_start.Build<pir::ParameterOp>(name, tensor_type(tensor.shape(), tensor.dtype()));
    op->set_attribute("persistable", builder_.array_attr({builder_.bool_attr(true)}));
    return op->result(0);
  }

  Value add_parameter(const std::vector<float>& values, const Ints& shape) {
    paddle::Tensor tensor = paddle::empty(shape, DataType::FLOAT32, phi::CPUPlace());
    std::copy(values.begin(), values.end(), tensor.data<float>());
    return add_parameter(tensor);
  }

  pir::IrContext* context() const { return builder_.ir_context(); }
  pir::Builder& builder() { return builder_; }
  void insert_before(Operation* op) { builder_.set_insertion_point(op); }

  pir::Type tensor_type(const Ints& shape, DataType dtype) const {
    return pir::DenseTensorType::get(context(), pir::TranslateToIrDataType(dtype), common::make_ddim(shape),
                                     phi::DataLayout::NCHW, {}, 0);
  }

  pir::Type permuted_type(Value value, const Ints& order) const {
    return tensor_type(permuted(shape_of(value), order), dtype_of(value));
  }

  pir::Attribute int64_array(const Ints& values) {
    std::vector<pir::Attribute> elements;
    for (const int64_t value : values) elements.push_back(builder_.int64_attr(value));
    return builder_.array_attr(elements);
  }

  pir::Attribute int32_array(const Ints& values) {
    std::vector<pir::Attribute> elements;
    for (const int64_t value : values) elements.push_back(builder_.int32_attr(value));
    return builder_.array_attr(elements);
  }

  Operation* add(const std::string& name, const std::vector<Value>& operands, pir::AttributeMap attributes,
                 const std::vector<pir::Type>& results) {
    attributes["stop_gradient"] = builder_.array_attr({results.size(), builder_.bool_attr(true)});
    return builder_.Build(operands, attributes, results, context()->GetRegisteredOpInfo(name));
  }

  // Puts the op lightop_<name> in the place of one whose first result alone is used.
  void replace(Operation* op, const std::string& name, const std::vector<Value>& operands,
               const pir::AttributeMap& attributes) {
    insert_before(op);
    op->result(0).ReplaceAllUsesWith(
        add("custom_op.lightop_" + name, operands, attributes, {op->result(0).type()})->result(0));
    op->Erase();
  }

  Value transpose(Value value, const Ints& order) {
    return add("pd_op.transpose", {value}, {{"perm", int32_array(order)}}, {permuted_type(value, order)})->result(0);
  }

  Value cast(Value value, DataType dtype) {
    if (!value || dtype_of(value) == dtype) return value;
    const pir::AttributeMap attributes{{"dtype", pir::CreateDataTypeAttr(context(), dtype)}};
    return add("pd_op.cast", {value}, attributes, {tensor_type(shape_of(value), dtype)})->result(0);
  }

  Value reshape(Value value, const Ints& target, pir::Type type) {
    return add("pd_op.reshape", {value, int_array(target)}, {}, {type})->result(0);
  }

  Value combine(const std::vector<Value>& values) { return builder_.Build<pir::CombineOp>(values)->result(0); }

  Value int_array(const Ints& values) {
    const pir::AttributeMap attributes{{"value", int64_array(values)},
                                       {"dtype", pir::CreateDataTypeAttr(context(), DataType::INT64)},
                                       {"place", paddle::dialect::PlaceAttribute::get(context(), phi::CPUPlace())}};
    const pir::Type type = tensor_type({static_cast<int64_t>(values.size())}, DataType::INT64);
    return add("pd_op.full_int_array", {}, attributes, {type})->result(0);
  }

  // Erases ops, given in order, whose results nothing else uses.
  void erase(const std::vector<Operation*>& ops) {
    for (auto op = ops.rbegin(); op != ops.rend(); ++op) (*op)->Erase();
  }

  // Paddle's own passes would keep an unused parameter alive.
  void erase_unused() {
    static const Names without_effects{"builtin.combine",
                                       "builtin.parameter",
                                       "builtin.slice",
                                       "builtin.split",
                                       "cast",
                                       "custom_op.lightop_nhwc_gather",
                                       "divide",
                                       "flatten",
                                       "full",
                                       "full_int_array",
                                       "multiply",
                                       "pad",
                                       "pad3d",
                                       "reshape",
                                       "scale",
                                       "shape",
                                       "shape64",
                                       "slice",
                                       "split",
                                       "split_with_num",
                                       "squeeze",
                                       "stack",
                                       "transpose",
                                       "unbind",
                                       "unsqueeze"};
    Names dropped, kept;
    const std::vector<Operation*> all = ops();
    for (auto op = all.rbegin(); op != all.rend(); ++op) {
      const bool is_unused = is_any(*op, without_effects) && (*op)->use_empty();
      if (kind(*op) == "builtin.parameter") (is_unused ? dropped : kept).insert(text(*op, "parameter_name"));
      if (is_unused) (*op)->Erase();
    }
    // Only this predictor's own scope. A legacy model's weights are in its parent, where clones read them again.
    for (const std::string& name : pir::ScopeGetVarNames(scope_)) {
      if (!dropped.count(name) || kept.count(name)) continue;
      pir::Variable* variable = pir::ScopeFindVar(scope_, name);
      if (pir::VarIsType<phi::DenseTensor>(variable)) pir::VarGetMutable<phi::DenseTensor>(variable)->clear();
    }
  }

  static int64_t element_count(const Ints& shape) {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  }

 private:
  const phi::DenseTensor* stored(const Operation* parameter) const {
    pir::Variable* variable = parameter ? pir::ScopeFindVar(scope_, text(parameter, "parameter_name")) : nullptr;
    return variable && pir::VarIsType<phi::DenseTensor>(variable) ? pir::VarGetMutable<phi::DenseTensor>(variable)
                                                                  : nullptr;
  }

  pir::Block& block_;
  pir::Builder builder_;
  pir::Scope* scope_;
  phi::Place place_;
  bool mixed_precision_;
  int64_t parameters_tried_ = 0;
};

}  // namespace lightop::passes
