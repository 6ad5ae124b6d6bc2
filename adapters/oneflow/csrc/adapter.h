// What the parts of the OneFlow adapter share.
#pragma once

#include "compat.h"
#include "frame.h"
#include "oneflow/core/framework/tensor_tuple.h"

namespace lightop {

namespace of = oneflow;
namespace user_op = of::user_op;

constexpr DtypeTable<of::DataType> kOneFlowDtypes{{of::kInvalidDataType, of::kFloat, of::kFloat16, of::kBFloat16,
                                                   of::kDouble, of::kInt8, of::kUInt8, of::kInt16, of::kInt32,
                                                   of::kInt64, of::kBool, of::kComplex64, of::kComplex128,
                                                   of::kInvalidDataType, of::kInvalidDataType, of::kInvalidDataType}};

inline std::string type_name(const OpSpec& op) { return std::string("lightop_") + op.name; }

inline int32_t core_device(of::DeviceType type) {
  return type == of::kCPU ? LIGHTOP_CPU : type == of::kCUDA ? LIGHTOP_CUDA : LIGHTOP_UNKNOWN;
}

// OneFlow sizes a workspace without saying which device it is for, so every op has this attribute too. It is kNone for
// global tensors, which each process holds on the device of its local rank.
constexpr char kDeviceIndex[] = "device_index";

// Enough to size a workspace.
inline lightop_context context_before_launch(of::DeviceType type, int64_t device_index) {
  return make_context(core_device(type), device_index == kNone ? of::GlobalProcessCtx::LocalRank() : device_index);
}

// A graph runs every other reader of a buffer before the op that writes to it. So there the op also gives this output,
// which later ops read instead.
inline std::string updated_name(const InputSpec& input) { return std::string("new_") + input.name; }

// Dtype attributes hold the core's numbers. `get(name, T{})` returns the attribute as a T.
template <class Get>
void read_attr(const AttrSpec& spec, Get get, lightop_attr& attr) {
  if (spec.kind == AttrKind::kBool) {
    attr.integer = get(spec.name, bool{});
  } else if (spec.kind == AttrKind::kFloat) {
    attr.real = get(spec.name, float{});
  } else {
    attr.integer = get(spec.name, int64_t{});
  }
}

template <class Context>
void read_attrs(Context* context, Frame& frame) {
  auto get = [&](const char* name, auto type) { return context->template Attr<decltype(type)>(name); };
  for (size_t i = 0; i < frame.op().attrs.size(); ++i) read_attr(frame.op().attrs[i], get, frame.attr(i));
}

// Where this rank's part lies in a global tensor.
struct Shard final : user_op::OpKernelCache {
  std::vector<int64_t> global_shape, offset;
};

// Null for a tensor that is not distributed.
std::shared_ptr<Shard> find_shard(const OpSpec& op, user_op::KernelCacheContext* context);
of::Maybe<void> list_signatures(const OpSpec& op, user_op::SbpContext* context);

void register_ops();
void register_gradients();

// Runs an op, eagerly or into the graph being built. `frame` holds its attributes. Absent tensors are null,
// among the inputs and in the result. Throws Refusal.
of::Maybe<of::one::TensorTuple> dispatch(Frame& frame, const of::one::TensorTuple& inputs);

}  // namespace lightop
