// The CTC loss. A sample has a column for the blank and one for each label, and a frame has a line of those.
//
//   describe  Checks the sample, and chains its repeated labels.
//   emit      Reads the logits, and gathers each column's log-probability.
//   sweep     Alpha and beta, side by side. A thread has a label and the blank before it, and stores only the label.
//   occupy    Each class's posterior. Repeats are added along their chain, so no atomics blur the order, and the blank
//             has what the labels leave.
#include "generated/ctc_args.h"
#include "generated/ctc_backward_args.h"
#include "lattice/gpu/logit_rows.cuh"
#include "lattice/gpu/sweep.cuh"
#include "runtime/divisor.h"

namespace lightop::lattice::gpu {
namespace {

constexpr int kDescribingThreads = 256, kNoColumn = -1;

struct Layout {
  Layout(const Tensor& logits, const Tensor& targets, bool time_major)
      : samples(logits.size(time_major)),
        frames(logits.size(!time_major)),
        labels(targets.width()),
        is_concatenated(targets.rank() == 1),
        is_time_major(time_major),
        line(labels + (is_concatenated ? samples : 1)),
        inner(std::max<int64_t>(logits.size(1), 1)) {
    require_loss_extents({logits.size(0), logits.size(1), logits.size(2), targets.width()});
  }

  int64_t columns() const { return is_concatenated ? line : line * samples; }
  int64_t mean_labels() const { return is_concatenated ? labels / std::max(samples, 1) : labels; }

  struct Place {
    int sample, frame;
  };
  LIGHTOP_DEVICE Place place_of(int64_t row) const {
    const auto parts = inner.divide(row);
    const int outer = parts.quotient, within = parts.remainder;
    return is_time_major ? Place{within, outer} : Place{outer, within};
  }
  LIGHTOP_DEVICE int64_t cell_of(int64_t first_column, int frame) const {
    return first_column * (is_concatenated ? 1 : frames) + frame * line;
  }

  int samples, frames, labels;
  bool is_concatenated, is_time_major;
  int64_t line;
  Divisor inner;
};

struct Forward {
  Layout layout;
  LogitRows rows;
  Integers targets, logit_lengths, target_lengths;
  int blank;
  bool zero_infinity;

  Sample* samples;
  int *classes, *next_repeats;  // by column
  float* emissions;             // by cell, as are these two
  Wide *alphas, *betas;

