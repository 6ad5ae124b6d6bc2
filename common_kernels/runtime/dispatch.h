// Chooses among the builds of one kernel: each CPU instruction set, and the GPU.
#pragma once

#include "generated/isas.h"
#include "runtime/launch.h"

// Declares every build of a family's `kernel`, and kernel##_builds as their table.
#define LIGHTOP_KERNEL(family, kernel, Args)                                                                           \
  namespace family::baseline {                                                                                         \
  void kernel(const Args&, Launch&);                                                                                   \
  }                                                                                                                    \
  namespace family::avx2 {                                                                                             \
  void kernel(const Args&, Launch&);                                                                                   \
  }                                                                                                                    \
  namespace family::avx512 {                                                                                           \
  void kernel(const Args&, Launch&);                                                                                   \
  }                                                                                                                    \
  namespace family::gpu {                                                                                              \
  void kernel(const Args&, Launch&);                                                                                   \
  }                                                                                                                    \
  constexpr KernelBuilds<Args> kernel##_builds = {{kHasIsa[LIGHTOP_ISA_BASELINE] ? family::baseline::kernel : nullptr, \
                                                   kHasIsa[LIGHTOP_ISA_AVX2] ? family::avx2::kernel : nullptr,         \
                                                   kHasIsa[LIGHTOP_ISA_AVX512] ? family::avx512::kernel : nullptr},    \
                                                  LIGHTOP_IF_CUDA(family::gpu::kernel)}

#ifdef LIGHTOP_WITH_CUDA
#define LIGHTOP_IF_CUDA(function) function
#else
#define LIGHTOP_IF_CUDA(function) nullptr
#endif

namespace lightop {

// Whether this build has each instruction set, by its number.
constexpr bool kHasIsa[] = {false, LIGHTOP_HAS_ISAS};

// Of those that this build has and this CPU can run. LIGHTOP_ISA_AUTO if there is none.
int32_t widest_cpu_isa();
// The context's choice, else that of the variable LIGHTOP_CPU_ISA, else the widest.
int32_t chosen_cpu_isa(const lightop_context& context);
// Fails, saying how to rebuild, for a kind of device that this build has no kernels for.
void require_back_end(int32_t device);

template <class Args>
struct KernelBuilds {
  using Function = void (*)(const Args&, Launch&);
  Function cpu[LIGHTOP_ISA_AVX512];
  Function gpu;

  void operator()(const Args& args, Launch& launch) const {
    const lightop_context& context = launch.context();
    (context.device == LIGHTOP_CUDA ? gpu : cpu[chosen_cpu_isa(context) - LIGHTOP_ISA_BASELINE])(args, launch);
  }
};

}  // namespace lightop
