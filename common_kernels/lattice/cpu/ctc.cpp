// The CTC loss on the CPU. lattice/problem.h says what it makes of each sample.
//
// Forward first shares out the rows, which it reads once for their softmax and the probabilities of the sample's
// labels. It then shares out the samples: each sweeps its frames forward for the loss and back for the occupancies, a
// vector of labels at a time. Backward shares out the rows again, and writes each once: its softmax less its
// occupancies.
//
// A sample's span is its first column and its number of columns: the blank's, then one for each label. Its occupancies
// are a dense [frames, columns] block, at `frames` times its first column.
#include "generated/ctc_args.h"
#include "generated/ctc_backward_args.h"
#include "lattice/cpu/logit_rows.h"

namespace lightop::lattice::LIGHTOP_ISA {
namespace {

struct Span {
  int64_t first, count;
};

struct Extents {
  Extents(const Tensor& logits, bool time_major)
      : time_major(time_major),
        samples(logits.size(time_major)),
        frames(logits.size(!time_major)),
        classes(logits.size(2)) {}

  int64_t row(int64_t sample, int64_t frame) const {
    return time_major ? frame * samples + sample : sample * frames + frame;
  }

  // Calls body(row, sample, frame) in parallel. `extra` is a row's work besides its classes.
  template <class Body>
  void for_each_row(const Launch& launch, int64_t extra, Body body) const {
    const int64_t inner = time_major ? samples : frames;
    for_each_in_parallel(samples * frames, classes + extra, launch, [&](int64_t row) {
      const int64_t major = row / inner, minor = row % inner;
      body(row, time_major ? minor : major, time_major ? major : minor);
    });
  }

  bool time_major;
  int64_t samples, frames, classes;
};

using Probabilities = Probability<Doubles>;

// An array of probabilities, with the exponents apart so that vectors load at any position.
struct ProbabilityArray {
  double *mantissas, *exponents;

  LIGHTOP_INLINE Probabilities load(int64_t at) const {
    return {WholeStep{at}.load<Doubles>(mantissas), WholeStep{at}.load<Doubles>(exponents)};
  }
  LIGHTOP_INLINE void store(int64_t at, Probabilities value) const {
    WholeStep{at}.store(mantissas, value.mantissa), WholeStep{at}.store(exponents, value.exponent);
  }
  Probability<double> operator[](int64_t at) const { return {mantissas[at], exponents[at]}; }
};

// One sample's sweeps. Its labels are at positions 1 to `labels`, between positions that hold none. Each position also
// has the blank that a sweep meets after that label, which makes the two directions mirror images.
class Lattice {
 public:
  // The most by which a pitch exceeds the labels, with a guard at either end.
  static constexpr int64_t kSpare = 3 + kDoubleLanes;
  static constexpr int64_t kScratchRows = 5;

  static int64_t pitch_for(int64_t labels) { return round_up(labels + 2, kDoubleLanes); }

  // For each frame, `emissions` has a pitch of base-2 log-probabilities, and `alphas`, unless null, room for two.
  Lattice(int64_t frames, int64_t labels, const int64_t* classes, const double* emissions, const double* blanks,
          double* alphas, double* scratch)
      : frames_(frames),
        labels_(labels),
        pitch_(pitch_for(labels)),
        emissions_(emissions),
        blank_emissions_(blanks),
        alphas_(alphas),
        on_label_{scratch_row(scratch, 0), scratch_row(scratch, 1)},
        on_blank_{scratch_row(scratch, 2), scratch_row(scratch, 3)},
        skips_(scratch_row(scratch, 4)) {
    for (int64_t j = 0; j <= pitch_; ++j) {
      skips_[j] = j >= 2 && j <= labels && classes[j] != classes[j - 1] ? 0 : -INFINITY;
    }
  }

  Probability<double> likelihood() const {
    start(0);
    for (int64_t t = 0; t < frames_; ++t) {
      step<-1>(t, [&](int64_t j, Probabilities, Probabilities emitted) {
        if (alphas_) alphas(t).store(j, emitted);
      });
    }
    return (on_label_[labels_] + on_blank_[labels_]).normalised();
  }

  // Each frame's sum to 1, which gives the blank's.
  void write_occupancies(Probability<double> likelihood, float* occupancy) const {
    const Probabilities inverse = broadcast(likelihood.inverse());
    start(labels_ + 1);
    for (int64_t t = frames_ - 1; t >= 0; --t) {
      const ProbabilityArray alpha = alphas(t);
      Doubles sums{};
      step<1>(t, [&](int64_t j, Probabilities beta, Probabilities) {
        const Doubles share = (alpha.load(j) * beta * inverse).plain();
        WholeStep{j}.store(alpha.mantissas, share);
        sums += share;
      });
      double blank = 1;
      for (int lane = 0; lane < kDoubleLanes; ++lane) blank -= sums[lane];
      alpha.mantissas[0] = std::max(blank, 0.);
      std::copy_n(alpha.mantissas, labels_ + 1, occupancy + t * (labels_ + 1));
    }
  }

 private:
  static Probabilities broadcast(Probability<double> p) { return {p.mantissa - Doubles{}, p.exponent - Doubles{}}; }

