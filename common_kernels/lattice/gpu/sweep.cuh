// The recursion over one sample's lattice, in one direction, by one block.
//
// A thread keeps one position's states in registers, and at each step needs one value from the position before it,
// which comes through shared memory. A step is then a barrier and a few dozen instructions, with its log-probabilities
// loaded a batch ahead. A long transcript is swept strip by strip, each taking its border from what the last one
// stored.
#pragma once

#include "lattice/gpu/samples.cuh"

namespace lightop::lattice::gpu {

constexpr int kMostSweepThreads = 512, kSweepBatch = 8;

// Blocks with an even number make the likelihood, and where a gradient is wanted their neighbours go the other way.
inline Grid sweep_grid(int64_t samples, bool both_ways, int64_t most_positions) {
  return {dim3(samples << both_ways), dim3(std::min<int64_t>(round_up(most_positions, kWarpSize), kMostSweepThreads))};
}

struct StepInputs {
  float blank, label;  // log2 of probabilities
  Wide border;         // for a strip's first thread, what the position before it would have passed
};

// `walker_at(position, strip's width)` gives an object with `steps`, `load(step)`, and `advance(step, inputs,
// neighbour)`, which returns what the next position gets at the next step. It must do nothing for positions past the
// last.
template <class WalkerAt>
LIGHTOP_DEVICE void sweep(int positions, WalkerAt walker_at) {
  __shared__ Wide passed[2][kMostSweepThreads];
  const int block_threads = blockDim.x;
  const int threads = kHasPartialBarriers ? min(block_threads, round_up(positions, kWarpSize)) : block_threads;
  if (threadIdx.x >= threads) return;
  auto sync = [&] { ptx::sync_at_barrier(1, threads); };
#pragma unroll 1
  for (int first = 0; first < positions; first += threads) {
    sync();  // for the strip before
    auto walker = walker_at(first + threadIdx.x, min(threads, positions - first));
    passed[0][threadIdx.x] = Wide::zero();
    StepInputs coming[kSweepBatch];
    unrolled<kSweepBatch>([&](int i) { coming[i] = walker.load(i); });
#pragma unroll 1
    for (int step = 0; step < walker.steps; step += kSweepBatch) {
      StepInputs inputs[kSweepBatch];
      unrolled<kSweepBatch>([&](int i) { inputs[i] = coming[i], coming[i] = walker.load(step + kSweepBatch + i); });
      unrolled<kSweepBatch>([&](int i) {
        sync();
        const Wide neighbour = threadIdx.x == 0 ? inputs[i].border : passed[i % 2][threadIdx.x - 1];
        passed[1 - i % 2][threadIdx.x] = walker.advance(step + i, inputs[i], neighbour);
      });
    }
  }
}

}  // namespace lightop::lattice::gpu
