// Replaces each product with a constant matrix on the CPU, and what follows it, with one op on packed weights.
#include "packed_weights.h"
#include "product_chain.h"
#include "report.h"
#include "rewrites.h"

namespace lightop::passes {
namespace {

bool is_linear_layer(const Operation* op, const Editor& editor) {
  if (!is_matmul(op) || flag(op, "transpose_x") || !std::isfinite(factor_of_matmul(op))) return false;
  const Value x = op->operand_source(0), weight = op->operand_source(1);
  return is_float32(x) && is_float32(weight) && shape_of(x).size() >= 2 && !may_be_overwritten(x) &&
         shape_of(weight).size() == 2 && editor.is_constant(weight) && Editor::element_count(shape_of(weight)) > 0;
}

int64_t outputs_of_linear(const Operation* op) {
  return shape_of(op->operand_source(1))[flag(op, "transpose_y") ? 0 : 1];
}

ProductChain linear_chain(Operation* op, const Editor& editor, const ProductChain::Taken& taken) {
  ChannelAffine start(shape_of(op->operand_source(0)).size() - 1, outputs_of_linear(op));
  start.scale.assign(start.scale.size(), factor_of_matmul(op));
  // Where unknown extents turn out to differ, the op broadcasts.
  return {op, start, editor, taken, [](Value a, Value b) { return shape_of(a) == shape_of(b); }};
}

void fuse_linear(const ProductChain& chain, Editor& editor, PackedWeights& weights) {
  const Operation* matmul = chain.ops.front();
  const int64_t outputs = outputs_of_linear(matmul);
  const WeightForm form = flag(matmul, "transpose_y") ? WeightForm::kOutIn : WeightForm::kInOut;
  const std::vector<float> bias = chain.bias(outputs);
  const std::vector<Value> inputs{matmul->operand_source(0),
                                  weights.of(matmul->operand_source(1), form, chain.affine.scale),
                                  bias.empty() ? Value() : editor.add_parameter(bias, {outputs}),
                                  chain.residual ? chain.residual->source() : Value()};
  pir::Builder& builder = editor.builder();
  editor.replace(chain.ops.back(), "packed_linear", inputs,
                 {{"outputs", builder.int64_attr(outputs)},
                  {"pack_version", builder.int32_attr(kPackVersion)},
                  {"act", builder.int32_attr(chain.activation.code)},
                  {"act_param", builder.float_attr(chain.activation.parameter)},
                  {"out_scale", builder.float_attr(chain.out_scale)},
                  {"out_shift", builder.float_attr(chain.out_shift)}});
  editor.erase({chain.ops.begin(), chain.ops.end() - 1});
}

}  // namespace

void fuse_linear_layers(Editor& editor) {
  std::vector<ProductChain> chains;
  ProductChain::Taken taken;
  for (Operation* op : editor.ops()) {
    if (!is_linear_layer(op, editor)) continue;
    const ProductChain& chain = chains.emplace_back(linear_chain(op, editor, taken));
    taken.insert(chain.ops.begin(), chain.ops.end());
    report({"row", chain.pattern(), shape_text(shape_of(op->operand_source(0))), "fused", "its weight is packed once"});
  }
  PackedWeights weights(editor);
  for (const ProductChain& chain : chains) fuse_linear(chain, editor, weights);
}

}  // namespace lightop::passes
