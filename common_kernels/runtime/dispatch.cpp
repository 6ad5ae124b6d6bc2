#include "runtime/dispatch.h"

#include <cstdlib>
#include <string_view>

#include "runtime/error.h"

namespace lightop {
namespace {

constexpr const char* kIsaNames[] = {"auto", "baseline", "avx2", "avx512"};

int32_t isa_from_environment() {
  const char* name = std::getenv("LIGHTOP_CPU_ISA");
  if (!name || !*name) return LIGHTOP_ISA_AUTO;
  for (int32_t isa = LIGHTOP_ISA_AUTO; isa <= LIGHTOP_ISA_AVX512; ++isa) {
    if (std::string_view(name) == kIsaNames[isa]) return isa;
  }
  fail(LIGHTOP_INVALID_VALUE, "LIGHTOP_CPU_ISA must be auto, baseline, avx2 or avx512, got '", name, "'");
}

int32_t widest_isa_of_host() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("f16c")) {
    return LIGHTOP_ISA_BASELINE;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? LIGHTOP_ISA_AVX512 : LIGHTOP_ISA_AVX2;
#else
  return LIGHTOP_ISA_BASELINE;
#endif
}

}  // namespace

int32_t widest_cpu_isa() {
  int32_t isa = widest_isa_of_host();
  while (isa != LIGHTOP_ISA_AUTO && !kHasIsa[isa]) --isa;
  return isa;
}

int32_t chosen_cpu_isa(const lightop_context& context) {
  static const int32_t environment = isa_from_environment();
  const int32_t isa = context.cpu_isa != LIGHTOP_ISA_AUTO ? context.cpu_isa : environment, widest = widest_cpu_isa();
  if (widest == LIGHTOP_ISA_AUTO) fail(LIGHTOP_UNSUPPORTED, "this CPU can run none of this build's LIGHTOP_CPU_ISAS");
  if (isa == LIGHTOP_ISA_AUTO) return widest;
  if (isa < 0 || isa > LIGHTOP_ISA_AVX512) fail(LIGHTOP_INVALID_VALUE, "no instruction set has the number ", isa);
  if (!kHasIsa[isa]) fail(LIGHTOP_UNSUPPORTED, "this build of lightop has no ", kIsaNames[isa], " kernels");
  if (isa > widest) fail(LIGHTOP_UNSUPPORTED, "this CPU cannot run ", kIsaNames[isa], " kernels");
  return isa;
}

void require_back_end(int32_t device) {
  if (device != LIGHTOP_CPU && device != LIGHTOP_CUDA) {
    fail(LIGHTOP_UNSUPPORTED, "lightop runs on CPU and CUDA devices only");
  }
#ifndef LIGHTOP_WITH_CUDA
  if (device == LIGHTOP_CUDA) {
    fail(LIGHTOP_UNSUPPORTED,
         "this build of lightop has no CUDA kernels. With nvcc on the PATH, rebuild it in a clone, naming your "
         "card's architecture: LIGHTOP_CUDA_ARCHS=90 pip install --force-reinstall --no-deps .");
  }
#endif
}

}  // namespace lightop
