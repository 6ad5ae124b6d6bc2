// An activation of a chunk, chosen at run time among those that the kernel carries code for.
#pragma once

#include "elementwise/activations.h"
#include "gpu/math.cuh"

namespace lightop::elementwise::gpu {

using namespace lightop::gpu;

// The branch is uniform, and is taken once for a whole chunk.
template <MlpAct kFirst, MlpAct... kOthers, int kSize>
LIGHTOP_DEVICE Activated<Chunk<kSize>> activated(Choices<kFirst, kOthers...>, MlpAct act, const Chunk<kSize>& x,
                                                 float parameter) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (act != kFirst) return activated(Choices<kOthers...>{}, act, x, parameter);
  }
  return for_each_element(x, [&](float value) { return mlp_activated<Math, kFirst>(value, parameter); });
}

}  // namespace lightop::elementwise::gpu
