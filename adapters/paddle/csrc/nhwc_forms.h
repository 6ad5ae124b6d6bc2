// Says which NCHW ops can work in NHWC, and how.
//
// On a GPU that is Paddle's own op. On the CPU, where those are slow, it is mostly one of lightop's.
#pragma once

#include <cstring>
#include <functional>

#include "planned_call.h"

namespace lightop::passes {

using Values = std::vector<Value>;

struct NhwcForm {
  std::vector<pir::OpOperand> inputs;  // the images that it reads
  Values outputs;                      // and those that it makes
  // Adds the ops that make the outputs from the inputs, all in NHWC.
  std::function<Values(const Values&)> add;
};

// Those of resize_op.cpp's op, for one of Paddle's.
inline pir::AttributeMap resize_attributes(const Operation* op, const char* format, Editor& editor) {
  Ints scale_bits;
  for (const double factor : numbers<double>(op, "scale"))
    std::memcpy(&scale_bits.emplace_back(), &factor, sizeof factor);
  const Ints size{static_cast<int64_t>(number(op, "out_h")), static_cast<int64_t>(number(op, "out_w"))};
  pir::Builder& builder = editor.builder();
  return {{"size", editor.int32_array(size)},
          {"scale_bits", editor.int64_array(scale_bits)},
          {"nearest", builder.bool_attr(kind(op) == "nearest_interp")},
          {"align_corners", builder.bool_attr(flag(op, "align_corners"))},
          {"align_mode", builder.int32_attr(number(op, "align_mode"))},
          {"format", builder.str_attr(format)}};
}

class NhwcForms {
 public:
  explicit NhwcForms(Editor& editor) : editor_(editor), builder_(editor.builder()) {}

  std::optional<NhwcForm> of(Operation* op) {
    if (op->num_operands() == 0 || op->num_results() == 0 || !uses_first_result_only(op)) return {};
    std::optional<NhwcForm> form = by_kind(op);
    auto can_change = [](Value image) { return is_image(image) && !may_be_overwritten(image); };
    if (!form || form->inputs.empty() || !std::all_of(form->outputs.begin(), form->outputs.end(), can_change))
      return {};
    for (const pir::OpOperand input : form->inputs) {
      if (!can_change(input.source())) return {};
    }
    return form;
  }

 private:
  // An input and a channel of it, for each channel of a result.
  struct Sources {
    void append(int64_t input, int64_t first, int64_t count, int64_t step = 1) {
      for (int64_t i = 0; i < count; ++i) inputs.push_back(input), channels.push_back(first + i * step);
    }
    Ints inputs, channels;
  };

  std::optional<NhwcForm> by_kind(Operation* op) {
    if (is_binary(op)) return binary(op);
    if (kind(op) == "concat") return concat(op);
    if (!is_image(op->operand_source(0))) return {};
    if (is_unary(op) || (kind(op) == "dropout" && flag(op, "is_test"))) return like(op, {});
    if (is_any(op, {"split", "split_with_num"})) return split(op);
    if (is_any(op, {"max", "mean", "sum"})) return reduction(op);
    if (text(op, "data_format") != "NCHW") return {};
    if (kind(op) == "prelu" && editor_.on_cpu() && text(op, "mode") != "element") {
      return like(op, {{"data_format", builder_.str_attr("NHWC")}});
    }
    const bool is_norm = kind(op) == "group_norm" || (is_batch_norm(op) && uses_running_statistics(op));
    if (!is_norm && !is_resize(op) && !is_any(op, {"pool2d", "channel_shuffle"})) return {};
    if (!editor_.on_cpu()) return like(op, {{"data_format", builder_.str_attr("NHWC")}});
    if (!suits_nhwc_ops(op->operand_source(0))) return {};
    return is_norm ? norm(op) : is_resize(op) ? resize(op) : kind(op) == "pool2d" ? pool(op) : shuffle(op);
  }

  bool suits_nhwc_ops(Value image) const {
    return editor_.on_cpu() && dtype_of(image) == DataType::FLOAT32 && is_image(image) && shape_of(image)[1] > 0;
  }

  pir::Type nhwc_type(Value image) const { return editor_.permuted_type(image, kToNhwc); }

