// Proves that extents which are unknown until run time are equal. An add of two images that merely might have one
// shape may broadcast, and then it is no residual.
#pragma once

#include <map>
#include <tuple>

#include "ir.h"

namespace lightop::passes {

// It remembers values, so the program must not change during its life.
class Extents {
 public:
  bool have_one_shape(Value a, Value b) {
    if (!is_image(a) || !is_image(b)) return false;
    for (int axis = 0; axis < 4; ++axis) {
      if (of(a, axis) != of(b, axis)) return false;
    }
    return true;
  }

 private:
  // floor((symbol + offset) / divisor), a form that survives any run of strided windows. Symbol 0 is zero.
  struct Extent {
    int64_t symbol, offset, divisor;
    bool operator!=(const Extent& other) const {
      return std::tie(symbol, offset, divisor) != std::tie(other.symbol, other.offset, other.divisor);
    }
    bool is_one() const { return symbol == 0 && offset == 1; }
  };

  static constexpr int64_t kLargestDivisor = 1 << 20;

  Extent of(Value image, int axis) {
    if (const int64_t known = shape_of(image)[axis]; known >= 0) return {0, known, 1};
    const auto key = std::pair(image.impl(), axis);
    if (!found_.count(key)) {
      const std::optional<Extent> derived = derive(producer(image), axis);
      found_[key] = derived && !may_be_overwritten(image) ? *derived : Extent{++symbols_, 0, 1};
    }
    return found_[key];
  }

  std::optional<Extent> derive(const Operation* op, int axis) {
    if (!op || op->num_operands() == 0) return {};
    if (is_binary(op)) return broadcast(op->operand_source(0), op->operand_source(1), axis);
    if (kind(op) == "concat" || is_any(op, {"builtin.split", "builtin.slice"})) return beside_cut(op, axis);
    const Value x = op->operand_source(0);
    if (!is_image(x)) return {};
    if (kind(op) == "transpose") return of(x, permutation(op).at(axis));
    static const Names keep_shape{"channel_shuffle", "dropout", "group_norm", "layer_norm", "prelu", "softmax"};
    if (is_unary(op) || is_batch_norm(op) || is_any(op, keep_shape)) return of(x, axis);
    if (kind(op) == "mean") {
      const auto reduced = op->num_operands() > 1 ? constant_ints(op->operand_source(1)) : std::nullopt;
      return reduced ? std::optional(of(x, axis)) : std::nullopt;  // a reduced extent is known to be 1
    }
    const bool has_window = is_convolution(op) || kind(op) == "pool2d";
    if (axis == 0 && (has_window || is_resize(op) || is_transposed_convolution(op))) return of(x, 0);
    return has_window ? after_window(op, axis) : std::nullopt;
  }

  std::optional<Extent> broadcast(Value a, Value b, int axis) {
    auto aligned = [&](Value operand) -> Extent {
      if (is_image(operand)) return of(operand, axis);
      const int64_t extent = with_rank(shape_of(operand), 4)[axis];
      return extent >= 0 ? Extent{0, extent, 1} : Extent{++symbols_, 0, 1};
    };
    const Extent first = aligned(a), second = aligned(b);
    if (first.is_one()) return second;
    return first != second && !second.is_one() ? std::nullopt : std::optional(first);
  }

  // Along the other axes, a concat and the pieces of a split have the extents of their input.
  std::optional<Extent> beside_cut(const Operation* op, int axis) {
    const Operation* source = producer(op->operand_source(0));
    const Operation* cut = kind(op) == "concat" ? op : source;
    const bool is_understood = cut == op ? kind(source) == "builtin.combine" : is_any(cut, {"split", "split_with_num"});
    if (!is_understood || !is_image(source->operand_source(0))) return {};
    if (constant_image_axis(cut->operand_source(cut->num_operands() - 1)).value_or(axis) == axis) return {};
    return of(source->operand_source(0), axis);
  }

  std::optional<Extent> after_window(const Operation* op, int axis) {
    const int spatial = axis - (text(op, "data_format") == "NHWC" ? 1 : 2);
    const std::optional<Window> window = window_of(op);
    const Ints kernel =
        is_convolution(op) ? shape_of(op->operand_source(1)) : constant_ints(op->operand_source(1)).value_or(Ints{});
    if (spatial < 0 || spatial > 1 || !window || kernel.size() < 2 || flag(op, "adaptive")) return {};
    const int64_t taps = kernel[kernel.size() - 2 + spatial], stride = window->strides[spatial];
    const Extent size = of(op->operand_source(0), axis);
    if (taps < 0 || size.symbol == 0 || flag(op, "ceil_mode") || size.divisor * stride > kLargestDivisor) return {};
    const int64_t span = (taps - 1) * window->dilations[spatial] + 1;
    const int64_t slack = window->same ? -1 : window->pads[2 * spatial] + window->pads[2 * spatial + 1] - span;
    return Extent{size.symbol, size.offset + (slack + stride) * size.divisor, size.divisor * stride};
  }

  std::map<std::pair<const void*, int>, Extent> found_;
  int64_t symbols_ = 0;
};

}  // namespace lightop::passes
