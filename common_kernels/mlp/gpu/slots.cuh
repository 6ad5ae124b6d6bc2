// From rows that are sorted by expert back to tokens. Each token reads its own slots, so nothing needs atomics.
#pragma once

#include "mlp/gpu/routing.cuh"

namespace lightop::mlp::gpu {

// result[token] is the sum of its slots' rows, each times its weight if `weighs`. A bad id gives NaN.
// The rows of `pre`, if it is there, are cleared for the slots that have no expert.
void enqueue_slot_sums(const Routing& routing, const MatrixView& rows, bool weighs, const MatrixView& result,
                       const MatrixView& pre, const Launch& launch);

// A slot's is the sum of its row of `dots`, plus the dot product of its token's grad_y with its expert's bias, if any.
void enqueue_weight_gradients(const Routing& routing, const MatrixView& dots, const MatrixView& grad_y,
                              const MatrixView& bias, const MatrixView& result, const Launch& launch);

}  // namespace lightop::mlp::gpu
