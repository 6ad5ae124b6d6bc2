// The RNN-T loss. A cell is a frame and a position in the transcript, and has a row of logits.
//
//   describe  Checks the sample.
//   emit      Reads the logits, for each cell's log-probabilities of the blank and of the next label.
//   sweep     Beta and alpha, side by side, a diagonal at each step.
//   occupy    The posteriors of each cell's two transitions.
//
// Each position's frames are rotated by its number, so that a diagonal lies together in memory.
#include "generated/rnnt_args.h"
#include "generated/rnnt_backward_args.h"
#include "lattice/gpu/logit_rows.cuh"
#include "lattice/gpu/sweep.cuh"
#include "runtime/divisor.h"

namespace lightop::lattice::gpu {
namespace {

struct Layout {
  Layout(const Tensor& logits, const Tensor& targets, int64_t blank)
      : samples(logits.size(0)),
        frames(logits.size(1)),
        positions(logits.size(2)),
        most_labels(std::min<int64_t>(targets.width(), positions - 1)),
        blank(blank_class(blank, logits.width())),
        targets(targets),
        by_frames(std::max(frames, 1)),
        by_positions(std::max(positions, 1)) {
    require_loss_extents({logits.size(0), logits.size(1), logits.size(2), logits.size(3)});
  }

  struct Place {
    int sample, frame, position;
  };
  LIGHTOP_DEVICE Place place_of(int64_t row) const {
    const auto in_line = by_positions.divide(row), in_sample = by_frames.divide(in_line.quotient);
    return {int(in_sample.quotient), int(in_sample.remainder), int(in_line.remainder)};
  }

  int samples, frames, positions, most_labels, blank;
  Integers targets;
  Divisor by_frames, by_positions;
};

// Where one position's cells are.
struct Column {
  LIGHTOP_DEVICE Column(const Layout& layout, int sample, int own_frames, int position)
      : first(int64_t{sample} * layout.frames * layout.positions + position),
        frames(own_frames),
        rotation(static_cast<uint32_t>(position) % own_frames),
        spacing(layout.positions) {}

  LIGHTOP_DEVICE int64_t operator[](int frame) const {
    const int line = frame + rotation;
    return first + wide_product(line < frames ? line : line - frames, spacing);
  }

  int64_t first;
  int frames, rotation, spacing;
};

struct Emission {
  float blank, label;
};

// A row's entry in `stats`.
struct CellStats {
  float largest, weight, blank_occupancy, label_occupancy;
};

struct Forward {
  Layout layout;
  LogitRows rows;
  Integers logit_lengths, target_lengths;
  float label_boost;

  Sample* samples;
  Emission* emissions;
  Wide *betas, *alphas;
  CellStats* stats;
};

__global__ void __launch_bounds__(kWarpSize) describe(const __grid_constant__ Forward p) {
  const Layout& layout = p.layout;
  const int64_t frames = p.logit_lengths(blockIdx.x), labels = p.target_lengths(blockIdx.x);
  const bool fits = frames >= 1 && frames <= layout.frames && labels >= 0 && labels <= layout.most_labels;
  float bad_labels = 0;
  for (int i = threadIdx.x; fits && i < labels; i += kWarpSize) {
    bad_labels += !is_label(layout.targets(i, blockIdx.x), layout.blank, p.rows.classes);
  }
  sum_over_lanes(kWarpSize, bad_labels);
  const bool is_valid = fits && bad_labels == 0;
  if (threadIdx.x == 0) {
    p.samples[blockIdx.x] = {is_valid ? int(frames) : 0, is_valid ? int(labels) : 0, 0, Wide::zero(), is_valid, true};
  }
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kRowThreads) emit(const __grid_constant__ Forward p) {
  p.rows.for_each_row([&](int64_t index, bool exists) {
    const auto place = p.layout.place_of(index);
    Sample& sample = p.samples[place.sample];
    const int frames = sample.frames, labels = sample.labels;
    const bool counts = exists && place.frame < frames && place.position <= labels;
    const LogitRow<kDtype> row(p.rows, index);
    // Asked for first, so that it does not wait behind the row.
    const int label = counts && place.position < labels ? p.layout.targets(place.position, place.sample) : -1;
    const Softmax softmax = measure(row, counts);
    if (!counts || row.lane != 0) return;
    if (!softmax.exists()) sample.is_sound = false;
    if (p.stats) p.stats[index].largest = softmax.largest, p.stats[index].weight = 1 / softmax.sum;
    p.emissions[Column(p.layout, place.sample, frames, place.position)[place.frame]] = {
        softmax.log2_probability(row[p.layout.blank]), label < 0 ? -INFINITY : softmax.log2_probability(row[label])};
  });
}

// A cell's value is its predecessor's in time by a blank, plus its predecessor's in the transcript by a label. Alpha
// takes those probabilities from the predecessors, and beta, which runs from the last cell, from the cell itself.
class Walker {
 public:
  LIGHTOP_DEVICE Walker(const Forward& p, int index, bool is_alpha, int order, int width)
      : steps(p.samples[index].frames + width - 1),
        emissions_(p.emissions),
        states_(is_alpha ? p.alphas : p.betas),
        likelihood_(!is_alpha && order == p.samples[index].labels ? &p.samples[index].likelihood : nullptr),
        is_alpha_(is_alpha),
        is_first_(order == 0),
        frames_(order <= p.samples[index].labels ? p.samples[index].frames : 0),
        own_(column(p, index, is_alpha, order)),
        earlier_(column(p, index, is_alpha, max(order - 1, 0))),
        value_(is_first_ ? Wide::one() : Wide::zero()) {}

