// Gives a CPU build of Paddle two predictors' device contexts for a card whose memory is the host's, and runs an op
// there.
#include <cstring>
#include <set>

#include "lightop.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/tensor_utils.h"

namespace {

const phi::Place kCard(phi::AllocationType::GPU, 1);

struct Memory : phi::Allocator {
  explicit Memory(phi::Place place) : place(place) {}

  AllocationPtr Allocate(size_t bytes) override {
    void* data = *given.insert(operator new(bytes)).first;
    return AllocationPtr(new phi::Allocation(data, bytes, place), [](phi::Allocation* each) { delete each; });
  }

  phi::Place place;
  std::set<void*> given;
};

struct Report {
  int stream, device_index, tensors, tensors_in_own_memory, waits;
  float first_weight;
} report;

}  // namespace

class phi::GPUContext : public phi::DeviceContext {
 public:
  explicit GPUContext(intptr_t stream) : stream_(stream) {
    SetAllocator(&memory);
    SetZeroAllocator(&memory);
  }

  const phi::Place& GetPlace() const override { return kCard; }
  void Wait() const override { ++report.waits; }
  void* stream() const;

  Memory memory{kCard};

 private:
  intptr_t stream_;
};

void* phi::GPUContext::stream() const { return reinterpret_cast<void*>(stream_); }

template <>
void phi::Copy(const DeviceContext& context, const DenseTensor& source, Place, bool, DenseTensor* target) {
  target->Resize(source.dims());
  std::memcpy(context.Alloc(target, source.dtype()), source.data(), source.numel() * SizeOf(source.dtype()));
}

namespace {

struct Predictor {
  explicit Predictor(intptr_t stream) : context(new phi::GPUContext(stream)) {
    contexts[kCard] =
        std::async(std::launch::deferred, [this] { return std::unique_ptr<phi::DeviceContext>(context); });
  }

  phi::GPUContext* context;
  std::map<phi::Place, std::shared_future<std::unique_ptr<phi::DeviceContext>>> contexts;
};

Predictor &own = *new Predictor(1), &other = *new Predictor(2);

paddle::Tensor sevens(Memory& memory) {
  auto tensor =
      std::make_shared<phi::DenseTensor>(&memory, phi::DenseTensorMeta(phi::DataType::FLOAT32, common::DDim{4}));
  std::fill_n(tensor->data<float>(), 4, 7.f);
  return paddle::Tensor(tensor);
}

}  // namespace

lightop_status lightop_workspace_size(const lightop_call*, const lightop_context*, size_t* bytes) {
  *bytes = 64;
  return LIGHTOP_OK;
}

lightop_status lightop_run(const lightop_call* call, const lightop_context* context) {
  report.stream = reinterpret_cast<intptr_t>(context->stream);
  report.device_index = context->device == LIGHTOP_CUDA ? context->device_index : -1;
  report.first_weight = *static_cast<float*>(call->inputs[1]->data);
  for (void* data : {call->inputs[0]->data, call->inputs[1]->data, call->outputs[0]->data, context->workspace}) {
    ++report.tensors;
    report.tensors_in_own_memory += own.context->memory.given.count(data);
  }
  return LIGHTOP_OK;
}

// Runs rmsnorm in one predictor, just after another has run. Each operand is on 'c', the CPU, 'p'inned, or on the
// 'g'PU.
extern "C" void run_rmsnorm(const char* places, Report* result) {
  Memory cpu{phi::CPUPlace()}, pinned{phi::Place(phi::AllocationType::GPUPINNED)};
  phi::DeviceContextPool::SetDeviceContexts(&other.contexts);
  paddle::experimental::DeviceContextPool::Instance().SyncDeviceContext(kCard);
  phi::DeviceContextPool::SetDeviceContexts(&own.contexts);

  paddle::CustomOpKernelContext call;
  for (const char place : std::string(places)) {
    call.EmplaceBackInput(sevens(place == 'c' ? cpu : place == 'p' ? pinned : own.context->memory));
  }
  call.EmplaceBackAttrs({1e-5f, 0, false, std::vector<int>{LIGHTOP_FLOAT32, LIGHTOP_FLOAT32}, false});
  for (int i = 0; i < 2; ++i) call.EmplaceBackOutput(paddle::Tensor(std::make_shared<phi::DenseTensor>()));
  call.UpdatePlainOutputs({"x", "weight"}, {"y", "stats"}, {});
  report = {};
  paddle::OpMetaInfoHelper::GetKernelFn(paddle::OpMetaInfoMap::Instance()["lightop_rmsnorm"][0])(&call);
  *result = report;
  phi::DeviceContextPool::SetDeviceContexts(nullptr);
}