  double* scratch_row(double* scratch, int index) const { return scratch + index * (pitch_ + 2) + 1; }
  ProbabilityArray alphas(int64_t t) const { return {alphas_ + 2 * t * pitch_, alphas_ + (2 * t + 1) * pitch_}; }

  void start(int64_t position) const {
    for (const ProbabilityArray& states : {on_label_, on_blank_}) {
      std::fill_n(states.mantissas - 1, pitch_ + 2, 1.);
      std::fill_n(states.exponents - 1, pitch_ + 2, -INFINITY);
    }
    on_blank_.exponents[position] = 0;
  }

  // Takes in a frame, in place. Paths come from the position at kFrom. Calls visit(position, arrived, emitted) with the
  // labels' states before and after the frame's emission.
  template <int kFrom, class Visit>
  [[gnu::flatten]] void step(int64_t t, Visit visit) const {
    const ProbabilityArray on_label = on_label_, on_blank = on_blank_;
    const double *emissions = emissions_ + t * pitch_, *skips = skips_ + (kFrom > 0);
    const Probabilities blank_emission = Probabilities::from_log2(blank_emissions_[t] - Doubles{});
    for (int64_t done = 0, pitch = pitch_; done < pitch; done += kDoubleLanes) {
      const WholeStep s{kFrom > 0 ? done : pitch - kDoubleLanes - done};
      const Probabilities label = on_label.load(s.at), blank = on_blank.load(s.at);
      Probabilities skipping = on_label.load(s.at + kFrom);
      skipping.exponent += s.load<Doubles>(skips);
      const Probabilities arrived = label + (on_blank.load(s.at + kFrom) + skipping);
      const Probabilities emitted = (arrived * Probabilities::from_log2(s.load<Doubles>(emissions))).normalised();
      on_label.store(s.at, emitted);
      on_blank.store(s.at, ((label + blank) * blank_emission).normalised());
      visit(s.at, arrived, emitted);
    }
  }

  int64_t frames_, labels_, pitch_;
  const double *emissions_, *blank_emissions_;
  double* alphas_;
  ProbabilityArray on_label_, on_blank_;
  double* skips_;  // 0 where a path may come straight from the label before, and otherwise -inf
};

class Forward {
 public:
  Forward(const CtcArgs& args, Launch& launch)
      : args_(args),
        extents_(args.logits, args.time_major),
        logits_(args.logits),
        stats_(args.stats.data<RowStats>()),
        columns_(args.targets.elements() + extents_.samples),
        positions_(args.targets.elements() + extents_.samples * Lattice::kSpare),
        samples_(launch.take<Sample>(extents_.samples)),
        classes_(launch.take<int64_t>(columns_)),
        emissions_(launch.take<double>(extents_.frames, positions_)),
        blank_emissions_(launch.take<double>(extents_.frames * extents_.samples)),
        alphas_(args.for_backward ? launch.take<double>(2, extents_.frames, positions_) : nullptr),
        scratch_(launch.take<double>(Lattice::kScratchRows, positions_)) {}

  void run(const Launch& launch) const {
    constexpr int64_t kWorkOfPosition = 16;  // in logits
    const int64_t frames = extents_.frames, usual = positions_ / std::max<int64_t>(extents_.samples, 1);
    list_samples();
    if (args_.for_backward && columns_ > 0) save_columns(launch);
    extents_.for_each_row(launch, usual, [this](auto... where) { measure(where...); });
    for_each_in_parallel(extents_.samples, frames * usual * kWorkOfPosition, launch, [this](int64_t n) { sweep(n); });
    write_total(args_, launch, [this](int64_t n) { return samples_[n].labels; });
  }

 private:
  // An invalid one has no frames and no labels.
  struct Sample {
    bool valid = false;
    int64_t frames = 0, labels = 0, first_column = 0, first_position = 0;
  };

  void list_samples() const {
    const Integers targets(args_.targets), logit_lengths(args_.logit_lengths), target_lengths(args_.target_lengths);
    const bool concatenated = args_.targets.rank() == 1;
    const int64_t width = args_.targets.width(), blank = blank_class(args_.blank, extents_.classes);
    std::fill_n(classes_, columns_, -1);
    int64_t first_label = 0, column = 0, position = 0;
    for (int64_t n = 0; n < extents_.samples; ++n) {
      const int64_t frames = logit_lengths(n), labels = target_lengths(n);
      bool valid = frames >= 0 && frames <= extents_.frames && labels >= 0 && labels <= width - first_label;
      for (int64_t j = 0; valid && j < labels; ++j) {
        classes_[column + 1 + j] = targets(first_label + j, n);
        valid = is_label(classes_[column + 1 + j], blank, extents_.classes);
      }
      if (concatenated) first_label += labels_taken(labels, width);
      samples_[n] = valid ? Sample{true, frames, labels, column, position} : Sample{};
      if (!valid) continue;
      classes_[column] = blank;
      column += labels + 1, position += labels + Lattice::kSpare;
    }
  }

