// Cross-entropy on a GPU. Forward reads the logits once, and backward reads them again and writes their gradient,
// which is the least that can be done. The form that works in place does both in one kernel, and holds a row in shared
// memory between the two, as far as it fits. The rest of a longer row comes back from L2.
#include "cross_entropy/gpu/sweeps.cuh"
#include "generated/cross_entropy_args.h"
#include "generated/cross_entropy_backward_args.h"
#include "generated/cross_entropy_in_place_args.h"
#include "generated/cross_entropy_of_terms_args.h"
#include "generated/cross_entropy_of_terms_backward_args.h"
#include "generated/cross_entropy_terms_args.h"
#include "generated/cross_entropy_terms_backward_args.h"
#include "gpu/block_reducer.cuh"
#include "runtime/error.h"

namespace lightop::cross_entropy::gpu {
namespace {

constexpr int kThreads = kMaxReducedThreads;

struct LoadFloat {
  LIGHTOP_DEVICE float operator()(const char* address, Dtype dtype) const { return load_float(address, dtype); }
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxTeam)
    measure(const __grid_constant__ Segments all, Teams teams, Measurements results) {
  teams.for_each_segment(all, [&](const Segment& segment, int64_t index, bool exists) {
    const Terms terms = Sweeps<kDtype>(all, segment, teams, all.logits).measure();
    if (exists && teams.own_place() == 0) results.record(segment, index, terms);
  });
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxTeam)
    differentiate(const __grid_constant__ Segments all, Teams teams, const __grid_constant__ GradientSource source,
                  const __grid_constant__ StridedRows output) {
  teams.for_each_segment(all, [&](const Segment& segment, int64_t, bool exists) {
    if (exists) Sweeps<kDtype>(all, segment, teams, output).write(source.at(segment, LoadFloat{}));
  });
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxTeam)
    replace_with_gradient(const __grid_constant__ Segments all, Teams teams, Measurements results, KeptChunks kept) {
  teams.for_each_segment(all, [&](const Segment& row, int64_t index, bool exists) {
    const Sweeps<kDtype> sweeps(all, row, teams, all.logits);
    const Terms terms = sweeps.measure(kept);
    if (exists && teams.own_place() == 0) results.record(row, index, terms);
    sweeps.write({terms.largest, results.objective.slopes(terms.largest, terms.sum, row.target, 1)}, kept);
  });
}

template <class Body>
LIGHTOP_DEVICE void for_each_row_of_thread(int64_t rows, Body body) {
  const int64_t threads = int64_t{gridDim.x} * kThreads;
#pragma unroll 1
  for (int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x; row < rows; row += threads) body(row);
}

__global__ void __launch_bounds__(kThreads) combine_parts(const __grid_constant__ PartedRows all, float* losses) {
  for_each_row_of_thread(all.rows, [&](int64_t row) { losses[row] = all.loss(row); });
}

__global__ void __launch_bounds__(kThreads)
    differentiate_parts(const __grid_constant__ PartedRows all, const __grid_constant__ Incoming incoming, char* output,
                        Dtype dtype) {
  for_each_row_of_thread(all.rows, [&](int64_t row) {
    all.differentiate(row, incoming.at(row, LoadFloat{}), [&](int64_t part, const Slopes& slopes) {
      const Chunk<4> values{0, slopes.sum, slopes.target, slopes.total};
      store_some(output + (row * all.parts + part) * 4 * float_bytes(dtype), dtype, kAllElements<4>,
                 pack(values, dtype));
    });
  });
}

// Each block writes a sum and a count. Without `counts`, each row that is not ignored counts for one.
__global__ void __launch_bounds__(kThreads)
    add_up(const float* losses, const float* counts, const __grid_constant__ PerRow targets, int64_t ignore_index,
           int64_t rows, float* loss, float* count) {
  float own_loss = 0, own_count = 0;
  for_each_row_of_thread(rows, [&](int64_t row) {
    own_loss += losses[row], own_count += counts ? counts[row] : targets.integer(row) != ignore_index;
  });
  sum_over_block(own_loss, own_count);
  if (threadIdx.x == 0) loss[blockIdx.x] = own_loss, count[blockIdx.x] = own_count;
}

// Adds up the losses, in an order that depends on their number alone.
class Totals {
 public:
  template <class Args>
  Totals(const Args& args, Launch& launch)
      : blocks_(std::clamp<int64_t>(ceil_div(args.losses.elements(), 4 * kThreads), 1, 4 * kThreads)),
        partials_(launch.take<float>(blocks_ > 1 ? 2 * blocks_ : 0)) {}

