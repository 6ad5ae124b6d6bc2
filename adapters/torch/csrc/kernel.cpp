// Registers the operators, and runs them on CPU and CUDA tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/library.h>

#include "adapter.h"

namespace lightop {
namespace {

// Looked up at run time, so that the adapter builds without CUDA's headers and libraries.
void* current_cuda_stream(int32_t device_index) {
  static const auto get_stream = [] {
    // PyTorch for ROCm renames the library, but not the function.
    void* library = dlopen("libtorch_cuda.so", RTLD_NOLOAD | RTLD_LAZY);
    if (!library) library = dlopen("libtorch_hip.so", RTLD_NOLOAD | RTLD_LAZY);
    return reinterpret_cast<int32_t (*)(int32_t, void**)>(dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  TORCH_CHECK(get_stream && get_stream(device_index, &stream) == 0, "lightop: PyTorch gave no CUDA stream");
  return stream;
}

void run_on_torch_threads(void*, int64_t count, lightop_task task, void* closure) {
  at::parallel_for(0, count, 1, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(closure, index);
  });
}

// malloc often returns large blocks to the system, and faulting one in again 4 KB at a time takes longer than
// the kernel does. This is only advice, so a failure does not matter.
void ask_for_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

// A checkpoint that is mapped from a file may begin between elements. Such inputs are copied.
class AlignedInputs {
 public:
  const at::Tensor& aligned(const at::Tensor& tensor, bool is_mutable) {
    if (reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % tensor.itemsize() == 0) return tensor;
    return copies_.emplace_back(Copy{is_mutable ? tensor : at::Tensor(), tensor.clone()}).copy;
  }

  void write_back() const {
    for (const Copy& each : copies_) {
      if (each.updated.defined()) each.updated.copy_(each.copy);
    }
  }

 private:
  struct Copy {
    at::Tensor updated, copy;
  };
  std::vector<Copy> copies_;
};

// Returns the device of the inputs.
c10::Device read_arguments(Operator target, const c10::IValue* arguments, Frame& frame, AlignedInputs& inputs) {
  const OpSpec& op = frame.op();
  std::optional<c10::Device> device;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const c10::IValue& value = arguments[target.input_place(i)];
    if (!is_given(value)) continue;
    const at::Tensor& tensor = inputs.aligned(value.toTensor(), op.inputs[i].is_mutable);
    if (!device) device = tensor.device();
    if (tensor.device() != device) throw wrong_device(op, i, device->str(), tensor.device().str());
    // PyTorch's batch norm saves its running statistics, and so updates them without a new version. An op with a form
    // for evaluation does the same, or that batch norm's pending backward would raise.
    if (op.inputs[i].is_mutable && op.evaluation == kNone) tensor.unsafeGetTensorImpl()->bump_version();
    const void* data = op.inputs[i].is_mutable ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
    frame.set_input(i, data, kTorchDtypes.to_core(tensor.scalar_type()), tensor.dim(), tensor.sizes().data(),
                    tensor.strides().data());
  }
  for (size_t i = 0; i < op.attrs.size(); ++i) {
    const c10::IValue& value = arguments[target.attr_place(i)];
    switch (op.attrs[i].kind) {
      case AttrKind::kBool:
        frame.attr(i).integer = value.toBool();
        break;
      case AttrKind::kInt:
        frame.attr(i).integer = value.toInt();
        break;
      case AttrKind::kFloat:
        frame.attr(i).real = value.toDouble();
        break;
      case AttrKind::kDtype:
        frame.attr(i).integer = value.isNone() ? LIGHTOP_NONE : kTorchDtypes.to_core(value.toScalarType());
    }
  }
  return *device;  // a tensor brought the dispatcher here
}

void run(Operator target, c10::Stack& stack) {
  const OpSpec& op = target.spec();
  Frame frame(op);
  AlignedInputs inputs;
  const c10::IValue* arguments = target.arguments(stack);
  const c10::Device device = read_arguments(target, arguments, frame, inputs);
  frame.infer();

  const c10::DeviceGuard guard(device);
  lightop_context context = make_context(device.is_cuda() ? LIGHTOP_CUDA : LIGHTOP_CPU, device.index());
  context.parallel_for = run_on_torch_threads;
  c10::DimVector shard;
  if (target.on_shard) {
    shard = arguments[target.output_shard_place()].toDimVector();
    context.shard_rank = shard.size() / 2;
    context.global_shape = shard.data();
    context.shard_offset = shard.data() + context.shard_rank;
  }
  context.workspace_size = frame.workspace_size(context);
  if (device.is_cuda()) context.stream = current_cuda_stream(device.index());

  // Straight from the device's allocator, which is stream-ordered and knows about graph capture.
  c10::Allocator* allocator = c10::GetAllocator(device.type());
  const c10::DispatchKeySet backend(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  c10::SmallVector<at::Tensor, kMaxArguments> outputs(op.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!frame.produces(i)) continue;
    lightop_tensor& view = frame.output(i);
    outputs[i] = at::Tensor(at::detail::empty_strided_generic(at::IntArrayRef(view.shape, view.rank),
                                                              at::IntArrayRef(view.strides, view.rank), allocator,
                                                              backend, kTorchDtypes.from_core(view.dtype)));
    view.data = outputs[i].mutable_data_ptr();
    if (device.is_cpu()) ask_for_huge_pages(view.data, outputs[i].nbytes());
  }
  const c10::DataPtr workspace = allocator->allocate(context.workspace_size);
  context.workspace = workspace.get();
  frame.run(context);
  inputs.write_back();

  torch::jit::drop(stack, target.argument_count());
  for (at::Tensor& output : outputs) stack.push_back(or_none(std::move(output)));
}

template <void (*kKernel)(Operator, c10::DispatchKeySet, c10::Stack*)>
struct Boxed final : c10::OperatorKernel {
  explicit Boxed(Operator target) : target(target) {}
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, c10::Stack* stack) {
    kKernel(target, keys, stack);
  }
  static torch::CppFunction at(c10::DispatchKey key, Operator target) {
    return torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Boxed>(target)));
  }
  Operator target;
};

