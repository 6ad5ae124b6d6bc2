// Lets a CPU build of Paddle rewrite a program as a GPU predictor with mixed precision would, and then run it.
#include <sstream>

#include "lightop.h"
#include "paddle/fluid/pir/utils/general_functions.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/pir/include/core/operation.h"
#include "paddle/pir/include/pass/pass_manager.h"
#include "paddle/pir/include/pass/pass_registry.h"

// Stands in for a CUDA build's teller, and accepts only the question that should be asked.
lightop_status lightop_tell(const lightop_call* call, int32_t device, lightop_verdict* verdict) {
  verdict->supported = verdict->profitable = device == LIGHTOP_CUDA && call->inputs[0]->dtype == LIGHTOP_FLOAT16;
  return LIGHTOP_OK;
}

namespace paddle {
extern __attribute__((visibility("default"))) std::vector<std::string> kPirGpuPasses;
}

namespace {

// The variable GPU_PASSES names the custom passes. In it, "built_in" stands for Paddle's list for a GPU.
std::vector<std::string> chosen_passes() {
  std::vector<std::string> names;
  std::istringstream words(std::getenv("GPU_PASSES"));
  for (std::string word; words >> word;) {
    const std::vector<std::string> more = word == "built_in" ? paddle::kPirGpuPasses : std::vector{word};
    names.insert(names.end(), more.begin(), more.end());
  }
  names.push_back("auto_mixed_precision_pass");
  return names;
}

// With a 16-bit dtype, Paddle's own mixed-precision pass follows the others.
template <phi::DataType kPrecision>
class AsIfOnGpu : public pir::Pass {
 public:
  AsIfOnGpu() : pir::Pass("as_if_on_gpu", 0) {}

 protected:
  bool CanApplyOn(pir::Operation* op) const override { return op->name() == "builtin.module"; }

  void Run(pir::Operation* module) override {
    auto& casts = phi::KernelFactory::Instance().kernels()["cast"];
    const phi::Kernel cast = casts.at({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT16});
    for (const phi::DataType dtype : {phi::DataType::FLOAT16, phi::DataType::BFLOAT16}) {
      phi::Kernel& on_gpu = casts[{phi::Backend::GPU, phi::DataLayout::ALL_LAYOUT, dtype}] = cast;
      on_gpu.InputAt(0).SetDataType(dtype);
    }
    pir::PassManager manager(module->ir_context(), 2);
    for (const std::string& name : chosen_passes()) {
      std::unique_ptr<pir::Pass> pass = pir::PassRegistry::Instance().Get(name);
      pass->SetNotOwned(kParamScopeAttr, pir::GetScopeImpl(this));
      pass->Set(kPlaceAttr, new phi::Place(phi::AllocationType::GPU));
      pass->Set("use_cutlass", new bool(false));
      pass->Set("enable_gpu_mixed", new bool(true));
      pass->Set("mixed_precision_mode", new phi::DataType(kPrecision));
      pass->Set("enable_low_precision_io", new bool(false));
      pass->Set("mixed_black_list", new std::unordered_set<std::string>);
      pass->Set("mixed_white_list", new std::unordered_set<std::string>);
      manager.AddPass(std::move(pass));
    }
    manager.Run(module->GetParentProgram());
  }
};

const pir::PassRegistrar<AsIfOnGpu<phi::DataType::FLOAT32>> ours_alone("as_if_on_gpu");
const pir::PassRegistrar<AsIfOnGpu<phi::DataType::FLOAT16>> float16("as_if_on_gpu_float16");
const pir::PassRegistrar<AsIfOnGpu<phi::DataType::BFLOAT16>> bfloat16("as_if_on_gpu_bfloat16");

}  // namespace
