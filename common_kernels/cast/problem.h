// Casts of up to 16 tensors. Backward casts their gradients back, so it is the same problem.
#pragma once

#include <array>

#include "generated/cast_args.h"
#include "generated/cast_backward_args.h"

namespace lightop::cast {

constexpr int kMostTensors = 16;

// There is nothing to do without a target.
struct Cast {
  Tensor source, target;
};

using Casts = std::array<Cast, kMostTensors>;

// clang-format off
#define LIGHTOP_EACH_CAST(cast) {{cast(0), cast(1), cast(2), cast(3), cast(4), cast(5), cast(6), cast(7), \
                                  cast(8), cast(9), cast(10), cast(11), cast(12), cast(13), cast(14), cast(15)}}
#define LIGHTOP_FORWARD(n) {args.x##n, args.y##n}
#define LIGHTOP_BACKWARD(n) {args.grad_y##n, args.grad_x##n}
// clang-format on

inline Casts casts_of(const CastArgs& args) { return LIGHTOP_EACH_CAST(LIGHTOP_FORWARD); }
inline Casts casts_of(const CastBackwardArgs& args) { return LIGHTOP_EACH_CAST(LIGHTOP_BACKWARD); }

#undef LIGHTOP_EACH_CAST
#undef LIGHTOP_FORWARD
#undef LIGHTOP_BACKWARD

}  // namespace lightop::cast