  static NhwcForm one_to_one(Operation* op, std::function<Value(Value)> add) {
    return {{op->operand(0)}, {op->result(0)}, [=](const Values& inputs) { return Values{add(inputs[0])}; }};
  }

  // The same op on other operands.
  Value add_copy(const Operation* op, const Values& operands, pir::AttributeMap changes = {}) {
    changes.insert(op->attributes().begin(), op->attributes().end());
    std::vector<pir::Type> types;
    for (const Value result : op->results()) types.push_back(is_image(result) ? nhwc_type(result) : result.type());
    return editor_.add(op->name(), operands, changes, types)->result(0);
  }

  NhwcForm like(Operation* op, const pir::AttributeMap& changes) {
    return one_to_one(op, [=](Value x) {
      Values operands = op->operands_source();
      operands[0] = x;
      return add_copy(op, operands, changes);
    });
  }

  Value add_nhwc_op(const char* name, const Values& operands, const pir::AttributeMap& attributes, Value replaced) {
    return editor_.add(std::string("custom_op.lightop_nhwc_") + name, operands, attributes, {nhwc_type(replaced)})
        ->result(0);
  }

  std::optional<NhwcForm> binary(Operation* op) {
    auto is_scalar = [](Value operand) { return is_tensor(operand) && with_rank(shape_of(operand), 4) == Ints(4, 1); };
    auto stays = [=](Value operand) { return is_scalar(operand) && !is_image(operand); };
    NhwcForm form{{}, {op->result(0)}, {}};
    std::vector<bool> is_input;
    for (const pir::OpOperand operand : op->operands()) {
      const Value source = operand.source();
      is_input.push_back(!stays(source) && !(editor_.is_constant(source) && dtype_of(source) == DataType::FLOAT32));
      if (is_input.back()) form.inputs.push_back(operand);
    }
    form.add = [=](const Values& inputs) {
      Values operands = op->operands_source();
      for (size_t i = 0, next = 0; i < operands.size(); ++i) {
        operands[i] = is_input[i] ? inputs[next++] : is_scalar(operands[i]) ? operands[i] : nhwc_constant(operands[i]);
      }
      return Values{add_copy(op, operands)};
    };
    return form;
  }

  Value nhwc_constant(Value constant) {
    const Ints shape = with_rank(shape_of(constant), 4);
    const std::vector<float> values = editor_.read(constant);
    const int64_t channels = shape[1], pixels = shape[2] * shape[3];
    std::vector<float> moved(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const int64_t sample = i / (channels * pixels), channel = i / pixels % channels;
      moved[(sample * pixels + i % pixels) * channels + channel] = values[i];
    }
    return editor_.add_parameter(moved, permuted(shape, kToNhwc));
  }

  Value nhwc_axis(Value axis) {
    const Operation* full = producer(axis);
    pir::AttributeMap attributes = full->attributes();
    attributes["value"] = builder_.double_attr(kToNchw[*constant_image_axis(axis)]);
    return editor_.add(full->name(), {}, attributes, {axis.type()})->result(0);
  }

  std::optional<NhwcForm> concat(Operation* op) {
    const Operation* list = producer(op->operand_source(0));
    const int64_t axis = constant_image_axis(op->operand_source(1)).value_or(-1);
    if (kind(list) != "builtin.combine" || !list->result(0).HasOneUse() || axis < 0 || axis > 3) return {};
    const Values parts = list->operands_source();
    const bool gathers =
        axis == 1 && std::all_of(parts.begin(), parts.end(), [&](Value part) { return suits_nhwc_ops(part); });
    return NhwcForm{list->operands(), {op->result(0)}, [=](const Values& inputs) {
                      if (!gathers)
                        return Values{add_copy(op, {editor_.combine(inputs), nhwc_axis(op->operand_source(1))})};
                      Sources sources;
                      for (size_t i = 0; i < inputs.size(); ++i) sources.append(i, 0, shape_of(inputs[i])[3]);
                      return Values{add_gather(inputs, sources, op->result(0))};
                    }};
  }

