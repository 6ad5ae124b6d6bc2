// Folds a run of batch norms, and of products and sums with constants, into one scale and shift for each channel.
#pragma once

#include "editor.h"

namespace lightop::passes {

class ChannelAffine {
 public:
  using Channels = std::vector<double>;

  ChannelAffine(size_t axis, int64_t channels) : axis(axis), scale(channels, 1), shift(channels, 0) {}

  // Takes in `op`, which reads x, if it only scales and shifts each channel by constants.
  bool fold(const Operation* op, Value x, const Editor& editor) {
    if (!op || op->num_results() == 0 || dtype_of(op->result(0)) != dtype_of(x)) return false;
    const size_t count = scale.size();
    if (is_batch_norm(op)) return fold_batch_norm(op, x, editor);
    if (kind(op) == "scale" && op->operand_source(0) == x) {
      const double factor = constant_scalar(op->operand_source(1)).value_or(NAN), bias = number(op, "bias");
      return apply(Channels(count, factor), Channels(count, flag(op, "bias_after_scale") ? bias : bias * factor));
    }
    if (!is_any(op, {"add", "multiply"})) return false;
    const Value other = op->operand_source(op->operand_source(0) == x);
    // Broadcasting lines shapes up at the last axis, so beside NCHW a plain [C] runs along the width.
    Ints per_channel(shape_of(x).size(), 1);
    const Ints shape = with_rank(shape_of(other), per_channel.size());
    if (shape != per_channel) per_channel[axis] = count;
    if (shape != per_channel || !editor.is_constant(other)) return false;
    const std::vector<float> stored = editor.read(other);
    const Channels values =
        stored.size() == count ? Channels(stored.begin(), stored.end()) : Channels(count, stored[0]);
    return kind(op) == "add" ? apply(Channels(count, 1), values) : apply(values, Channels(count, 0));
  }

  size_t axis;
  Channels scale, shift;

 private:
  bool fold_batch_norm(const Operation* op, Value x, const Editor& editor) {
    if (op->operand_source(0) != x || !uses_running_statistics(op) || !uses_first_result_only(op)) return false;
    if (axis != (text(op, "data_format").rfind("NC", 0) == 0 ? 1 : shape_of(x).size() - 1)) return false;
    const size_t count = scale.size();
    enum { kMean, kVariance, kWeight, kBias };
    std::vector<float> stored[] = {{}, {}, std::vector<float>(count, 1), std::vector<float>(count, 0)};
    for (const int index : {kMean, kVariance, kWeight, kBias}) {
      const Value operand = op->operand_source(1 + index);
      if (is_present(operand))
        stored[index] = editor.is_constant(operand) ? editor.read(operand) : std::vector<float>{};
      if (stored[index].size() != count) return false;
    }
    Channels factors(count), addends(count);
    for (size_t c = 0; c < count; ++c) {
      factors[c] = stored[kWeight][c] / std::sqrt(stored[kVariance][c] + number(op, "epsilon"));
      addends[c] = stored[kBias][c] - stored[kMean][c] * factors[c];
    }
    return apply(factors, addends);
  }

  bool apply(const Channels& factors, const Channels& addends) {
    // An infinite factor in the weights would turn the padding's zeros into NaNs.
    for (size_t c = 0; c < scale.size(); ++c) {
      if (!std::isfinite(static_cast<float>(factors[c] * scale[c])) || std::isnan(addends[c])) return false;
    }
    for (size_t c = 0; c < scale.size(); ++c) {
      scale[c] *= factors[c];
      shift[c] = shift[c] * factors[c] + addends[c];
    }
    return true;
  }
};

}  // namespace lightop::passes
