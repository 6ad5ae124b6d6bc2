// Registers each declared op as the user op lightop_<name>: its shape, dtype and SBP rules, and its kernel.
#include "adapter.h"
#include "oneflow/core/common/balanced_splitter.h"
#include "oneflow/core/ep/include/device.h"

namespace lightop {
namespace {

namespace user_op = of::user_op;

template <class Context>
void read_attrs(Context* context, Frame& frame) {
  auto get = [&](const char* name, auto type) { return context->template Attr<decltype(type)>(name); };
  for (size_t i = 0; i < frame.op().attrs.size(); ++i) read_attr(frame.op().attrs[i], get, frame.attr(i));
}

// OneFlow asks for dtypes before it knows shapes.
enum class Known { kDtypes, kShapesToo };

void infer(user_op::InferContext* context, Known known, Frame& frame) {
  read_attrs(context, frame);
  for (size_t i = 0; i < frame.op().inputs.size(); ++i) {
    const char* name = frame.op().inputs[i].name;
    if (!context->has_input(name, 0)) continue;
    const of::Shape& shape = context->InputShape(name, 0);
    const int32_t dtype = kOneFlowDtypes.to_core(context->InputDType(name, 0));
    if (known == Known::kDtypes) {
      frame.set_input(i, nullptr, dtype, LIGHTOP_UNKNOWN, nullptr);
    } else {
      frame.set_input(i, nullptr, dtype, shape.NumAxes(), shape.data());
    }
  }
  frame.infer();
}

of::Maybe<void> describe_outputs(const OpSpec& op, user_op::InferContext* context, Known known) {
  Frame frame(op);
  try {
    infer(context, known, frame);
  } catch (const Refusal& refusal) {
    return of::Error::RuntimeError() << refusal.what();
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (!frame.produces(i)) continue;
    const lightop_tensor& view = frame.output(i);
    if (known == Known::kDtypes) {
      context->SetOutputDType(op.outputs[i].name, 0, kOneFlowDtypes.from_core(view.dtype));
    } else {
      context->SetOutputShape(op.outputs[i].name, 0, of::Shape(of::DimVector(view.shape, view.shape + view.rank)));
    }
  }
  return of::Maybe<void>::Ok();
}

template <class Specs>
int index_of(const Specs& specs, const std::string& name) {
  return std::find_if(specs.begin(), specs.end(), [&](const auto& spec) { return name == spec.name; }) - specs.begin();
}

// OneFlow adds the signature in which everything is broadcast.
of::Maybe<void> list_signatures(const OpSpec& op, user_op::SbpContext* context) {
  for (const ShardSpec& shard : op.shards) {
    const auto& reference = context->LogicalTensorDesc4InputArgNameAndIndex(op.inputs[shard.reference].name, 0);
    for (int axis = 0; axis < reference.shape().NumAxes() - shard.other_axes; ++axis) {
      auto signature = context->NewBuilder();
      for (const auto& input : context->inputs()) {
        const user_op::OpArg argument(std::string(input.first), 0);
        const int first = shard.inputs[index_of(op.inputs, input.first)];
        first == kNone ? signature.Broadcast(argument) : signature.Split(argument, first + axis);
      }
      for (const auto& output : context->outputs()) {
        const user_op::OpArg argument(std::string(output.first), 0);
        const int first = shard.outputs[index_of(op.outputs, output.first)];
        first == kNone ? signature.PartialSum(argument) : signature.Split(argument, first + axis);
      }
      signature.Build();
    }
  }
  return of::Maybe<void>::Ok();
}

// Where this rank's part lies in a global tensor.
struct Shard final : user_op::OpKernelCache {
  std::vector<int64_t> global_shape, offset;
};

std::shared_ptr<Shard> find_shard(const OpSpec& op, user_op::KernelCacheContext* context) {
  if (op.shards.empty() || context->parallel_ctx().parallel_num() == 1) return nullptr;
  const char* name = op.inputs[op.shards[0].reference].name;
  const of::Shape& shape = context->LogicalTensorDesc4ArgNameAndIndex(name, 0)->shape();
  const of::NdSbp& nd_sbp = context->NdSbp4ArgNameAndIndex(name, 0);
  const of::Shape& mesh = *context->parallel_desc().hierarchy();

  auto shard = std::make_shared<Shard>();
  shard->global_shape.assign(shape.begin(), shape.end());
  shard->offset.resize(shape.NumAxes());
  std::vector<int64_t> extents = shard->global_shape;
  for (int level = 0; level < nd_sbp.sbp_parallel_size(); ++level) {
    if (!nd_sbp.sbp_parallel(level).has_split_parallel()) continue;
    const int64_t axis = nd_sbp.sbp_parallel(level).split_parallel().axis();
    const int64_t coordinate = context->parallel_ctx().parallel_id() / mesh.Count(level + 1) % mesh.At(level);
    const of::Range part = of::BalancedSplitter(extents[axis], mesh.At(level)).At(coordinate);
    shard->offset[axis] += part.begin();
    extents[axis] = part.size();
  }
  return shard;
}

void run_on_oneflow_threads(void*, int64_t count, lightop_task task, void* closure) {
  user_op::MultiThreadLoopInOpKernel(count, [=](size_t index) { task(closure, index); });
}

// Nothing here may fail, because an exception in a kernel ends the process. dispatch() has checked the call.
class Kernel final : public user_op::OpKernel {
 public:
  explicit Kernel(const OpSpec& op) : op_(op) {}