  std::optional<NhwcForm> split(Operation* op) {
    const Value axis_operand = op->operand_source(op->num_operands() - 1);
    const int64_t axis = constant_image_axis(axis_operand).value_or(-1);
    const auto list_type = op->result(0).type().dyn_cast<pir::VectorType>();
    if (axis < 0 || axis > 3 || !list_type) return {};
    NhwcForm form{{op->operand(0)}, {}, {}};
    Ints piece_of_output;
    for (const Operation* user : users(op->result(0))) {
      if (!is_any(user, {"builtin.split", "builtin.slice"}) || user->GetParent() != op->GetParent()) return {};
      for (uint32_t i = 0; i < user->num_results(); ++i) {
        form.outputs.push_back(user->result(i));
        piece_of_output.push_back(kind(user) == "builtin.slice" ? number(user, "index") : i);
      }
    }
    bool gathers = axis == 1 && suits_nhwc_ops(op->operand_source(0));
    Ints starts{0};
    std::vector<pir::Type> piece_types;
    for (const pir::Type type : list_type.data()) {
      const Ints shape = common::vectorize(type.dyn_cast<pir::DenseTensorType>().dims());
      if (shape.size() != 4) return {};
      gathers = gathers && shape[1] > 0;
      starts.push_back(starts.back() + shape[1]);
      piece_types.push_back(editor_.tensor_type(permuted(shape, kToNhwc), dtype_of(op->operand_source(0))));
    }
    form.add = [=, outputs = form.outputs](const Values& inputs) {
      Values pieces;
      if (gathers) {
        for (size_t i = 0; i < outputs.size(); ++i) {
          Sources sources;
          sources.append(0, starts[piece_of_output[i]], shape_of(outputs[i])[1]);
          pieces.push_back(add_gather(inputs, sources, outputs[i]));
        }
        return pieces;
      }
      Values operands = op->operands_source();
      operands.front() = inputs[0], operands.back() = nhwc_axis(axis_operand);
      const pir::Type type = pir::VectorType::get(editor_.context(), piece_types);
      const Operation* all =
          builder_.Build<pir::SplitOp>(editor_.add(op->name(), operands, op->attributes(), {type})->result(0));
      for (const int64_t piece : piece_of_output) pieces.push_back(all->result(piece));
      return pieces;
    };
    return form;
  }

  std::optional<NhwcForm> shuffle(Operation* op) {
    const int64_t groups = number(op, "groups"), channels = shape_of(op->operand_source(0))[1];
    if (groups < 1 || channels % groups != 0) return {};
    Sources sources;
    for (int64_t i = 0; i < channels / groups; ++i) sources.append(0, i, groups, channels / groups);
    return one_to_one(op, [=](Value x) { return add_gather({x}, sources, op->result(0)); });
  }

  // Reads through the gathers that make its inputs, so that a concat, a shuffle and a split copy a channel once.
  Value add_gather(const Values& inputs, Sources sources, Value replaced) {
    Values images;
    std::vector<Sources> inner(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Operation* op = producer(inputs[i]);
      if (kind(op) == "custom_op.lightop_nhwc_gather") inner[i] = {numbers(op, "inputs"), numbers(op, "channels")};
    }
    for (size_t c = 0; c < sources.inputs.size(); ++c) {
      Value image = inputs[sources.inputs[c]];
      if (const Sources& earlier = inner[sources.inputs[c]]; !earlier.inputs.empty()) {
        image = producer(producer(image)->operand_source(0))->operand_source(earlier.inputs[sources.channels[c]]);
        sources.channels[c] = earlier.channels[sources.channels[c]];
      }
      if (std::find(images.begin(), images.end(), image) == images.end()) images.push_back(image);
      sources.inputs[c] = std::find(images.begin(), images.end(), image) - images.begin();
    }
    const pir::AttributeMap attributes{{"inputs", editor_.int32_array(sources.inputs)},
                                       {"channels", editor_.int32_array(sources.channels)}};
    return add_nhwc_op("gather", {editor_.combine(images)}, attributes, replaced);
  }

