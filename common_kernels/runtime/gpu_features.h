// What this build's kind of GPU can do. A HIP build defines LIGHTOP_WITH_CUDA too, since LIGHTOP_CUDA is then its GPU.
#pragma once

namespace lightop {

#ifdef LIGHTOP_WITH_HIP
constexpr bool kIsHip = true;
#else
constexpr bool kIsHip = false;
#endif

constexpr bool kHasTensorCores = !kIsHip;
constexpr bool kHasAsyncCopies = !kIsHip;
// That some of a block's warps can meet at without the others.
constexpr bool kHasPartialBarriers = !kIsHip;

}  // namespace lightop
