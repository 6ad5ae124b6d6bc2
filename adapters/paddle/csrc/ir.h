// Reads a PIR program. Ops are matched by name, because Paddle's generated op classes take minutes to compile.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "paddle/fluid/pir/utils/general_functions.h"
#include "paddle/pir/include/core/builtin_attribute.h"
#include "paddle/pir/include/core/builtin_type.h"
#include "paddle/pir/include/core/operation.h"
#include "tensors.h"

namespace lightop::passes {

using pir::Operation;
using pir::Value;
using Ints = std::vector<int64_t>;
using Names = std::set<std::string>;

constexpr int64_t kUnknown = LIGHTOP_UNKNOWN;

// The op's name, less the prefix of Paddle's own dialect. Empty for no op.
inline std::string kind(const Operation* op) {
  const std::string name = op ? op->name() : "", prefix = "pd_op.";
  return name.rfind(prefix, 0) == 0 ? name.substr(prefix.size()) : name;
}

inline bool is_any(const Operation* op, const Names& kinds) { return kinds.count(kind(op)) > 0; }
inline bool is_convolution(const Operation* op) { return is_any(op, {"conv2d", "depthwise_conv2d"}); }
inline bool is_transposed_convolution(const Operation* op) { return kind(op) == "conv2d_transpose"; }
inline bool is_batch_norm(const Operation* op) { return is_any(op, {"batch_norm", "batch_norm_"}); }
inline bool is_resize(const Operation* op) { return is_any(op, {"nearest_interp", "bilinear_interp"}); }
inline bool is_matmul(const Operation* op) { return is_any(op, {"matmul", "legacy_matmul"}); }
inline bool is_shape(const Operation* op) { return is_any(op, {"shape", "shape64"}); }

// Each element of the first result depends on the same element of the first operand, and on scalars.
inline bool is_unary(const Operation* op) {
  static const Names kinds{
      "abs",       "assign",   "cast",       "celu",     "clip",     "elu",  "erf",    "exp",   "gelu",  "hardsigmoid",
      "hardswish", "hardtanh", "leaky_relu", "log",      "mish",     "pow",  "relu",   "relu6", "rsqrt", "scale",
      "selu",      "sigmoid",  "silu",       "softplus", "softsign", "sqrt", "square", "swish", "tanh"};
  return is_any(op, kinds);
}

inline bool is_binary(const Operation* op) {
  static const Names kinds{"add", "divide", "elementwise_pow", "maximum", "minimum", "multiply", "subtract"};
  return is_any(op, kinds);
}

// The width of a number differs between ops, and between old and new files.
inline double as_number(pir::Attribute attribute) {
  if (auto value = attribute.dyn_cast<pir::Int32Attribute>()) return value.data();
  if (auto value = attribute.dyn_cast<pir::Int64Attribute>()) return value.data();
  if (auto value = attribute.dyn_cast<pir::FloatAttribute>()) return value.data();
  if (auto value = attribute.dyn_cast<pir::DoubleAttribute>()) return value.data();
  if (auto value = attribute.dyn_cast<pir::BoolAttribute>()) return value.data();
  return NAN;
}

inline double number(const Operation* op, const char* name) { return as_number(op->attribute(name)); }
inline bool flag(const Operation* op, const char* name) { return number(op, name) == 1; }

// What a matmul multiplies its result by.
inline double factor_of_matmul(const Operation* op) { return kind(op) == "matmul" ? 1 : number(op, "alpha"); }

inline std::string text(const Operation* op, const char* name) {
  const auto attribute = op->attribute<pir::StrAttribute>(name);
  return attribute ? attribute.AsString() : "";
}

template <class Number = int64_t>
std::vector<Number> numbers(const Operation* op, const char* name) {
  std::vector<Number> values;
  if (const auto array = op->attribute<pir::ArrayAttribute>(name)) {
    for (const pir::Attribute element : array.AsVector()) values.push_back(as_number(element));
  }
  return values;
}

inline bool is_present(Value value) { return value && value.type(); }
inline bool is_tensor(Value value) { return is_present(value) && value.type().isa<pir::DenseTensorType>(); }
inline Operation* producer(Value value) { return value ? value.defining_op() : nullptr; }
inline Ints shape_of(Value value) { return is_tensor(value) ? pir::GetShapeFromValue(value) : Ints{}; }
inline DataType dtype_of(Value value) { return is_tensor(value) ? pir::GetValueDtype(value) : DataType::UNDEFINED; }
inline bool is_float32(Value value) { return dtype_of(value) == DataType::FLOAT32; }
inline bool is_image(Value value) { return shape_of(value).size() == 4; }

// Whether the tensor is known to be so small that the cost of a call decides, which is less for Paddle's own ops.
inline bool is_small(Value value) {
  constexpr double kFewElements = 4096;
  double elements = 1;
  for (const int64_t extent : shape_of(value)) elements *= extent < 0 ? kFewElements : extent;
  return elements < kFewElements;
}

inline std::vector<Operation*> users(Value value) {
  std::vector<Operation*> found;
  for (auto use = value.use_begin(); use != value.use_end(); ++use) found.push_back(use->owner());
  return found;
}

inline Operation* only_user(Value value) {
  Operation* user = value.HasOneUse() ? value.first_use().owner() : nullptr;
  return user && producer(value) && user->GetParent() == producer(value)->GetParent() ? user : nullptr;
}

inline bool uses_first_result_only(const Operation* op) {
  const std::vector<Value> results = op->results();
  return std::all_of(results.begin() + 1, results.end(), [](Value result) { return result.use_empty(); });
}

inline bool uses_running_statistics(const Operation* batch_norm) {
  return flag(batch_norm, "use_global_stats") ||
         (flag(batch_norm, "is_test") && !flag(batch_norm, "trainable_statistics"));
}

// Whether an in-place op or a loop may change the value, so that it matters when it is read.
inline bool may_be_overwritten(Value value) {
  for (auto use = value.use_begin(); use != value.use_end(); ++use) {
    const Operation* user = use->owner();
    if (kind(user) == "while") return true;  // its variables share the memory of the values they start from
    if (user->name().back() != '_') continue;
    if (!is_batch_norm(user) || (use->index() > 0 && !uses_running_statistics(user))) return true;
  }
  return false;
}

// The value of a tensor that is filled with one number.
inline std::optional<double> constant_scalar(Value value) {
  if (kind(producer(value)) != "full" || may_be_overwritten(value)) return {};
  const double scalar = number(producer(value), "value");
  return std::isnan(scalar) ? std::nullopt : std::optional(scalar);
}

inline std::optional<Ints> constant_ints(Value value) {
  if (kind(producer(value)) != "full_int_array" || may_be_overwritten(value)) return {};
  return numbers(producer(value), "value");
}

// The axis of an image that a constant operand names, counted from the front.
inline std::optional<int64_t> constant_image_axis(Value value) {
  const std::optional<double> axis = constant_scalar(value);
  return axis ? std::optional<int64_t>(*axis < 0 ? *axis + 4 : *axis) : std::nullopt;
}

// The shape with ones in front, as broadcasting sees it.
inline Ints with_rank(Ints shape, size_t rank) {
  if (shape.size() < rank) shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

inline Ints permuted(const Ints& shape, const Ints& order) {
  Ints result;
  for (const int64_t axis : order) result.push_back(shape.at(axis));
  return result;
}

// A transpose's order of axes, none negative. Empty for any other op.
inline Ints permutation(const Operation* op) {
  Ints order = kind(op) == "transpose" ? numbers(op, "perm") : Ints{};
  for (int64_t& axis : order) axis += axis < 0 ? order.size() : 0;
  return order;
}

inline const Ints kToNhwc{0, 2, 3, 1}, kToNchw{0, 3, 1, 2};

// The axes [first, end) whose extents a slice takes from the shape of a tensor.
struct ShapeSlice {
  Value tensor;
  int64_t first, end;
};

inline std::optional<ShapeSlice> as_shape_slice(const Operation* op) {
  if (kind(op) != "slice" || !is_shape(producer(op->operand_source(0)))) return {};
  const auto starts = constant_ints(op->operand_source(1)), ends = constant_ints(op->operand_source(2));
  if (!starts || !ends || starts->size() != 1 || ends->size() != 1) return {};
  const Value tensor = producer(op->operand_source(0))->operand_source(0);
  const int64_t rank = shape_of(tensor).size();
  auto in_range = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  return ShapeSlice{tensor, in_range(starts->front()), in_range(ends->front())};
}

// How a convolution or a pool steps over the image.
struct Window {
  Ints strides, dilations;
  Ints pads;  // before and after each axis: top, bottom, left, right
  bool same;
};

inline std::optional<Window> window_of(const Operation* op) {
  const std::string algorithm = text(op, "padding_algorithm");
  Window window{numbers(op, "strides"), numbers(op, "dilations"), numbers(op, "paddings"), algorithm == "SAME"};
  const size_t axes = is_any(op, {"conv3d", "conv3d_transpose"}) ? 3 : 2;
  if (window.pads.size() == axes)
    window.pads = permuted(window.pads, axes == 2 ? Ints{0, 0, 1, 1} : Ints{0, 0, 1, 1, 2, 2});
  if (window.same || algorithm == "VALID") window.pads.assign(2 * axes, 0);
  // Paddle ignores the dilation of a convolution with SAME padding.
  if (window.same || kind(op) == "pool2d") window.dilations.assign(axes, 1);
  const bool is_valid = window.strides.size() == axes && window.dilations.size() == axes &&
                        window.pads.size() == 2 * axes &&
                        *std::min_element(window.strides.begin(), window.strides.end()) > 0;
  return is_valid ? std::optional(window) : std::nullopt;
}

inline std::string shape_text(const Ints& shape) {
  std::string joined;
  for (const int64_t extent : shape)
    joined += (joined.empty() ? "" : "x") + (extent < 0 ? "?" : std::to_string(extent));
  return joined;
}

}  // namespace lightop::passes