  NhwcForm pool_form(Operation* op, const Ints& size, const Window& window, const Names& switches) {
    pir::AttributeMap attributes{{"size", editor_.int32_array(size)},
                                 {"strides", editor_.int32_array(window.strides)},
                                 {"pads", editor_.int32_array(window.pads)},
                                 {"same", builder_.bool_attr(window.same)}};
    for (const char* name : {"is_max", "adaptive", "ceil_mode", "counts_padding"}) {
      attributes[name] = builder_.bool_attr(switches.count(name));
    }
    return one_to_one(op, [=](Value x) { return add_nhwc_op("pool", {x}, attributes, op->result(0)); });
  }

  std::optional<NhwcForm> pool(Operation* op) {
    const bool is_global = flag(op, "global_pooling"), is_max = text(op, "pooling_type") == "max";
    const Ints size = is_global ? Ints{1, 1} : constant_ints(op->operand_source(1)).value_or(Ints{});
    const std::optional<Window> window = window_of(op);
    if (!window || size.size() != 2 || (!is_max && text(op, "pooling_type") != "avg")) return {};
    Names switches;
    if (is_max) switches.insert("is_max");
    if (flag(op, "ceil_mode")) switches.insert("ceil_mode");
    if (is_global || flag(op, "adaptive")) {
      switches.insert("adaptive");
    } else if (!is_max && !flag(op, "exclusive")) {
      // Where a window passes the padding that the image has on both sides, Paddle's back ends count differently.
      const Ints& pads = window->pads;
      if (flag(op, "ceil_mode") || window->same || pads[0] != pads[1] || pads[2] != pads[3]) return {};
      switches.insert("counts_padding");
    }
    return pool_form(op, size, *window, switches);
  }

  std::optional<NhwcForm> reduction(Operation* op) {
    Ints axes = op->num_operands() > 1 ? constant_ints(op->operand_source(1)).value_or(Ints{}) : Ints{};
    for (int64_t& axis : axes) axis += axis < 0 ? 4 : 0;
    if (axes == Ints{1} && suits_nhwc_ops(op->operand_source(0)) && is_float32(op->result(0))) {
      const pir::AttributeMap attributes{{"operation", builder_.str_attr(kind(op))}};
      return one_to_one(op, [=](Value x) { return add_nhwc_op("reduce_channels", {x}, attributes, op->result(0)); });
    }
    if (kind(op) != "mean" || (axes != Ints{2, 3} && axes != Ints{3, 2})) return {};
    if (suits_nhwc_ops(op->operand_source(0))) return pool_form(op, {1, 1}, {{1, 1}, {}, Ints(4), false}, {"adaptive"});
    return one_to_one(op, [=](Value x) { return add_copy(op, {x, editor_.int_array({1, 2})}); });
  }

  std::optional<NhwcForm> resize(Operation* op) {
    return one_to_one(op, [=](Value x) {
      Values operands = op->operands_source();
      operands[0] = x;
      return add_nhwc_op("resize", operands, resize_attributes(op, "NHWC", editor_), op->result(0));
    });
  }

  std::optional<NhwcForm> norm(Operation* op) {
    const Ints shape = permuted(shape_of(op->operand_source(0)), kToNhwc);
    const bool is_batch = is_batch_norm(op);
    PlannedCall call{is_batch ? "bn_act_eval" : "groupnorm", {{"channel_axis", -1}, {"eps", number(op, "epsilon")}}};
    if (!is_batch) call.attributes["num_groups"] = number(op, "groups");
    auto operands_with = [=](Value x) {
      Values operands = op->operands_source();
      operands[0] = x;
      operands.resize(declared_op(call.op).inputs.size());
      std::replace_if(operands.begin(), operands.end(), std::not_fn(is_present), Value());
      return operands;
    };
    const Values operands = operands_with(op->operand_source(0));
    std::vector<TensorType> types(operands.begin(), operands.end());
    types[0].shape = shape;
    if (!call.ask_teller(editor_, types).profitable) return {};
    std::vector<pir::Type> statistics;
    if (is_batch) statistics.push_back(editor_.tensor_type({shape[3], 2}, DataType::FLOAT32));
    return one_to_one(op, [=](Value x) { return call.add_to(editor_, operands_with(x), shape, statistics); });
  }

  Editor& editor_;
  pir::Builder& builder_;
};

}  // namespace lightop::passes