  // Saved, if there is to be a gradient.
  float *stats, *occupancy;
  int* column_classes;
  int64_t* spans;
};

LIGHTOP_DEVICE int64_t labels_before(const Forward& p, int sample) {
  __shared__ int64_t sums[kDescribingThreads];
  int64_t sum = 0;
  for (int other = threadIdx.x; other < sample; other += kDescribingThreads) {
    sum += labels_taken(p.target_lengths(other), p.layout.labels);
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  sum = 0;
  for (int i = 0; i < min(sample, kDescribingThreads); ++i) sum += sums[i];
  return sum;
}

__global__ void __launch_bounds__(kDescribingThreads) describe(const __grid_constant__ Forward p) {
  __shared__ int has_bad_label;
  const Layout& layout = p.layout;
  const int sample = blockIdx.x;
  const int64_t frames = p.logit_lengths(sample), length = p.target_lengths(sample);
  const int64_t first_label = layout.is_concatenated ? labels_before(p, sample) : 0;
  const int64_t first_column = layout.is_concatenated ? first_label + sample : sample * layout.line;
  const bool fits = frames >= 0 && frames <= layout.frames && length >= 0 && length <= layout.labels - first_label;
  const int columns = fits ? length + 1 : 0;
  int* const classes = p.classes + first_column;

  if (threadIdx.x == 0) has_bad_label = false;
  __syncthreads();
  bool is_bad = false;
  for (int column = threadIdx.x; column < columns; column += kDescribingThreads) {
    const int64_t value = column == 0 ? p.blank : p.targets(first_label + column - 1, sample);
    is_bad |= column > 0 && !is_label(value, p.blank, p.rows.classes);
    classes[column] = value;
    if (p.spans) p.column_classes[first_column + column] = value;
  }
  for (int column = columns + threadIdx.x; p.spans && !layout.is_concatenated && column < layout.line;
       column += kDescribingThreads) {
    p.column_classes[first_column + column] = kNoColumn;
  }
  if (is_bad) atomicAdd(&has_bad_label, 1);
  __syncthreads();
  const bool is_valid = fits && !has_bad_label;
  if (threadIdx.x == 0) {
    p.samples[sample] = {
        is_valid ? int(frames) : 0, is_valid ? int(length) : 0, first_column, Wide::zero(), is_valid, true};
    if (p.spans) p.spans[2 * sample] = first_column, p.spans[2 * sample + 1] = is_valid ? columns : 0;
  }
  if (!p.spans || !is_valid) return;
  for (int column = threadIdx.x + 1; column < columns; column += kDescribingThreads) {
    const int own = classes[column];
    int next = column + 1;
    while (next < columns && classes[next] != own) ++next;
    p.next_repeats[first_column + column] = next < columns ? next : kNoColumn;
    if (next < columns) p.column_classes[first_column + next] = kNoColumn;
  }
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kRowThreads) emit(const __grid_constant__ Forward p) {
  p.rows.for_each_row([&](int64_t index, bool exists) {
    const auto place = p.layout.place_of(index);
    Sample& sample = p.samples[place.sample];
    const bool counts = exists && place.frame < sample.frames;
    const LogitRow<kDtype> row(p.rows, index);
    const Softmax softmax = measure(row, counts);
    if (!counts) return;
    if (row.lane == 0 && !softmax.exists()) sample.is_sound = false;
    if (row.lane == 0 && p.stats) p.stats[2 * index] = softmax.largest, p.stats[2 * index + 1] = 1 / softmax.sum;
    const int* const classes = p.classes + sample.first_column;
    float* const line = p.emissions + p.layout.cell_of(sample.first_column, place.frame);
    const int labels = sample.labels;
#pragma unroll 4
    for (int column = row.lane; column <= labels; column += row.lanes) {
      line[column] = softmax.log2_probability(row[classes[column]]);
    }
  });
}

// Beta is alpha with the frames and the labels reversed. Both include their frame's own probability. The last position
// has only a blank, and one more step with nothing to emit leaves the likelihood in it.
class Walker {
 public:
  LIGHTOP_DEVICE Walker(const Forward& p, Sample& sample, bool reversed, int position)
      : steps(sample.frames + 1),
        likelihood_(!reversed && position == sample.labels ? &sample.likelihood : nullptr),
        frames_(sample.frames),
        has_label_(position < sample.labels),
        has_border_(threadIdx.x == 0 && position > 0),
        column_(reversed ? sample.labels - position : position + 1),
        earlier_column_(reversed ? column_ + 1 : column_ - 1),
        spacing_(reversed ? -p.layout.line : p.layout.line),
        blank_(position == 0 ? Wide::one() : Wide::zero()) {
    const int64_t first_cell = p.layout.cell_of(sample.first_column, reversed ? frames_ - 1 : 0);
    emissions_ = p.emissions + first_cell, states_ = (reversed ? p.betas : p.alphas) + first_cell;
    const int* const classes = p.classes + sample.first_column;
    may_skip_blank_ = has_label_ && position > 0 && classes[column_] != classes[earlier_column_];
  }

  LIGHTOP_DEVICE StepInputs load(int step) const {
    StepInputs inputs{0, 0, Wide::zero()};
    const float* const line = emissions_ + step * spacing_;
    if (step < frames_) inputs.blank = line[0];
    if (step < frames_ && has_label_) inputs.label = line[column_];
    if (has_border_ && step > 0 && step <= frames_) inputs.border = states_[(step - 1) * spacing_ + earlier_column_];
    return inputs;
  }

  LIGHTOP_DEVICE Wide advance(int step, const StepInputs& inputs, Wide earlier) {
    const Wide skipping{earlier.mantissa, may_skip_blank_ ? earlier.exponent : -INFINITY};
    label_ = (sum_of(label_, blank_, skipping) * Wide::from_log2(inputs.label)).normalized();
    blank_ = (sum_of(blank_, earlier) * Wide::from_log2(inputs.blank)).normalized();
    if (has_label_ && step < frames_) states_[step * spacing_ + column_] = label_;
    if (likelihood_ && step == frames_) *likelihood_ = blank_;
    return label_;
  }

  int steps;

 private:
  Wide* likelihood_;
  int frames_;
  bool has_label_, has_border_, may_skip_blank_;
  int column_, earlier_column_;
  int64_t spacing_;
  const float* emissions_;
  Wide* states_;
  Wide blank_, label_ = Wide::zero();
};

__global__ void __launch_bounds__(kMostSweepThreads) sweep_lattices(const __grid_constant__ Forward p, bool both_ways) {
  Sample& sample = p.samples[blockIdx.x >> both_ways];
  if (!sample.is_valid || !sample.is_sound || sample.labels > sample.frames) return;
  sweep(sample.labels + 1, [&](int position, int) { return Walker(p, sample, blockIdx.x & both_ways, position); });
}

__global__ void __launch_bounds__(kRowThreads) occupy(const __grid_constant__ Forward p) {
  p.rows.for_each_row([&](int64_t index, bool exists) {
    const auto place = p.layout.place_of(index);
    const Sample sample = p.samples[place.sample];
    const float weight = sample.gradient_weight(place.frame >= sample.frames, p.zero_infinity);
    const int64_t line = p.layout.cell_of(sample.first_column, place.frame);
    const int labels = exists && weight == 1 ? sample.labels : 0, lane = p.rows.own_lane();
    const int columns = !exists ? 0 : p.layout.is_concatenated ? labels + 1 : p.layout.line;
    float of_labels = 0;
    for (int column = lane + 1; column < columns; column += p.rows.lanes) {
      const bool heads_chain = column <= labels && p.column_classes[sample.first_column + column] != kNoColumn;
      float occupancy = 0;
      for (int repeat = heads_chain ? column : kNoColumn; repeat != kNoColumn;
           repeat = p.next_repeats[sample.first_column + repeat]) {
        const Wide onwards = p.betas[line + repeat] / Wide::from_log2(p.emissions[line + repeat]);
        occupancy += (p.alphas[line + repeat] / sample.likelihood * onwards).as_probability();
      }
      p.occupancy[line + column] = occupancy, of_labels += occupancy;
    }
    sum_over_lanes(p.rows.lanes, of_labels);
    if (!exists || lane != 0) return;
    if (weight == 1 || !p.layout.is_concatenated) p.occupancy[line] = fmaxf(1 - of_labels, 0);
    if (weight != 1) p.stats[2 * index] = 0, p.stats[2 * index + 1] = weight;
  });
}

struct Backward {
  Layout layout;
  LogitRows rows;
  Incoming incoming;
  const float *stats, *occupancy;
  const int* column_classes;
  const int64_t* spans;
  Matrix gradient;
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kRowThreads) differentiate(const __grid_constant__ Backward p) {
  p.rows.for_each_row([&](int64_t index, bool exists) {
    const Layout& layout = p.layout;
    const auto place = layout.place_of(index);
    // Whatever the spans hold, they stay within the line.
    const int64_t offset = layout.is_concatenated ? min(max(p.spans[2 * place.sample], int64_t{0}), layout.line) : 0;
    const int columns = min(max(p.spans[2 * place.sample + 1], int64_t{0}), layout.line - offset);
    const int64_t first_column = layout.is_concatenated ? offset : place.sample * layout.line;
    const RowGradient gradient{p.stats[2 * index], p.stats[2 * index + 1], p.incoming.factor(place.sample, columns - 1),
                               INFINITY};
    const LogitRow<kDtype> row(p.rows, index);
    write_gradient(row, exists, gradient, p.gradient.address(index, 0), p.gradient.dtype, [&](auto correct) {
      const float* const line = p.occupancy + layout.cell_of(first_column, place.frame);
#pragma unroll 4
      for (int column = row.lane; column < columns; column += row.lanes) {
        correct(p.column_classes[first_column + column], line[column]);
      }
    });
  });
}

}  // namespace

void ctc(const CtcArgs& args, Launch& launch) {
  const Layout layout(args.logits, args.targets, args.time_major);
  const bool saves = static_cast<bool>(args.stats);
  const int64_t columns = layout.columns(), cells = columns * layout.frames;
  const Forward p{layout,
                  LogitRows(args.logits, LogitRows::kRead, layout.mean_labels()),
                  Integers(args.targets),
                  Integers(args.logit_lengths),
                  Integers(args.target_lengths),
                  static_cast<int>(blank_class(args.blank, args.logits.width())),
                  args.zero_infinity,
                  launch.take<Sample>(layout.samples),
                  launch.take<int>(columns),
                  launch.take<int>(saves ? columns : 0),
                  launch.take<float>(cells),
                  launch.take<Wide>(cells),
                  launch.take<Wide>(saves ? cells : 0),
                  args.stats.data<float>(),
                  args.occupancy.data<float>(),
                  args.column_classes.data<int>(),
                  args.spans.data<int64_t>()};
  if (launch.sizing()) return;

  // No sample owns the columns of concatenated labels that are left over.
  if (layout.is_concatenated) fill_zero(args.occupancy, launch), fill_zero(args.column_classes, launch);
  if (layout.samples > 0) enqueue<describe>({dim3(layout.samples), dim3(kDescribingThreads)}, launch, p);
  if (p.rows.rows > 0) {
    with_float_dtype(args.logits.dtype(),
                     [&](auto dtype) { enqueue<emit<decltype(dtype)::value>>(p.rows.grid(), launch, p); });
  }
  if (layout.samples > 0) {
    enqueue<sweep_lattices>(sweep_grid(layout.samples, saves, std::min(layout.labels, layout.frames) + 1), launch, p,
                            saves);
  }
  if (saves && p.rows.rows > 0) enqueue<occupy>(p.rows.grid(), launch, p);
  enqueue_losses(p.samples, {args.mean, true, args.zero_infinity}, args.losses, args.loss, launch);
}

void ctc_backward(const CtcBackwardArgs& args, Launch& launch) {
  require_dense(args.stats, "stats");
  require_dense(args.occupancy, "occupancy");
  require_dense(args.column_classes, "column_classes");
  require_dense(args.spans, "spans");
  const Layout layout(args.logits, args.targets, args.time_major);
  if (launch.sizing() || !args.grad_logits || args.logits.elements() == 0) return;
  const Backward p{layout,
                   LogitRows(args.logits, LogitRows::kWrite, layout.mean_labels()),
                   Incoming(args, args.time_major, launch),
                   args.stats.data<float>(),
                   args.occupancy.data<float>(),
                   args.column_classes.data<int>(),
                   args.spans.data<int64_t>(),
                   dense_matrix(args.grad_logits)};
  with_float_dtype(args.logits.dtype(),
                   [&](auto dtype) { enqueue<differentiate<decltype(dtype)::value>>(p.rows.grid(), launch, p); });
}

}  // namespace lightop::lattice::gpu
