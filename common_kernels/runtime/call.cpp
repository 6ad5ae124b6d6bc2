#include "runtime/call.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"

namespace lightop {
namespace {

const lightop_call& checked(const lightop_call* call) {
  require_struct(call, sizeof *call, "lightop_call");
  if ((call->num_inputs && !call->inputs) || (call->num_outputs && !call->outputs) ||
      (call->num_attrs && !call->attrs)) {
    fail(LIGHTOP_INVALID_VALUE, "lightop_call has a NULL array with a count above zero");
  }
  return *call;
}

const Op& find_op(const char* name) {
  if (!name) fail(LIGHTOP_INVALID_VALUE, "lightop_call names no op");
  const Op* op = std::lower_bound(kOps.begin(), kOps.end(), name, [](const Op& candidate, const char* key) {
    return std::strcmp(candidate.name, key) < 0;
  });
  if (op == kOps.end() || std::strcmp(op->name, name) != 0) fail(LIGHTOP_INVALID_VALUE, "no such op");
  return *op;
}

void check_extents(const Tensor& tensor, const char* name) {
  if (tensor.rank() < LIGHTOP_UNKNOWN || tensor.rank() > LIGHTOP_MAX_RANK) {
    fail(LIGHTOP_INVALID_VALUE, name, " must have at most ", LIGHTOP_MAX_RANK, " axes, got ", tensor.rank());
  }
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t extent = tensor.size(axis);
    if (extent < LIGHTOP_UNKNOWN || __builtin_mul_overflow(elements, std::max<int64_t>(extent, 1), &elements) ||
        elements > kMaxElements) {
      fail(LIGHTOP_INVALID_VALUE, name, " has the impossible shape ", shape_text(tensor.shape(), tensor.rank()));
    }
  }
}

void check_data(const Tensor& tensor, const char* name) {
  if (!tensor || tensor.elements() == 0) return;
  if (!tensor.data()) fail(LIGHTOP_INVALID_VALUE, name, " has elements but no data");
  if (reinterpret_cast<uintptr_t>(tensor.data()) % dtype_bytes(tensor.dtype()) != 0) {
    fail(LIGHTOP_INVALID_VALUE, name, " must be aligned to its ", dtype_bytes(tensor.dtype()), "-byte elements");
  }
}

}  // namespace

void require_struct(const void* pointer, size_t size, const char* name) {
  if (!pointer) fail(LIGHTOP_INVALID_VALUE, name, " is NULL");
  const size_t given = *static_cast<const size_t*>(pointer);
  if (given < size) fail(LIGHTOP_INVALID_VALUE, name, ".struct_size must be at least ", size, ", got ", given);
}

Call::Call(const lightop_call* call) : raw_(checked(call)), op_(find_op(call->op)) {
  read_tensors();
  resolve_attrs();
}

void Call::read_tensors() {
  if (raw_.num_inputs > op_.inputs.size() || raw_.num_outputs > op_.outputs.size()) {
    fail(LIGHTOP_INVALID_VALUE, "takes at most ", op_.inputs.size(), " inputs and ", op_.outputs.size(),
         " outputs, got ", raw_.num_inputs, " and ", raw_.num_outputs);
  }
  for (size_t i = 0; i < op_.inputs.size(); ++i) {
    if (i < raw_.num_inputs && raw_.inputs[i]) {
      require_struct(raw_.inputs[i], sizeof(lightop_tensor), input_name(i));
      inputs_[i] = raw_.inputs[i];
    }
    if (input(i)) {
      check_extents(input(i), input_name(i));
    } else if (!op_.inputs.begin()[i].optional) {
      fail(LIGHTOP_INVALID_TYPE, input_name(i), " must be a tensor, got None");
    }
  }
  for (size_t i = 0; i < raw_.num_outputs; ++i) {
    if (raw_.outputs[i]) require_struct(raw_.outputs[i], sizeof(lightop_tensor), output_name(i));
    outputs_[i] = raw_.outputs[i];
  }
}

