// Chooses among the builds of one kernel: each CPU instruction set, and the GPU.
#pragma once

#include "runtime/launch.h"

// Declares every build of `kernel`, and kernel##_builds as their table.
#define LIGHTOP_KERNEL(kernel, Args)               \
  namespace baseline {                             \
  void kernel(const Args&, Launch&);               \
  }                                                \
  namespace avx2 {                                 \
  void kernel(const Args&, Launch&);               \
  }                                                \
  namespace avx512 {                               \
  void kernel(const Args&, Launch&);               \
  }                                                \
  namespace gpu {                                  \
  void kernel(const Args&, Launch&);               \
  }                                                \
  constexpr KernelBuilds<Args> kernel##_builds = { \
      {baseline::kernel, LIGHTOP_IF_X86(avx2::kernel), LIGHTOP_IF_X86(avx512::kernel)}, LIGHTOP_IF_CUDA(gpu::kernel)}

#ifdef __x86_64__
#define LIGHTOP_IF_X86(function) function
#else
#define LIGHTOP_IF_X86(function) nullptr
#endif

#ifdef LIGHTOP_WITH_CUDA
#define LIGHTOP_IF_CUDA(function) function
#else
#define LIGHTOP_IF_CUDA(function) nullptr
#endif

namespace lightop {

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
