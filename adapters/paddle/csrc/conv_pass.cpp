// Replaces each convolution that the teller wants, and what follows it, with one op on packed weights.
//
// The op works in NHWC, so in an NCHW model it stands between transposes, which the layout pass then removes.
#include <utility>

#include "channel_shuffle.h"
#include "extents.h"
#include "packed_weights.h"
#include "product_chain.h"
#include "report.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

bool is_nhwc_convolution(const Operation* conv) { return text(conv, "data_format") == "NHWC"; }

struct ConvChain : ProductChain {
  ConvChain(Operation* conv, const Editor& editor, Extents& extents, const Taken& taken)
      : ProductChain(conv,
                     ChannelAffine(is_nhwc_convolution(conv) ? 3 : 1,
                                   shape_of(conv->operand_source(1))[is_transposed_convolution(conv) ? 1 : 0]),
                     editor, taken,
                     [&](Value a, Value b) { return is_convolution(conv) && extents.have_one_shape(a, b); }),
        is_nhwc(is_nhwc_convolution(conv)) {}

  Operation* conv() const { return ops.front(); }

  bool is_nhwc;
};

// A transposed convolution whose patches tile the result is a pointwise one, with each pixel's channels then spread
// over its patch.
bool has_tiling_patches(const Operation* conv) {
  const Window window = *window_of(conv);
  const Ints weight = shape_of(conv->operand_source(1)), extra = numbers(conv, "output_padding");
  return window.strides == Ints{weight[2], weight[3]} && !window.same && window.pads == Ints(4, 0) &&
         window.dilations == Ints{1, 1} && number(conv, "groups") == 1 && extra == Ints(extra.size(), 0) &&
         constant_ints(conv->operand_source(2)) == Ints{};
}

// Why a convolution cannot be put to the teller at all, or null.
const char* obstacle_to_fusing(const Operation* conv, const Editor& editor) {
  const Value x = conv->operand_source(0), weight = conv->operand_source(1);
  const std::string format = text(conv, "data_format");
  if (!editor.is_constant(weight)) return "its weight is not a float32, float16 or bfloat16 constant";
  if (may_be_overwritten(x)) return "its input is changed in place";
  const bool is_understood = is_image(x) && is_image(weight) && Editor::element_count(shape_of(weight)) > 0 &&
                             window_of(conv) && number(conv, "groups") >= 1 && (format == "NCHW" || format == "NHWC");
  if (!is_understood) return "its shapes or options are not understood";
  if (is_convolution(conv)) return nullptr;
  if (!editor.on_cpu() || dtype_of(x) != DataType::FLOAT32) return "a transposed one must be float32 and on the CPU";
  return has_tiling_patches(conv) ? nullptr
                                  : "a transposed one must have its kernel's size as its stride, and no padding";
}

// A chain as the core's convolution sees it. Shapes are NHWC.
struct Problem {
  Problem(const ConvChain& chain, const Editor& editor)
      : x(nhwc_shape(chain, chain.conv()->operand_source(0))),
        weight(shape_of(chain.conv()->operand_source(1))),
        y(nhwc_shape(chain, chain.result())) {
    Window window = *window_of(chain.conv());
    if (is_transposed_convolution(chain.conv())) {
      patch = std::exchange(window.strides, {1, 1});
      weight = {patch[0] * patch[1] * weight[1], weight[0], 1, 1};
      y = {x[0], x[1], x[2], weight[0]};
    }
    bias = chain.bias(weight[0]);
    attributes = {{"same", window.same},          {"groups", number(chain.conv(), "groups")},
                  {"act", chain.activation.code}, {"act_param", chain.activation.parameter},
                  {"channel_axis", -1},           {"out_channels", weight[0]},
                  {"pack_version", kPackVersion}};
    auto set = [&](const std::vector<const char*>& names, const Ints& values) {
      for (size_t i = 0; i < names.size(); ++i) attributes[names[i]] = values[i];
    };
    set({"stride_h", "stride_w"}, window.strides);
    set({"pad_top", "pad_bottom", "pad_left", "pad_right"}, window.pads);
    set({"dilation_h", "dilation_w"}, window.dilations);
    if (chain.out_scale != 1 || chain.out_shift != 0) {
      attributes.insert({{"out_scale", chain.out_scale}, {"out_shift", chain.out_shift}});
    }
    // A stem gains more from running in bands with the layers after it, which Winograd's method rules out.
    constexpr int64_t kMostStemChannels = 15;
    const bool suits_winograd = weight[1] > kMostStemChannels && weight[2] == 3 && weight[3] == 3 &&
                                window.strides == Ints{1, 1} && window.dilations == Ints{1, 1} &&
                                number(chain.conv(), "groups") == 1;
    if (editor.on_cpu() && suits_winograd) attributes["winograd"] = true;
  }

