// The random part of a row norm: dropout before it, or droppath after it.
#pragma once

#include "runtime/dropout.h"

namespace lightop {

struct RowNormMasks {
  template <class Args>
  RowNormMasks(const Args& args, const Tensor& activation, const lightop_context& context)
      : dropout(args.p, !args.droppath || args.scale_by_keep, args.seed, args.fixed_seed),
        drops_elements(dropout.active && !args.droppath),
        drops_samples(dropout.active && args.droppath),
        global(activation, context) {}

  // Droppath draws one mask element for each sample.
  template <class Int>
  LIGHTOP_HOST_DEVICE float sample_multiplier(Int row, uint64_t seed) const {
    return dropout.multiplier(global.first_sample + row / static_cast<Int>(global.rows_per_sample), seed);
  }

  Dropout dropout;
  bool drops_elements, drops_samples;
  GlobalRows global;
};

}  // namespace lightop
