#include "runtime/inference.h"

#include <algorithm>

#include "runtime/axis_order.h"

namespace lightop {
namespace {

// "a, b or c"
template <class Choice, class Describe>
std::string choices_text(std::initializer_list<Choice> choices, Describe describe) {
  std::string text;
  for (const Choice& choice : choices) {
    if (!text.empty()) text += &choice + 1 == choices.end() ? " or " : ", ";
    text += describe(choice);
  }
  return text;
}

void check_dtype(const char* name, int64_t dtype, DtypeSet allowed) {
  if (std::count(allowed.begin(), allowed.end(), dtype) > 0) return;
  fail(LIGHTOP_INVALID_TYPE, name, " must be ", choices_text(allowed, dtype_name), ", got ", dtype_name(dtype));
}

// The pattern with what is known filled in: "[4, 7, 64]", or "[..., width]".
std::string pattern_text(Pattern pattern) {
  std::string text;
  auto append = [&](const std::string& item) { text += (text.empty() ? "" : ", ") + item; };
  for (const Axes* axes : pattern) {
    if (axes->count == LIGHTOP_UNKNOWN) append("...");
    for (int i = 0; i < axes->count; ++i) {
      const bool known = axes->extents[i] != LIGHTOP_UNKNOWN;
      append(known ? std::to_string(axes->extents[i]) : axes->variadic || !axes->name ? "?" : axes->name);
    }
  }
  return "[" + text + "]";
}

bool fits(const Tensor& tensor, Pattern pattern, int unbound_count) {
  int axis = 0;
  for (const Axes* axes : pattern) {
    if (axes->count == LIGHTOP_UNKNOWN) axis += unbound_count;
    for (int i = 0; i < axes->count; ++i, ++axis) {
      const int64_t wanted = axes->extents[i], given = tensor.size(axis);
      if (wanted != given && wanted != LIGHTOP_UNKNOWN && given != LIGHTOP_UNKNOWN) return false;
    }
  }
  return true;
}

void bind(const Tensor& tensor, Pattern pattern, int unbound_count) {
  int axis = 0;
  for (Axes* axes : pattern) {
    if (axes->count == LIGHTOP_UNKNOWN) {
      axes->count = unbound_count;
      std::fill_n(axes->extents, unbound_count, LIGHTOP_UNKNOWN);
    }
    for (int i = 0; i < axes->count; ++i, ++axis) {
      if (axes->extents[i] == LIGHTOP_UNKNOWN) axes->extents[i] = tensor.size(axis);
    }
  }
}

void describe(lightop_tensor& view, Dtype dtype, Pattern pattern, bool channels_last = false) {
  view.dtype = dtype;
  view.rank = 0;
  if (dtype == LIGHTOP_NONE) return;
  for (const Axes* axes : pattern) {
    if (axes->count == LIGHTOP_UNKNOWN) {
      view.rank = LIGHTOP_UNKNOWN;
      return;
    }
    if (view.rank + axes->count > LIGHTOP_MAX_RANK) {
      fail(LIGHTOP_INVALID_VALUE, "the result would have over ", LIGHTOP_MAX_RANK, " axes");
    }
    std::copy_n(axes->extents, axes->count, view.shape + view.rank);
    view.rank += axes->count;
  }
  int64_t stride = 1;
  auto lay_out = [&](int axis) {
    view.strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(view.shape[axis], 1), &stride) || stride > kMaxElements) {
      fail(LIGHTOP_INVALID_VALUE, "the result would have the impossible shape ", shape_text(view.shape, view.rank));
    }
  };
  channels_last &= view.rank > 1;
  if (channels_last) lay_out(1);
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (axis != 1 || !channels_last) lay_out(axis);
  }
}

void verify(const Tensor& given, const lightop_tensor& wanted, const char* name) {
  if (given.dtype() != wanted.dtype) {
    fail(LIGHTOP_INVALID_TYPE, "the output ", name, " must be ", dtype_name(wanted.dtype), ", got ",
         dtype_name(given.dtype()));
  }
  if (!given) return;
  if (wanted.rank == LIGHTOP_UNKNOWN) fail(LIGHTOP_INVALID_VALUE, "the output ", name, " belongs to an absent input");
  if (given.rank() != wanted.rank || !std::equal(wanted.shape, wanted.shape + wanted.rank, given.shape())) {
    fail(LIGHTOP_INVALID_VALUE, "the output ", name, " must have shape ", shape_text(wanted.shape, wanted.rank),
         ", got ", shape_text(given.shape(), std::min(given.rank(), LIGHTOP_MAX_RANK)));
  }
  for (int axis = 0; axis < wanted.rank; ++axis) {
    if (given.stride(axis) != wanted.strides[axis] && given.size(axis) > 1 && given.elements() > 0) {
      fail(LIGHTOP_INVALID_VALUE, "the output ", name, " must be dense, with strides ",
           shape_text(wanted.strides, wanted.rank), ", got ", shape_text(given.strides(), given.rank()));
    }
  }
}

}  // namespace

int64_t extent_if_known(const Tensor& tensor, int axis) {
  return tensor.rank() == LIGHTOP_UNKNOWN ? LIGHTOP_UNKNOWN : tensor.size(axis);
}

int64_t elements_if_known(const Tensor& tensor) {
  return tensor.has_known_shape() ? tensor.elements() : LIGHTOP_UNKNOWN;
}