  std::shared_ptr<user_op::OpKernelCache> InitOpKernelCache(user_op::KernelCacheContext* context) const override {
    return find_shard(op_, context);
  }

  void Compute(user_op::KernelComputeContext* compute, user_op::OpKernelState*,
               const user_op::OpKernelCache* cache) const override {
    Frame frame(op_);
    read_attrs(compute, frame);
    for (size_t i = 0; i < op_.inputs.size(); ++i) {
      if (!compute->has_input(op_.inputs[i].name, 0)) continue;
      const user_op::Tensor& tensor = *compute->Tensor4ArgNameAndIndex(op_.inputs[i].name, 0);
      frame.set_input(i, tensor.raw_dptr(), kOneFlowDtypes.to_core(tensor.data_type()), tensor.shape_view().NumAxes(),
                      tensor.shape_view().ptr());
    }
    frame.infer();
    for (size_t i = 0; i < op_.outputs.size(); ++i) {
      if (frame.produces(i))
        frame.output(i).data = compute->Tensor4ArgNameAndIndex(op_.outputs[i].name, 0)->mut_raw_dptr();
    }

    of::ep::Stream* stream = compute->stream();
    lightop_context context = make_context(core_device(compute->device_type()), stream->device()->device_index());
    context.parallel_for = run_on_oneflow_threads;
    if (context.device == LIGHTOP_CUDA) context.stream = static_cast<of::ep::CudaStream*>(stream)->cuda_stream();
    if (user_op::Tensor* workspace = compute->Tensor4ArgNameAndIndex("tmp_buffer", 0)) {
      context.workspace = workspace->mut_raw_dptr();
      context.workspace_size = workspace->shape_view().elem_cnt();
    }
    if (const auto* shard = static_cast<const Shard*>(cache)) {
      context.shard_rank = shard->offset.size();
      context.global_shape = shard->global_shape.data();
      context.shard_offset = shard->offset.data();
    }
    frame.run(context);
  }

  bool AlwaysComputeWhenAllOutputsEmpty() const override { return false; }

 private:
  const OpSpec& op_;
};

void register_op(const OpSpec& op) {
  auto registry = user_op::UserOpRegistryMgr::Get().CheckAndGetOpRegistry(type_name(op));
  for (const InputSpec& input : op.inputs)
    input.optional ? registry.OptionalInput(input.name) : registry.Input(input.name);
  for (const OutputSpec& output : op.outputs) {
    output.conditional ? registry.OptionalOutput(output.name) : registry.Output(output.name);
  }
  for (const AttrSpec& attr : op.attrs) {
    attr.kind == AttrKind::kBool    ? registry.Attr<bool>(attr.name)
    : attr.kind == AttrKind::kFloat ? registry.Attr<float>(attr.name)
                                    : registry.Attr<int64_t>(attr.name);
  }
  registry.SetDataTypeInferFn([&op](user_op::InferContext* c) { return describe_outputs(op, c, Known::kDtypes); })
      .SetTensorDescInferFn([&op](user_op::InferContext* c) { return describe_outputs(op, c, Known::kShapesToo); })
      .SetGetSbpFn([&op](user_op::SbpContext* c) { return list_signatures(op, c); });
  user_op::UserOpRegisterTrigger<user_op::OpRegistry>{registry};
}

void register_kernel(const OpSpec& op, of::DeviceType device) {
  auto registry = user_op::UserOpRegistryMgr::Get().CheckAndGetOpKernelRegistry(type_name(op));
  registry.SetCreateFn([&op] { return new Kernel(op); })
      .SetIsMatchedHob(user_op::HobDeviceType() == device)
      .SetInferTmpSizeFn([&op, device](user_op::InferContext* context) {
        Frame frame(op);
        infer(context, Known::kShapesToo, frame);
        return frame.workspace_size(context_before_launch(device));
      });
  user_op::UserOpRegisterTrigger<user_op::OpKernelRegistry>{registry};
}

}  // namespace

void register_ops() {
  for (const OpSpec& op : op_specs()) {
    register_op(op);
    for (const of::DeviceType device : {of::kCPU, of::kCUDA}) register_kernel(op, device);
  }
}

}  // namespace lightop
