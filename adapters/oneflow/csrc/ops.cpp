// Registers each declared op as the user op lightop_<name>: its shape and dtype rules, and its kernel.
#include "adapter.h"
#include "oneflow/core/ep/include/device.h"

namespace lightop {
namespace {

// OneFlow asks for dtypes before it knows shapes.
enum class Known { kDtypes, kShapesToo };

// OneFlow would update a dense copy of a view, and then drop it. So an op that updates an input takes views as they
// are.
const int64_t* strides_for(const OpSpec& op, const of::Stride& strides) {
  return op.updates_inputs() ? strides.data() : nullptr;
}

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
      frame.set_input(i, nullptr, dtype, shape.NumAxes(), shape.data(),
                      strides_for(frame.op(), context->InputStride(name, 0)));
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
  auto describe = [&](const std::string& name, const lightop_tensor& view) {
    if (known == Known::kDtypes) return context->SetOutputDType(name, 0, kOneFlowDtypes.from_core(view.dtype));
    const of::Shape shape(of::DimVector(view.shape, view.shape + view.rank));
    context->SetOutputShape(name, 0, shape);
    if (op.updates_inputs()) context->SetOutputStride(name, 0, of::Stride(shape));
  };
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    if (frame.produces(i)) describe(op.outputs[i].name, frame.output(i));
  }
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    if (op.inputs[i].is_mutable && context->has_output(updated_name(op.inputs[i]), 0))
      describe(updated_name(op.inputs[i]), frame.input(i));
  }
  return of::Maybe<void>::Ok();
}

void run_on_oneflow_threads(void*, int64_t count, lightop_task task, void* closure) {
  user_op::MultiThreadLoopInOpKernel(count, [=](size_t index) { task(closure, index); });
}

// OneFlow lets the two share memory only where nothing reads the output.
void copy_to_updated(const InputSpec& input, user_op::KernelComputeContext* compute) {
  if (!input.is_mutable || !compute->has_output(updated_name(input), 0)) return;
  const user_op::Tensor& source = *compute->Tensor4ArgNameAndIndex(input.name, 0);
  user_op::Tensor& target = *compute->Tensor4ArgNameAndIndex(updated_name(input), 0);
  if (target.raw_dptr() == source.raw_dptr()) return;
  const size_t bytes = source.shape_view().elem_cnt() * of::GetSizeOfDataType(source.data_type());
  of::AutoMemcpy(compute->stream(), target.mut_raw_dptr(), source.raw_dptr(), bytes, target.mem_case(),
                 source.mem_case());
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
                      tensor.shape_view().ptr(), strides_for(op_, tensor.stride()));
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
    for (const InputSpec& input : op_.inputs) copy_to_updated(input, compute);
  }

  bool AlwaysComputeWhenAllOutputsEmpty() const override { return op_.updates_inputs(); }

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
  for (const InputSpec& input : op.inputs) {
    if (input.is_mutable) registry.OptionalOutput(updated_name(input));
  }
  if (op.updates_inputs()) registry.SupportNonContiguous();
  registry.Attr<int64_t>(kDeviceIndex);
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
        return frame.workspace_size(context_before_launch(device, context->Attr<int64_t>(kDeviceIndex)));
      })
      .SetInplaceProposalFn([&op](const user_op::InferContext& context, const user_op::AddInplaceArgPair& share) {
        for (const InputSpec& input : op.inputs) {
          if (!input.is_mutable || !context.has_output(updated_name(input), 0)) continue;
          share(updated_name(input), 0, input.name, 0, /*is_mutable=*/false).GetOrThrow();
        }
        return of::Maybe<void>::Ok();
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