void Call::resolve_attrs() {
  const AttrSpec* specs = op_.attrs.begin();
  bool given[kMaxArguments] = {};
  for (size_t i = 0; i < raw_.num_attrs; ++i) {
    const lightop_attr* attr = raw_.attrs[i];
    require_struct(attr, sizeof *attr, "lightop_attr");
    const char* name = attr->name ? attr->name : "";
    auto has_name = [&](const AttrSpec& candidate) { return std::strcmp(candidate.name, name) == 0; };
    // The adapters give them all, in order.
    const bool is_in_place = i < op_.attrs.size() && has_name(specs[i]);
    const AttrSpec* spec = is_in_place ? specs + i : std::find_if(specs, op_.attrs.end(), has_name);
    if (spec == op_.attrs.end()) fail(LIGHTOP_INVALID_VALUE, "has no attribute '", name, "'");
    given[spec - specs] = true;
    integers_[spec - specs] = attr->integer;
    reals_[spec - specs] = static_cast<float>(attr->real);
  }
  for (size_t i = 0; i < op_.attrs.size(); ++i) {
    if (given[i]) continue;
    if (specs[i].required) fail(LIGHTOP_INVALID_VALUE, "needs the attribute '", specs[i].name, "'");
    integers_[i] = specs[i].default_integer;
    reals_[i] = specs[i].default_real;
  }
}

bool Call::writes_anything() const {
  auto has_elements = [](const Tensor& tensor) { return tensor && tensor.elements() > 0; };
  for (size_t i = 0; i < op_.outputs.size(); ++i) {
    if (has_elements(output(i))) return true;
  }
  for (size_t i = 0; i < op_.inputs.size(); ++i) {
    if (op_.inputs.begin()[i].is_mutable && has_elements(input(i))) return true;
  }
  return false;
}

void Call::require_known_inputs() const {
  for (size_t i = 0; i < op_.inputs.size(); ++i) {
    const Tensor tensor = input(i);
    if (tensor && (tensor.dtype() == LIGHTOP_UNKNOWN || !tensor.has_known_shape())) {
      fail(LIGHTOP_INVALID_VALUE, "the shape and dtype of ", input_name(i), " must be known to run");
    }
  }
}

void Call::bound_strides() {
  for (size_t i = 0; i < op_.inputs.size(); ++i) bound_strides(inputs_[i], input_name(i));
  for (size_t i = 0; i < op_.outputs.size(); ++i) bound_strides(outputs_[i], output_name(i));
}

// A stride that leads to no element may be anything, as in PyTorch, so a wild one is replaced and not refused.
void Call::bound_strides(const lightop_tensor*& view, const char* name) {
  constexpr int64_t kMostIdleReach = int64_t{1} << 40;
  const Tensor tensor(view);
  for (int axis = 0; tensor && axis < tensor.rank(); ++axis) {
    int64_t reach;
    const bool overflows = __builtin_mul_overflow(tensor.stride(axis), std::max<int64_t>(tensor.size(axis), 1), &reach);
    auto is_within = [&](int64_t most) { return !overflows && reach >= -most && reach <= most; };
    if (is_within(kMostIdleReach)) continue;
    if (tensor.size(axis) <= 1 || tensor.elements() == 0) {
      amended_.emplace_front(*view).strides[axis] = 0;
      view = &amended_.front();
    } else if (!is_within(kMaxElements)) {
      fail(LIGHTOP_INVALID_VALUE, name, " has the impossible stride ", tensor.stride(axis), " on axis ", axis);
    }
  }
}

void Call::require_data() const {
  for (size_t i = 0; i < op_.inputs.size(); ++i) check_data(input(i), input_name(i));
  for (size_t i = 0; i < op_.outputs.size(); ++i) check_data(output(i), output_name(i));
}

}  // namespace lightop