  LIGHTOP_DEVICE StepInputs load(int step) const {
    StepInputs inputs{0, -INFINITY, Wide::zero()};
    const int done = step - threadIdx.x, frame = frame_after(done);
    if (done < 0 || done >= frames_) return inputs;
    if (!is_alpha_ || done > 0) inputs.blank = emissions_[own_[frame - is_alpha_]].blank;
    if (!is_first_) inputs.label = emissions_[is_alpha_ ? earlier_[frame] : own_[frame]].label;
    if (!is_first_ && threadIdx.x == 0) inputs.border = states_[earlier_[frame]];
    return inputs;
  }

  LIGHTOP_DEVICE Wide advance(int step, const StepInputs& inputs, Wide earlier) {
    // Outside its frames, a position's inputs leave it as it is.
    value_ = sum_of(value_ * Wide::from_log2(inputs.blank), earlier * Wide::from_log2(inputs.label)).normalized();
    const int done = step - threadIdx.x;
    if (done >= 0 && done < frames_) states_[own_[frame_after(done)]] = value_;
    if (likelihood_ && done == frames_ - 1) *likelihood_ = value_;
    return value_;
  }

  int steps;

 private:
  LIGHTOP_DEVICE static Column column(const Forward& p, int index, bool is_alpha, int order) {
    const Sample& sample = p.samples[index];
    return Column(p.layout, index, sample.frames, is_alpha ? order : sample.labels - order);
  }
  LIGHTOP_DEVICE int frame_after(int done) const { return is_alpha_ ? done : frames_ - 1 - done; }