// Indexed by whether an operator is on a shard, and then by its op. Never freed, like the table of ops.
auto* const handles = new std::optional<c10::OperatorHandle>[2][kOpCount];

std::string schema_of(Operator target) {
  std::string schema = target.spec().torch_schema;
  if (!target.on_shard) return schema;
  size_t end = 0;
  for (size_t passed = 0; passed < target.output_shard_place(); ++passed) end = schema.find(", ", end + 1);
  return schema.insert(std::min(end, schema.find(") -> ")), ", int[] output_shard=[], int[] input_shard=[]");
}

void register_operators(torch::Library& library, bool on_shard) {
  library.set_python_module("lightop.torch._backend.fake");
  for (size_t i = 0; i < kOpCount; ++i) {
    const Operator target{i, on_shard};
    const OpSpec& op = target.spec();
    if (on_shard && op.shards.empty()) continue;
    // Any strides give the right result, but the teller judged the eager ones. Left free, Inductor writes a permuted
    // image in its source's order, and rows are then gathered element by element.
    library.def(schema_of(target).c_str(), {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
    library.impl(op.name, Boxed<run_on_device>::at(c10::DispatchKey::CPU, target));
    library.impl(op.name, Boxed<run_on_device>::at(c10::DispatchKey::CUDA, target));
    library.impl(op.name, Boxed<run_with_autograd>::at(c10::DispatchKey::Autograd, target));
    const std::string name = c10::str(on_shard ? "lightop_shard::" : "lightop::", op.name);
    handles[on_shard][i] = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  }
}

}  // namespace

const c10::OperatorHandle& Operator::handle() const { return *handles[on_shard][index]; }

void run_on_device(Operator target, c10::DispatchKeySet, c10::Stack* stack) {
  try {
    run(target, *stack);
  } catch (const Refusal& refusal) {
    TORCH_CHECK_VALUE(refusal.status != LIGHTOP_INVALID_VALUE, refusal.what());
    TORCH_CHECK_TYPE(refusal.status != LIGHTOP_INVALID_TYPE, refusal.what());
    TORCH_CHECK(false, refusal.what());
  }
}

TORCH_LIBRARY(lightop, library) { register_operators(library, /*on_shard=*/false); }
TORCH_LIBRARY(lightop_shard, library) { register_operators(library, /*on_shard=*/true); }

}  // namespace lightop
