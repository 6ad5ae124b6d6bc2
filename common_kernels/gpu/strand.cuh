// A thread's way through some tensors: chunks at an even spacing.
//
// Integer instructions run at half rate, so places are running offsets and an address costs one addition.
#pragma once

#include "gpu/chunk.cuh"

namespace lightop::gpu {

// A chunk's offset, in elements, in each of kLayouts layouts. Tensors that are laid out alike share one.
template <int kLayouts>
struct Spot {
  int64_t offsets[kLayouts];

  LIGHTOP_DEVICE int64_t operator[](int layout) const { return offsets[kLayouts == 1 ? 0 : layout]; }
  LIGHTOP_DEVICE Spot plus(int times, const Spot& stride) const {
    Spot sum;
    unrolled<kLayouts>([&](int i) { sum.offsets[i] = offsets[i] + times * stride[i]; });
    return sum;
  }
};

template <int kLayouts = 1>
struct Strand {
  Spot<kLayouts> first, stride;
  int steps;

  LIGHTOP_DEVICE Strand reversed(bool really = true) const {
    return really ? Strand{first.plus(steps - 1, stride), Spot<kLayouts>{}.plus(-1, stride), steps} : *this;
  }

  // Calls work(spot, load(spot)) for each chunk, with kInFlight loads in registers ahead of their use.
  template <int kInFlight, class Load, class Work>
  LIGHTOP_DEVICE void for_each(Load load, Work work) const {
    Spot<kLayouts> loading = first, working = first;
#pragma unroll 1
    for (int left = steps; left > 0; left -= kInFlight) {
      decltype(load(first)) loaded[kInFlight];
      unrolled<kInFlight>([&](int i) {
        if (i < left) loaded[i] = load(loading);
        loading = loading.plus(1, stride);
      });
      unrolled<kInFlight>([&](int i) {
        if (i < left) work(working, loaded[i]);
        working = working.plus(1, stride);
      });
    }
  }
};

}  // namespace lightop::gpu
