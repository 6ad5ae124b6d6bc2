// Replaces each convolution that the teller wants, and what follows it, with one op on packed weights.
//
// The op works in NHWC, so in an NCHW model it stands between transposes, which the layout pass then removes.
#include "channel_shuffle.h"
#include "conv_chain.h"
#include "planned_call.h"
#include "report.h"

namespace lightop::passes {
namespace {

// Output channels that lie side by side in a packed weight. The CPU's number suits every instruction set.
constexpr int kCpuLanes = 16, kGpuLanes = 1;
constexpr int kPackVersion = 1;

// Why a convolution cannot be put to the teller at all, or null.
const char* obstacle_to_fusing(const Operation* conv, const Editor& editor) {
  const Value x = conv->operand_source(0), weight = conv->operand_source(1);
  const std::string format = text(conv, "data_format");
  if (editor.is_in_control_flow(conv)) return "it is inside control flow";
  if (!editor.is_constant(weight)) return "its weight is not a float32, float16 or bfloat16 constant";
  if (may_be_overwritten(x)) return "its input is changed in place";
  const bool is_understood = is_image(x) && is_image(weight) && Editor::element_count(shape_of(weight)) > 0 &&
                             window_of(conv) && number(conv, "groups") >= 1 && (format == "NCHW" || format == "NHWC");
  return is_understood ? nullptr : "its shapes or options are not understood";
}

PlannedCall planned_convolution(const ConvChain& chain) {
  const Window window = *window_of(chain.conv());
  PlannedCall call{"conv2d_bias_act",
                   {{"same", window.same},
                    {"groups", number(chain.conv(), "groups")},
                    {"act", chain.activation.code},
                    {"act_param", chain.activation.parameter},
                    {"channel_axis", -1}}};
  auto set = [&](const std::vector<const char*>& names, const Ints& values) {
    for (size_t i = 0; i < names.size(); ++i) call.attributes[names[i]] = values[i];
  };
  set({"stride_h", "stride_w"}, window.strides);
  set({"pad_top", "pad_bottom", "pad_left", "pad_right"}, window.pads);
  set({"dilation_h", "dilation_w"}, window.dilations);
  return call;
}

Ints nhwc_shape(const ConvChain& chain, Value image) {
  return chain.is_nhwc ? shape_of(image) : permuted(shape_of(image), kToNhwc);
}

bool has_bias(const ConvChain& chain) {
  return std::any_of(chain.shift.begin(), chain.shift.end(), [](double shift) { return shift != 0; });
}

lightop_verdict verdict_on(const ConvChain& chain, const Editor& editor) {
  const Value x = chain.conv()->operand_source(0), weight = chain.conv()->operand_source(1);
  const DataType dtype = editor.dtype_at_run_time(x);
  const TensorType bias({shape_of(weight)[0]}, DataType::FLOAT32), result(nhwc_shape(chain, chain.result()), dtype);
  return planned_convolution(chain).ask_teller(editor, {{nhwc_shape(chain, x), dtype},
                                                        {shape_of(weight), dtype},
                                                        has_bias(chain) ? bias : TensorType(),
                                                        chain.residual ? result : TensorType()});
}

// Packs a weight once for each scale that is folded into it.
class PackedWeights {
 public:
  explicit PackedWeights(Editor& editor) : editor_(editor) {}

  Value of(Value weight, const std::vector<double>& scale) {
    Value& packed = packed_[{weight.impl(), scale}];
    if (packed) return packed;
    std::vector<float> values = editor_.read(weight);
    const size_t filter_size = values.size() / scale.size();
    for (size_t filter = 0; filter < scale.size(); ++filter) {
      for (size_t i = 0; i < filter_size; ++i) values[filter * filter_size + i] *= scale[filter];
    }
    const PlannedCall pack{
        "conv2d_pack",
        {{"lanes", editor_.on_cpu() ? kCpuLanes : kGpuLanes}, {"out_dtype", kPaddleDtypes.to_core(dtype_of(weight))}}};
    return packed = editor_.add_parameter(pack.evaluate(values, shape_of(weight)));
  }

 private:
  Editor& editor_;
  std::map<std::pair<const void*, std::vector<double>>, Value> packed_;
};

void fuse(const ConvChain& chain, Editor& editor, PackedWeights& weights) {
  const Value x = chain.conv()->operand_source(0);
  const DataType dtype = editor.dtype_at_run_time(x);
  const int64_t channels = chain.scale.size();
  auto entering = [&](Value image) {
    return editor.cast(chain.is_nhwc ? image : editor.transpose(image, kToNhwc), dtype);
  };
  editor.insert_before(chain.ops.back());
  const std::vector<Value> inputs{
      entering(x),
      // Paddle folds this cast, after it has settled which 16-bit dtype to use.
      editor.cast(weights.of(chain.conv()->operand_source(1), chain.scale), dtype),
      has_bias(chain) ? editor.add_parameter({chain.shift.begin(), chain.shift.end()}, {channels}) : Value(),
      chain.residual ? entering(chain.residual->source()) : Value()};
  PlannedCall call = planned_convolution(chain);
  call.op = "conv2d_packed";
  call.attributes.insert({{"out_channels", channels}, {"pack_version", kPackVersion}});
  const Value y = editor.cast(call.add_to(editor, inputs, nhwc_shape(chain, chain.result())), dtype_of(x));
  chain.result().ReplaceAllUsesWith(chain.is_nhwc ? y : editor.transpose(y, kToNchw));
  editor.erase(chain.ops);
}

void report_convolution(const std::vector<Operation*>& ops, const Editor& editor, bool fused, const char* reason) {
  const Value weight = ops[0]->operand_source(1);
  const Operation* parameter = editor.parameter_behind(weight);
  std::string pattern;
  for (const Operation* op : ops)
    pattern += (op == ops[0] ? "" : " + ") + (is_batch_norm(op) ? "batch_norm" : kind(op));
  report({"convolution", parameter ? text(parameter, "parameter_name") : "(computed)", shape_text(shape_of(weight)),
          pattern, fused ? "fused" : "left", reason});
}

void fuse_convolutions(Editor& editor) {
  report_text.clear();
  recognise_channel_shuffles(editor);
  std::vector<ConvChain> chains;
  Extents extents;
  std::set<Operation*> taken;
  for (Operation* op : editor.ops_at_any_depth()) {
    if (!is_convolution(op)) continue;
    if (const char* obstacle = obstacle_to_fusing(op, editor)) {
      report_convolution({op}, editor, false, obstacle);
      continue;
    }
    ConvChain chain(op, editor, extents, taken);
    const lightop_verdict verdict = verdict_on(chain, editor);
    report_convolution(chain.ops, editor, verdict.profitable, verdict.reason);
    if (!verdict.profitable) continue;
    taken.insert(chain.ops.begin(), chain.ops.end());
    chains.push_back(std::move(chain));
  }
  PackedWeights weights(editor);
  for (const ConvChain& chain : chains) fuse(chain, editor, weights);
}

constexpr char kConvPassName[] = "lightop_conv_pass";
const pir::PassRegistrar<ProgramPass<kConvPassName, fuse_convolutions>> conv_pass(kConvPassName);

}  // namespace
}  // namespace lightop::passes