  const Emission* emissions_;
  Wide *states_, *likelihood_;
  bool is_alpha_, is_first_;
  int frames_;
  Column own_, earlier_;
  Wide value_;
};

__global__ void __launch_bounds__(kMostSweepThreads) sweep_lattices(const __grid_constant__ Forward p, bool both_ways) {
  const int index = blockIdx.x >> both_ways;
  const Sample& sample = p.samples[index];
  if (!sample.is_valid || !sample.is_sound) return;
  sweep(sample.labels + 1,
        [&](int order, int width) { return Walker(p, index, blockIdx.x & both_ways, order, width); });
}

__global__ void __launch_bounds__(kRowThreads) occupy(const __grid_constant__ Forward p) {
  for (int64_t index = int64_t{blockIdx.x} * kRowThreads + threadIdx.x; index < p.rows.rows;
       index += int64_t{gridDim.x} * kRowThreads) {
    const auto [number, frame, position] = p.layout.place_of(index);
    const Sample sample = p.samples[number];
    const float weight = sample.gradient_weight(frame >= sample.frames || position > sample.labels);
    CellStats& stats = p.stats[index];
    if (weight != 1) {
      stats = {0, weight, 0, 0};
      continue;
    }
    const Column own(p.layout, number, sample.frames, position), next(p.layout, number, sample.frames, position + 1);
    const bool has_label = position < sample.labels;
    const Wide after_blank = frame + 1 < sample.frames ? p.betas[own[frame + 1]]
                             : has_label               ? Wide::zero()
                                                       : Wide::one();
    const Wide after_label = has_label ? p.betas[next[frame]] : Wide::zero();
    const Wide before = p.alphas[own[frame]] / sample.likelihood;
    const Emission emission = p.emissions[own[frame]];
    const float blank = (before * (Wide::from_log2(emission.blank) * after_blank)).as_probability();
    const float label = (before * (Wide::from_log2(emission.label) * after_label)).as_probability() * p.label_boost;
    stats = {stats.largest, stats.weight * (blank + label), blank, label};
  }
}

struct Backward {
  Layout layout;
  LogitRows rows;
  Incoming incoming;
  float limit;
  const CellStats* stats;
  Matrix gradient;
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kRowThreads) differentiate(const __grid_constant__ Backward p) {
  p.rows.for_each_row([&](int64_t index, bool exists) {
    const auto place = p.layout.place_of(index);
    const CellStats stats = p.stats[index];
    const LogitRow<kDtype> row(p.rows, index);
    const bool has_label = row.lane == 1 && stats.label_occupancy > 0 && place.position < p.layout.most_labels;
    const int64_t occupied = has_label       ? p.layout.targets(place.position, place.sample)
                             : row.lane == 0 ? p.layout.blank
                                             : -1;
    const RowGradient gradient{stats.largest, stats.weight, p.incoming.factor(place.sample), p.limit};
    write_gradient(row, exists, gradient, p.gradient.address(index, 0), p.gradient.dtype,
                   [&](auto correct) { correct(occupied, has_label ? stats.label_occupancy : stats.blank_occupancy); });
  });
}

}  // namespace

void rnnt(const RnntArgs& args, Launch& launch) {
  const Layout layout(args.logits, args.targets, args.blank);
  const bool saves = static_cast<bool>(args.stats);
  const int64_t cells = args.logits.rows();
  const Forward p{layout,
                  LogitRows(args.logits, LogitRows::kRead),
                  Integers(args.logit_lengths),
                  Integers(args.target_lengths),
                  1 + args.fastemit_lambda,
                  launch.take<Sample>(layout.samples),
                  launch.take<Emission>(cells),
                  launch.take<Wide>(cells),
                  launch.take<Wide>(saves ? cells : 0),
                  args.stats.data<CellStats>()};
  if (launch.sizing()) return;

  if (layout.samples > 0) enqueue<describe>({dim3(layout.samples), dim3(kWarpSize)}, launch, p);
  if (cells > 0) {
    with_float_dtype(args.logits.dtype(),
                     [&](auto dtype) { enqueue<emit<decltype(dtype)::value>>(p.rows.grid(), launch, p); });
    enqueue<sweep_lattices>(sweep_grid(layout.samples, saves, layout.most_labels + 1), launch, p, saves);
    if (saves) enqueue<occupy>(striding_grid(cells, kRowThreads, launch), launch, p);
  }
  enqueue_losses(p.samples, {args.mean, false, false}, args.losses, args.loss, launch);
}

void rnnt_backward(const RnntBackwardArgs& args, Launch& launch) {
  require_dense(args.stats, "stats");
  const Layout layout(args.logits, args.targets, args.blank);
  if (launch.sizing() || !args.grad_logits || args.logits.elements() == 0) return;
  const Backward p{layout,
                   LogitRows(args.logits, LogitRows::kWrite),
                   Incoming(args, 0, launch),
                   args.clamp > 0 ? args.clamp : INFINITY,
                   args.stats.data<CellStats>(),
                   dense_matrix(args.grad_logits)};
  with_float_dtype(args.logits.dtype(),
                   [&](auto dtype) { enqueue<differentiate<decltype(dtype)::value>>(p.rows.grid(), launch, p); });
}

}  // namespace lightop::lattice::gpu
