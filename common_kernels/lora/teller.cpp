// When LoRA's kernels beat the framework's matmuls.
#include "runtime/teller.h"

#include "lora/problem.h"
#include "runtime/inference.h"

namespace lightop::lora {
namespace {

const Rule<LoraArgs> kRule([](const LoraArgs& args, int32_t device) {
  if (device != LIGHTOP_CUDA) return kCovered;
  const bool has_one_dtype = !args.residual || args.residual.dtype() == args.x.dtype();
  const int64_t rank = extent_if_known(args.a, 0), ins = extent_if_known(args.a, 1), outs = extent_if_known(args.b, 0);
  if (has_one_dtype && suits_tensor_cores(args.x.dtype(), rank, ins, outs)) return kCovered;
  return unprofitable(
      "on a GPU LoRA is fast only on NVIDIA's tensor cores, in float16 or bfloat16, with a rank of up to 32 and widths "
      "that are multiples of 8");
});

}  // namespace
}  // namespace lightop::lora