  template <class Args>
  void write(const Args& args, const Launch& launch) const {
    const float *losses = args.losses.template data<float>(), *no_counts = nullptr;
    float *loss = args.loss.template data<float>(), *count = args.count.template data<float>();
    float *first_losses = blocks_ > 1 ? partials_ : loss, *first_counts = blocks_ > 1 ? partials_ + blocks_ : count;
    const PerRow targets(args.targets, 0);
    enqueue<add_up>({dim3(blocks_), dim3(kThreads)}, launch, losses, no_counts, targets, args.ignore_index,
                    args.losses.elements(), first_losses, first_counts);
    if (blocks_ == 1) return;
    enqueue<add_up>({dim3(1), dim3(kThreads)}, launch, static_cast<const float*>(first_losses),
                    static_cast<const float*>(first_counts), targets, args.ignore_index, blocks_, loss, count);
  }

 private:
  int64_t blocks_;
  float* partials_;
};

// Calls body(dtype as a constant), unless there is nothing to launch.
template <class Body>
void with_dtype_of(const Segments& all, const Launch& launch, Body body) {
  constexpr int64_t kMostClasses = (int64_t{1} << 30) - 1;  // columns are counted in 32 bits
  if (all.classes > kMostClasses) fail(LIGHTOP_UNSUPPORTED, "on CUDA, there may be at most ", kMostClasses, " classes");
  if (launch.sizing() || all.count() == 0) return;
  with_constant<Dtype{LIGHTOP_FLOAT32}, Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(all.logits.dtype, body);
}

// Several blocks on a multiprocessor hide each other's starts and ends. Few segments need larger teams to fill the
// card.
Teams streaming_teams(const Segments& all) { return Teams(all, 2 * kChunksAtOnce, all.count() < 512 ? kMaxTeam : 256); }

void measure_all(const Segments& all, const Measurements& results, const Launch& launch) {
  with_dtype_of(all, launch, [&](auto dtype) {
    const Teams teams = streaming_teams(all);
    enqueue<measure<dtype.value>>(teams.grid(all), launch, all, teams, results);
  });
}

void differentiate_all(const Segments& all, const GradientSource& source, const Tensor& output, const Launch& launch) {
  with_dtype_of(all, launch, [&](auto dtype) {
    const Teams teams = streaming_teams(all);
    enqueue<differentiate<dtype.value>>(teams.grid(all), launch, all, teams, source, StridedRows(output));
  });
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, Launch& launch) {
  const Totals totals(args, launch);
  const Objective objective(args, args.logits.width());
  measure_all(Segments(args), {objective, args.losses.data<float>(), args.stats.data<float>(), nullptr}, launch);
  if (!launch.sizing()) totals.write(args, launch);
}

void cross_entropy_backward(const CrossEntropyBackwardArgs& args, Launch& launch) {
  differentiate_all(Segments(args), GradientSource::of_losses(args), args.grad_logits, launch);
}

void cross_entropy_in_place(const CrossEntropyInPlaceArgs& args, Launch& launch) {
  const Segments all(args);
  with_dtype_of(all, launch, [&](auto dtype) {
    // A thread's share of shared memory is what lets a multiprocessor hold kMaxTeam threads, in blocks of any size.
    const int room = device_of(launch).shared_bytes_for(2) / (kMaxTeam / 2 * 16);
    const Teams teams(all, std::max(room, 1), kMaxTeam);
    const KeptChunks kept{static_cast<int>(std::min<int64_t>(room, ceil_div(teams.chunks, teams.size)))};
    const Measurements results{Objective(args, all.classes), args.losses.data<float>(), nullptr, nullptr};
    Grid grid = teams.grid(all);
    grid.shared_bytes = kept.count * teams.block_threads() * 16;
    enqueue<replace_with_gradient<dtype.value>>(grid, launch, all, teams, results, kept);
  });
}

void cross_entropy_terms(const CrossEntropyTermsArgs& args, Launch& launch) {
  measure_all(Segments(args, args.class_ids, args.part_ids.size(0)), {{}, nullptr, nullptr, args.terms.data<Terms>()},
              launch);
}

void cross_entropy_terms_backward(const CrossEntropyTermsBackwardArgs& args, Launch& launch) {
  differentiate_all(Segments(args, args.class_ids, args.terms.size(-2)), GradientSource::of_terms(args),
                    args.grad_logits ? args.grad_logits : args.logits, launch);
}

void cross_entropy_of_terms(const CrossEntropyOfTermsArgs& args, Launch& launch) {
  const Totals totals(args, launch);
  if (launch.sizing()) return;
  const PartedRows all(args);
  enqueue<combine_parts>(striding_grid(all.rows, kThreads, launch), launch, all, args.losses.data<float>());
  totals.write(args, launch);
}

void cross_entropy_of_terms_backward(const CrossEntropyOfTermsBackwardArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const PartedRows all(args);
  enqueue<differentiate_parts>(striding_grid(all.rows, kThreads, launch), launch, all, Incoming(args),
                               args.grad_terms.data(), args.grad_terms.dtype());
}

}  // namespace lightop::cross_entropy::gpu