  static Ints nhwc_shape(const ConvChain& chain, Value image) {
    return chain.is_nhwc ? shape_of(image) : permuted(shape_of(image), kToNhwc);
  }

  Ints x, weight, y;
  Ints patch;               // empty unless the convolution is transposed
  std::vector<float> bias;  // empty if it is zero
  std::map<std::string, double> attributes;
};

lightop_verdict verdict_on(const ConvChain& chain, const Editor& editor) {
  const Problem problem(chain, editor);
  const DataType dtype = editor.dtype_at_run_time(chain.conv()->operand_source(0));
  const TensorType bias = problem.bias.empty() ? TensorType() : TensorType({problem.weight[0]}, DataType::FLOAT32);
  const TensorType residual = chain.residual ? TensorType(problem.y, dtype) : TensorType();
  const Ints packed{problem.weight[0], problem.weight[2], problem.weight[3], problem.weight[1], 1};
  return PlannedCall{"conv2d_packed", problem.attributes}.ask_teller(
      editor, {{problem.x, dtype}, {packed, dtype}, bias, residual});
}

void fuse(const ConvChain& chain, Editor& editor, PackedWeights& weights) {
  const Problem problem(chain, editor);
  const Value x = chain.conv()->operand_source(0);
  const DataType dtype = editor.dtype_at_run_time(x);
  auto entering = [&](Value image) {
    return editor.cast(chain.is_nhwc ? image : editor.transpose(image, kToNhwc), dtype);
  };
  const WeightForm form = problem.patch.empty() ? WeightForm::kOutIn : WeightForm::kInOut;
  editor.insert_before(chain.ops.back());
  const std::vector<Value> inputs{
      entering(x),
      // Paddle folds this cast, after it has settled which 16-bit dtype to use.
      editor.cast(weights.of(chain.conv()->operand_source(1), form, chain.affine.scale), dtype),
      problem.bias.empty() ? Value() : editor.add_parameter(problem.bias, {problem.weight[0]}),
      chain.residual ? entering(chain.residual->source()) : Value()};
  Value y =
      editor.cast(PlannedCall{"conv2d_packed", problem.attributes}.add_to(editor, inputs, problem.y), dtype_of(x));
  if (!problem.patch.empty()) {
    const pir::AttributeMap patch{{"down", editor.builder().int32_attr(problem.patch[0])},
                                  {"across", editor.builder().int32_attr(problem.patch[1])}};
    const pir::Type type = editor.tensor_type(Problem::nhwc_shape(chain, chain.result()), dtype);
    y = editor.add("custom_op.lightop_nhwc_spread", {y}, patch, {type})->result(0);
  }
  chain.result().ReplaceAllUsesWith(chain.is_nhwc ? y : editor.transpose(y, kToNchw));
  editor.erase(chain.ops);
}

void report_convolution(const Operation* conv, const std::string& pattern, const Editor& editor, bool fused,
                        const char* reason) {
  const Value weight = conv->operand_source(1);
  const Operation* parameter = editor.parameter_behind(weight);
  report({"convolution", parameter ? text(parameter, "parameter_name") : "(computed)", shape_text(shape_of(weight)),
          pattern, fused ? "fused" : "left", reason});
}

}  // namespace

void fuse_convolutions(Editor& editor) {
  report_text.clear();
  for (const Operation* op : editor.ops()) {
    if (is_any(op, {"data", "feed"}))
      report({"input", text(op, "name"), shape_text(shape_of(op->result(0))),
              phi::DataTypeToString(dtype_of(op->result(0)))});
  }
  recognise_channel_shuffles(editor);
  std::vector<ConvChain> chains;
  Extents extents;
  std::set<Operation*> taken;
  for (Operation* op : editor.ops()) {
    if (!is_convolution(op) && !is_transposed_convolution(op)) continue;
    if (const char* obstacle = obstacle_to_fusing(op, editor)) {
      report_convolution(op, kind(op), editor, false, obstacle);
      continue;
    }
    ConvChain chain(op, editor, extents, taken);
    const lightop_verdict verdict = verdict_on(chain, editor);
    report_convolution(op, chain.pattern(), editor, verdict.profitable, verdict.reason);
    if (!verdict.profitable) continue;
    taken.insert(chain.ops.begin(), chain.ops.end());
    chains.push_back(std::move(chain));
  }
  PackedWeights weights(editor);
  for (const ConvChain& chain : chains) fuse(chain, editor, weights);
}

}  // namespace lightop::passes
