// How a declared op appears to Paddle.
//
// Paddle runs a saved op only if it has every operand and attribute that is registered under its name, and nothing can
// amend it on loading. So each form of an op is a custom op of its own, and a call takes the earliest that can express
// it.
#pragma once

#include "tensors.h"

namespace lightop {

inline const OpSpec& declared_op(const std::string& name) {
  for (size_t row = 0; row < kOpCount; ++row) {
    if (op_specs()[row].name == name) return op_specs()[row];
  }
  throw Refusal(LIGHTOP_FAILED, "lightop: there is no op " + name);
}

inline std::string custom_op_name(const OpSpec& op, int form) {
  return std::string("lightop_") + op.name + (form == 1 ? "" : "_v" + std::to_string(form));
}

// The attribute `input_dtypes`, which Python writes. It has each input's dtype, or zero for an absent one, which also
// spares backward from keeping a tensor just for its dtype. Dygraph adds flags to those.
//
// Paddle would update a dense copy of a view, and then drop it. So dygraph passes only the first element of a view that
// is updated in place. The view's rank, extents and strides follow the dtypes, each split between two entries.
//
// Paddle also wants a gradient for each input, whether or not one comes for the output that it alone reaches. So
// dygraph notes such an input's extents in the same way, with strides of zero.
class InputNotes {
 public:
  InputNotes(const std::vector<int>& entries, size_t inputs) : entries_(entries), inputs_(inputs) {}

  int32_t dtype(size_t input) const { return entry(input) % kNeedsNoGradient; }
  bool needs_gradient(size_t input) const { return !(entry(input) & kNeedsNoGradient); }
  bool is_view(size_t input) const { return entry(input) & kIsView; }
  bool has_layout(size_t input) const { return entry(input) & (kIsView | kHasShape); }

  // Its extents, and then its strides.
  std::vector<int64_t> view_layout(size_t input) const {
    size_t next = inputs_;
    auto read = [&] {
      next += 2;
      return entries_.at(next - 2) * (int64_t{1} << 31) + entries_.at(next - 1);
    };
    std::vector<int64_t> layout;
    for (size_t i = 0; i <= input; ++i) {
      if (!has_layout(i)) continue;
      layout.resize(2 * read());
      std::generate(layout.begin(), layout.end(), read);
    }
    return layout;
  }

 private:
  static constexpr int kNeedsNoGradient = 1 << 8, kIsView = 1 << 9, kHasShape = 1 << 10;

  int entry(size_t input) const { return input < inputs_ ? entries_.at(input) : 0; }

  const std::vector<int>& entries_;
  size_t inputs_;
};

}  // namespace lightop