  void save_columns(const Launch& launch) const {
    std::copy_n(classes_, columns_, args_.column_classes.data<int32_t>());
    for (int64_t n = 0; n < extents_.samples; ++n) {
      args_.spans.data<Span>()[n] = {samples_[n].first_column, samples_[n].labels + samples_[n].valid};
    }
    for_each_in_parallel(extents_.frames, columns_, launch, [this](int64_t part) {
      std::fill_n(args_.occupancy.data<float>() + part * columns_, columns_, 0.f);
    });
  }

  void measure(int64_t row, int64_t n, int64_t t) const {
    const Sample sample = samples_[n];
    if (t >= sample.frames) {
      if (stats_) stats_[row] = {0, sample.valid ? 0 : NAN};
      return;
    }
    const int64_t *classes = classes_ + sample.first_column, pitch = Lattice::pitch_for(sample.labels);
    double* emissions = emissions_ + extents_.frames * sample.first_position + t * pitch;
    const Softmax softmax = measure_row(logits_, row, extents_.classes, [&](const Tile& tile, const float* x) {
      for (int64_t j = 0; j <= sample.labels; ++j) {
        if (holds(tile, classes[j])) emissions[j] = x[classes[j] - tile.column];
      }
    });
    for (int64_t j = 0; j <= sample.labels; ++j) emissions[j] = softmax.log2_probability(emissions[j]);
    blank_emissions_[n * extents_.frames + t] = emissions[0];
    emissions[0] = -INFINITY;
    std::fill(emissions + sample.labels + 1, emissions + pitch, -INFINITY);
    if (stats_) stats_[row] = {softmax.maximum, static_cast<float>(1 / softmax.sum)};
  }

  void sweep(int64_t n) const {
    const Sample sample = samples_[n];
    const double* blanks = blank_emissions_ + n * extents_.frames;
    if (!sample.valid || std::any_of(blanks, blanks + sample.frames, [](double x) { return std::isnan(x); })) {
      return give_up(n, NAN, NAN);
    }
    const int64_t first = extents_.frames * sample.first_position;
    const Lattice lattice(sample.frames, sample.labels, classes_ + sample.first_column, emissions_ + first, blanks,
                          alphas_ ? alphas_ + 2 * first : nullptr,
                          scratch_ + Lattice::kScratchRows * sample.first_position);
    const Probability<double> likelihood = lattice.likelihood();
    const float loss = likelihood.negative_log();
    if (std::isinf(loss)) return args_.zero_infinity ? give_up(n, 0, 0) : give_up(n, loss, NAN);
    args_.losses.data<float>()[n] = loss;
    if (!args_.for_backward) return;
    lattice.write_occupancies(likelihood, args_.occupancy.data<float>() + extents_.frames * sample.first_column);
  }

  void give_up(int64_t n, float loss, float gradient) const {
    args_.losses.data<float>()[n] = loss;
    for (int64_t t = 0; stats_ && t < samples_[n].frames; ++t) stats_[extents_.row(n, t)].weight = gradient;
  }

  const CtcArgs& args_;
  Extents extents_;
  StridedRows logits_;
  RowStats* stats_;
  int64_t columns_, positions_;  // of all samples, at most
  Sample* samples_;
  int64_t* classes_;
  double *emissions_, *blank_emissions_, *alphas_, *scratch_;
};

}  // namespace

void ctc(const CtcArgs& args, Launch& launch) {
  const Forward forward(args, launch);
  if (!launch.sizing()) forward.run(launch);
}

void ctc_backward(const CtcBackwardArgs& args, Launch& launch) {
  require_dense(args.stats, "stats");
  require_dense(args.occupancy, "occupancy");
  require_dense(args.column_classes, "column_classes");
  require_dense(args.spans, "spans");
  if (!args.grad_logits) return;
  const Extents extents(args.logits, args.time_major);
  const int64_t columns = args.column_classes.elements();
  const auto span_of = [&](int64_t n) {
    const Span span = args.spans.data<Span>()[n];
    return span.first >= 0 && span.count >= 0 && span.count <= columns - span.first ? span : Span{0, 0};
  };
  const float* scales =
      incoming_gradients(args, args.time_major, launch, [&](int64_t n) { return span_of(n).count - 1; });
  if (launch.sizing()) return;

  const StridedRows logits(args.logits), gradient(args.grad_logits);
  const int64_t usual = columns / std::max<int64_t>(extents.samples, 1);
  extents.for_each_row(launch, usual, [&](int64_t row, int64_t n, int64_t t) {
    const Span span = span_of(n);
    const int32_t* classes = args.column_classes.data<int32_t>() + span.first;
    const float *occupancy = args.occupancy.data<float>() + extents.frames * span.first + t * span.count,
                scale = scales[n];
    write_gradient_row(logits, gradient, row, extents.classes, args.stats.data<RowStats>()[row], scale,
                       [=](const Tile& tile, float* values) {
                         for (int64_t j = 0; j < span.count; ++j) {
                           if (holds(tile, classes[j])) values[classes[j] - tile.column] -= occupancy[j] * scale;
                         }
                       });
  });
}

}  // namespace lightop::lattice::LIGHTOP_ISA
