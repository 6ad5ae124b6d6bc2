// The teller's rules: does a fast kernel cover a call, and is it expected to beat the framework's own operators?
//
// lightop_tell asks `judge` only about valid calls, on a back end that was built. Any rank, extent or dtype may be
// LIGHTOP_UNKNOWN, and there are no outputs, strides or data. A kernel gets rules of its own by an overload here.
#pragma once

#include <cstdint>

namespace lightop {

struct Verdict {
  bool supported, profitable;
  const char* reason;
};

constexpr Verdict kCovered{true, true, "a fused kernel covers it"};

template <class Args>
Verdict judge(const Args&, int32_t /*device*/) {
  return kCovered;
}

struct RowNormArgs;
Verdict judge(const RowNormArgs& args, int32_t device);

struct AttentionArgs;
Verdict judge(const AttentionArgs& args, int32_t device);

struct ConvArgs;
Verdict judge(const ConvArgs& args, int32_t device);

struct DenseGemmArgs;
struct MoeGemmArgs;
struct FusedExpertsArgs;
Verdict judge(const DenseGemmArgs& args, int32_t device);
Verdict judge(const MoeGemmArgs& args, int32_t device);
Verdict judge(const FusedExpertsArgs& args, int32_t device);

}  // namespace lightop
