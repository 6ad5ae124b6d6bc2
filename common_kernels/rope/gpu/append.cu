// The rotary embedding of q and k, and the write of k and v to a cache, in one launch.
//
// It is made for a token or so of each sample, where the time is all latency. So a block takes one head and a thread
// one column, and a head of up to 256 has no loop. The slot is read on the device, so that a graph can move it.
#include "gpu/block_reducer.cuh"
#include "gpu/launch.cuh"
#include "rope/gpu/kernels.cuh"
#include "runtime/divisor.h"

namespace lightop::rope::gpu {

namespace {

// The work on q, k or v. The first has no cache, and the last no target.
struct Part {
  Heads source, target, cache;
  Vector weight;
  int64_t depth, first_head;
};

struct Plan : Settings {
  Part parts[3];
  Divisor heads, positions;  // the heads of all three
  int64_t tasks, slots;
  const int64_t* slot;
};

__global__ void __launch_bounds__(kMaxReducedThreads) embed_and_append(const __grid_constant__ Plan p) {
  for_each_block_task(p.tasks, [&](int64_t task) {
    const Divisor::Result token = p.heads.divide(task), sample = p.positions.divide(token.quotient);
    const int64_t index = token.remainder;
    const Part& part = p.parts[(index >= p.parts[1].first_head) + (index >= p.parts[2].first_head)];
    const int64_t position = sample.remainder, slot = slot_of(*p.slot, position, p.slots);
    auto row_of = [&](const Heads& tensor, int64_t at) {
      return Row(tensor, sample.quotient, at, index - part.first_head);
    };
    const Row source = row_of(part.source, position), cos = row_of(p.cos, position), sin = row_of(p.sin, position);
    auto for_each_column = [&](auto body) {
#pragma unroll 1
      for (int64_t column = threadIdx.x; column < part.depth; column += blockDim.x) body(column);
    };

    float rstd = 1;
    if (p.normalises && part.target) {
      float squares = 0;
      for_each_column([&](int64_t column) { squares += source[column] * source[column]; });
      sum_over_block(squares);
      rstd = rsqrtf(squares / p.depth + p.eps);
    }
    auto value = [&](int64_t column) {
      const float weight = part.weight ? part.weight.value(part.weight.load_one(column)) + p.weight_offset : 1;
      return source[column] * rstd * weight;
    };
    for_each_column([&](int64_t column) {
      float y = value(column);
      if (part.target && column < p.rotary) {
        const int64_t partner = partner_of(p, column);
        y = y * cos[column] + value(partner) * (column < partner ? -sin[column] : sin[column]);
      }
      row_of(part.target, position).set(column, y);
      if (slot >= 0) row_of(part.cache, slot).set(column, y);
    });
  });
}

}  // namespace

void rope_append(const RopeAppendArgs& args, Launch& launch) {
  const Problem problem(args);
  const Side &q = problem.sides[0], &k = problem.sides[1];
  const int64_t heads = q.heads + k.heads + (args.v.elements() > 0 ? args.v.size(1) : 0);
  if (launch.sizing() || heads == 0) return;
  const int64_t positions = args.q.size(2), v_depth = args.v.width();
  const Plan plan{problem,
                  {{q.source, q.target, {}, Vector(q.weight), problem.depth, 0},
                   {k.source, k.target, problem.as_heads(args.keys), Vector(k.weight), problem.depth, q.heads},
                   {problem.as_heads(args.v), {}, problem.as_heads(args.values), {}, v_depth, q.heads + k.heads}},
                  Divisor(heads),
                  Divisor(positions),
                  args.q.size(0) * positions * heads,
                  args.keys.size(2),
                  args.slot.data<int64_t>()};
  const int64_t columns = std::min<int64_t>(std::max(problem.depth, v_depth), kMaxReducedThreads);
  enqueue<embed_and_append>(task_grid(plan.tasks, round_up(columns, kWarpSize)), launch, plan);
}

}  // namespace lightop::rope::gpu
