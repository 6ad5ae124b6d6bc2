// Cross-entropy on a GPU. Forward reads the logits once, and backward reads them again and writes their gradient,
// which is the least that can be done. The form that works in place does both in one kernel, from shared memory.
#include "cross_entropy/gpu/sweeps.cuh"
#include "generated/cross_entropy_args.h"
#include "generated/cross_entropy_backward_args.h"
#include "generated/cross_entropy_in_place_args.h"
#include "generated/cross_entropy_of_terms_args.h"
#include "generated/cross_entropy_of_terms_backward_args.h"
#include "generated/cross_entropy_scale_args.h"
#include "generated/cross_entropy_terms_args.h"
#include "generated/cross_entropy_terms_backward_args.h"
#include "gpu/block_reducer.cuh"
#include "gpu/shared_memory.cuh"
#include "runtime/divisor.h"
#include "runtime/error.h"

namespace lightop::cross_entropy::gpu {
namespace {

constexpr int kThreads = kMaxReducedThreads, kMaxResidentTeam = 512;

struct LoadFloat {
  LIGHTOP_DEVICE float operator()(const char* address, Dtype dtype) const { return load_float(address, dtype); }
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxTeam)
    measure(const __grid_constant__ Segments all, Teams teams, Measurements results) {
  teams.for_each_segment(all, [&](const Segment& segment, int64_t index, bool exists) {
    const Sweeps<kDtype> sweeps(all, segment, teams, all.logits);
    Terms terms;
    if (!segment.is_ignored) {
      sweeps.for_each_batch(0, kEveryBatch, [&](int batch) { sweeps.measure(batch, sweeps.load(batch), terms); });
      sweeps.measure_ends(terms);
    }
    sweeps.combine(terms);
    if (exists && teams.own_place() == 0) results.record(segment, index, terms);
  });
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxTeam)
    differentiate(const __grid_constant__ Segments all, Teams teams, const __grid_constant__ GradientSource source,
                  const __grid_constant__ StridedRows output) {
  teams.for_each_segment(all, [&](const Segment& segment, int64_t, bool) {
    // A large team's stores cover whole cache lines.
    const Sweeps<kDtype> sweeps(all, segment, teams, output, teams.size > kWarpSize ? 128 : 16);
    const Gradient gradient = source.at(segment, LoadFloat{});
    if (segment.is_ignored) return sweeps.write_zeros();
    sweeps.for_each_batch(0, kEveryBatch, [&](int batch) { sweeps.write(batch, sweeps.load(batch), gradient); });
    sweeps.write_ends(gradient);
  });
}

// For rows that all begin at aligned addresses. A block stays resident, and writes one row's gradient while it measures
// the next, so memory never waits for arithmetic. Each thread holds its first `kept` batches in shared memory that no
// other touches: as it writes one, it starts to fetch the next row's into its place, and it measures that one a few
// batches later. The rest of a longer row is read again, mostly from L2.
template <Dtype kDtype>
__global__ void __launch_bounds__(kMaxResidentTeam)
    replace_with_gradient(const __grid_constant__ Segments all, Teams teams, Measurements results, int kept) {
  constexpr int kLag = 3;
  const uint32_t slots = pinned_address(ptx::dynamic_shared_memory() + threadIdx.x * 16);
  auto slot = [&](int batch, int i) { return slots + (batch * kChunksAtOnce + i) * teams.size * 16; };
  auto held = [&](int batch) {
    typename Sweeps<kDtype>::Batch raw;
    unrolled<kChunksAtOnce>([&](int i) { load_words<4>(shared_at<char>(slot(batch, i)), raw.chunks[i].words); });
    return raw;
  };
  const Segment no_row{0, 0, 0, all.classes, 0, -1, true};
  auto row_at = [&](int64_t index) { return index < all.rows ? all[index] : no_row; };

  // The first turn only measures, and the last only writes.
  Segment written = no_row, measured = row_at(blockIdx.x);
  Gradient gradient{};
#pragma unroll 1
  for (int64_t index = blockIdx.x; index < all.rows + gridDim.x; index += gridDim.x) {
    const Segment next = row_at(index + gridDim.x);
    const Sweeps<kDtype> writer(all, written, teams, all.logits), reader(all, measured, teams, all.logits);
    const bool writes = !written.is_ignored, reads = !measured.is_ignored;
    Terms terms;
    if (reads) reader.measure_ends(terms);
    int landed = 0;
    writer.for_each_batch(0, kept, [&](int batch) {
      if (writes) writer.write(batch, held(batch), gradient);
      if (!reads) return;
      unrolled<kChunksAtOnce>([&](int i) { ptx::copy_async<16>(slot(batch, i), reader.address(batch, i), 16); });
      ptx::end_copy_batch();
      ptx::await_copy_batches<kLag>();
      if (batch >= kLag) reader.measure(landed, held(landed), terms), ++landed;
    });
    writer.for_each_batch(kept, kEveryBatch, [&](int batch) {
      typename Sweeps<kDtype>::Batch later;
      if (reads) later = reader.load(batch);
      if (writes) writer.write(batch, writer.load(batch), gradient);
      if (reads) reader.measure(batch, later, terms);
    });
    if (writes) writer.write_ends(gradient);
    if (!writes && index >= gridDim.x) writer.write_zeros();

    if (reads) {
      ptx::await_copy_batches<0>();
      reader.for_each_batch(landed, kept, [&](int batch) { reader.measure(batch, held(batch), terms); });
      reader.combine(terms);
      gradient = {terms.largest, results.objective.slopes(terms.largest, terms.sum, measured.target, 1)};
    }
    if (index < all.rows && threadIdx.x == 0) results.record(measured, index, terms);
    written = measured, measured = next;
  }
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
      : blocks_(std::clamp<int64_t>(ceil_div(args.losses.elements(), 8 * kThreads), 1, 4 * kThreads)),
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

// The size of team that makes about so many threads for each multiprocessor.
int team_for(int threads_each, const Segments& all, const Launch& launch) {
  const int64_t size = next_power_of_two(int64_t{threads_each} * device_of(launch).multiprocessors / all.count());
  return std::clamp<int64_t>(size, kWarpSize, kMaxTeam);
}

// A thread's start and end cost as much as five chunks, so each takes many while that still fills the card.
Teams measuring_teams(const Segments& all, const Launch& launch) {
  const int thrifty = Teams(all, 8 * kChunksAtOnce, team_for(4096, all, launch)).size;
  return Teams(all, 2 * kChunksAtOnce, std::max(thrifty, team_for(1024, all, launch)));
}

// Writes are faster in long runs.
Teams writing_teams(const Segments& all, const Launch& launch) {
  return Teams(all, 2 * kChunksAtOnce, team_for(16384, all, launch));
}

void measure_all(Segments all, const Measurements& results, const Launch& launch) {
  all.needs_total = results.terms || results.objective.smoothing > 0;
  with_dtype_of(all, launch, [&](auto dtype) {
    const Teams teams = measuring_teams(all, launch);
    enqueue<measure<dtype.value>>(teams.grid(all), launch, all, teams, results);
  });
}

void differentiate_all(const Segments& all, const GradientSource& source, const Tensor& output, const Launch& launch) {
  with_dtype_of(all, launch, [&](auto dtype) {
    const Teams teams = writing_teams(all, launch);
    enqueue<differentiate<dtype.value>>(teams.grid(all), launch, all, teams, source, StridedRows(output));
  });
}

// Dense rows move 32 bytes to a thread at once.
__global__ void __launch_bounds__(kThreads)
    scale(const __grid_constant__ StridedRows x, const float* factor, Divisor chunks_in_row, int64_t chunks,
          int64_t width, char* y, Dtype dtype) {
  constexpr int kSize = 8;
  const Chunk<kSize> factors = filled<kSize>(*factor);
  for_each_row_of_thread(chunks, [&](int64_t chunk) {
    const auto [row, place] = chunks_in_row.divide(chunk);
    const ElementSet elements = elements_within<kSize>(place * kSize, width);
    Chunk<kSize> values = unpack(
        load_some<kSize>(x.address(row, place * kSize), LIGHTOP_FLOAT32, elements, x.column_stride), LIGHTOP_FLOAT32);
    multiply(values, factors);
    store_some(y + (row * width + place * kSize) * float_bytes(dtype), dtype, elements, pack(values, dtype));
  });
}

}  // namespace

void cross_entropy_scale(const CrossEntropyScaleArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const int64_t width = args.x.width(), chunks_in_row = ceil_div(width, 8), chunks = args.x.rows() * chunks_in_row;
  enqueue<scale>(task_grid(ceil_div(chunks, kThreads), kThreads), launch, StridedRows(args.x),
                 args.factor.data<const float>(), Divisor(chunks_in_row), chunks, width, args.y.data(), args.y.dtype());
}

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
  Segments all(args);
  all.needs_total = args.label_smoothing > 0;
  const Teams teams(all, 6 * kChunksAtOnce, kMaxResidentTeam);
  const bool are_rows_aligned = all.logits.column_stride == 1 && is_aligned(all.logits.data, 16) &&
                                all.logits.row_offset.congruent(0, 16 / float_bytes(all.logits.dtype));
  Measurements results{Objective(args, all.classes), args.losses.data<float>(), nullptr, nullptr};
  if (!are_rows_aligned || teams.size < kWarpSize) {
    results.stats = launch.take<float>(all.rows, 2);
    measure_all(all, results, launch);
    return differentiate_all(all, GradientSource::of_unit_gradients(results), args.logits, launch);
  }
  with_dtype_of(all, launch, [&](auto dtype) {
    constexpr int kStaticBytes = 512;
    const DeviceInfo& device = device_of(launch);
    const int batch_bytes = teams.size * kChunksAtOnce * 16;
    const int kept = std::min<int64_t>((device.max_shared_bytes - kStaticBytes) / batch_bytes,
                                       ceil_div(teams.chunks, teams.size * kChunksAtOnce));
    int resident = 1;
    while (resident < kMaxResidentTeam / teams.size &&
           kept * batch_bytes + kStaticBytes <= device.shared_bytes_for(resident + 1)) {
      ++resident;
    }
    const Grid grid{dim3(std::min<int64_t>(all.rows, resident * device.multiprocessors)), dim3(teams.size),
                    kept * batch_bytes};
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
