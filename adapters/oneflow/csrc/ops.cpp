// Registers each declared op as the user op lightop_<name>: its shape and dtype rules, and its kernel.
#include "adapter.h"
#include "oneflow/core/ep/include/device.h"

namespace lightop {
namespace {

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
      .SetGetSbpFn([&op](user_op::SbpContext* c) { return list_signatures(op, c); })
      .SetInputArgModifyFn([&op](const user_op::GetInputArgModifier& modifier, const user_op::UserOpConfWrapper& conf) {
        for (const InputSpec& input : op.inputs) {
          if (input.is_mutable && conf.has_input(input.name, 0)) modifier(input.name, 0)->set_is_mutable(true);
        }
        return of::Maybe<void>::Ok();
      });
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