Tensor transposed(const Tensor& matrix, lightop_tensor& view) {
  if (!matrix || matrix.rank() == LIGHTOP_UNKNOWN) return matrix;
  view = {sizeof view,
          matrix.data(),
          matrix.dtype(),
          2,
          {matrix.size(1), matrix.size(0)},
          {matrix.stride(1), matrix.stride(0)}};
  return Tensor(&view);
}

void Inference::match(size_t input, DtypeSet dtypes, Pattern pattern) const {
  const Tensor tensor = call_.input(input);
  if (!tensor) return;
  if (tensor.dtype() != LIGHTOP_UNKNOWN) check_dtype(call_.input_name(input), tensor.dtype(), dtypes);
  if (tensor.rank() == LIGHTOP_UNKNOWN) return;

  int spare_axes = tensor.rank();
  bool has_unbound_run = false;
  for (const Axes* axes : pattern) {
    has_unbound_run |= axes->count == LIGHTOP_UNKNOWN;
    spare_axes -= std::max(axes->count, 0);
  }
  const bool rank_fits = has_unbound_run ? spare_axes >= 0 : spare_axes == 0;
  if (!rank_fits || !fits(tensor, pattern, spare_axes)) {
    fail(LIGHTOP_INVALID_VALUE, call_.input_name(input), " must have shape ", pattern_text(pattern), ", got ",
         shape_text(tensor.shape(), tensor.rank()));
  }
  bind(tensor, pattern, spare_axes);
}

void Inference::same_dtype(size_t input, size_t model) const {
  const Dtype given = call_.input(input).dtype(), wanted = call_.input(model).dtype();
  if (given == wanted || given == LIGHTOP_NONE || given == LIGHTOP_UNKNOWN || wanted == LIGHTOP_UNKNOWN) return;
  fail(LIGHTOP_INVALID_TYPE, call_.input_name(input), " must be ", dtype_name(wanted), " like ",
       call_.input_name(model), ", got ", dtype_name(given));
}

void Inference::broadcast(size_t input, Pattern target) const {
  const Tensor tensor = call_.input(input);
  lightop_tensor whole;
  describe(whole, LIGHTOP_FLOAT32, target);
  if (!tensor || tensor.rank() == LIGHTOP_UNKNOWN || whole.rank == LIGHTOP_UNKNOWN) return;
  bool broadcasts = tensor.rank() <= whole.rank;
  for (int back = 1; broadcasts && back <= tensor.rank(); ++back) {
    const int64_t given = tensor.size(-back), wanted = whole.shape[whole.rank - back];
    broadcasts = given == 1 || given == wanted || given == LIGHTOP_UNKNOWN || wanted == LIGHTOP_UNKNOWN;
  }
  if (!broadcasts) {
    fail(LIGHTOP_INVALID_VALUE, call_.input_name(input), " must broadcast to ", pattern_text(target), ", got ",
         shape_text(tensor.shape(), tensor.rank()));
  }
}

void Inference::update(size_t input) const {
  const Tensor tensor = call_.input(input);
  if (!tensor || mode_ != kVerifyOutputs || tensor.elements() == 0) return;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) == 0) {
      refuse(call_.input_name(input), " is updated in place, so its elements must not share memory, got stride 0");
    }
  }
}

int64_t Inference::enum_attr(const char* name, int64_t value, std::initializer_list<Enumerator> choices) const {
  for (const Enumerator& choice : choices) {
    if (choice.value == value) return value;
  }
  auto describe = [](const Enumerator& choice) { return std::to_string(choice.value) + " (" + choice.name + ")"; };
  refuse(name, " must be ", choices_text(choices, describe), ", got ", value);
}

Dtype Inference::dtype_attr(const char* name, int64_t value, DtypeSet dtypes) const {
  if (value != LIGHTOP_NONE) check_dtype(name, value, dtypes);
  return static_cast<Dtype>(value);
}

Dtype Inference::kept_dtype_attr(const char* name, int64_t value, Dtype dtype) const {
  const bool may_match = dtype == LIGHTOP_UNKNOWN && value != LIGHTOP_NONE && is_named_dtype(value);
  return may_match ? static_cast<Dtype>(value) : dtype_attr(name, value, {dtype});
}

void Inference::reorder(int64_t order, Axes& source, Axes& result) const {
  const bool knows_source = source.count != LIGHTOP_UNKNOWN;
  const int rank = source.count = result.count = knows_source ? source.count : result.count;
  if (rank == LIGHTOP_UNKNOWN) return;
  uint32_t named = 0;
  for (int place = 0; place < rank; ++place) named |= 1u << axis_at(order, place);
  const bool has_more = rank < LIGHTOP_MAX_RANK && static_cast<uint64_t>(order) >> 4 * rank != 0;
  if (named != (1u << rank) - 1 || has_more) {
    refuse("order must name each of the ", rank, " axes once, in four bits each, got ", order);
  }
  for (int place = 0; place < rank; ++place) {
    int64_t &before = source.extents[axis_at(order, place)], &after = result.extents[place];
    (knows_source ? after : before) = knows_source ? before : after;
  }
}

void Inference::output(size_t index, Dtype dtype, Pattern pattern, bool channels_last) const {
  if (mode_ == kDescribeOutputs && call_.output_view(index)) {
    describe(*call_.output_view(index), dtype, pattern, channels_last);
  } else {
    lightop_tensor wanted;
    describe(wanted, dtype, pattern, channels_last);
    if (mode_ == kVerifyOutputs) verify(call_.output(index), wanted, call_.output_name(index));
  }
}

}  // namespace lightop
