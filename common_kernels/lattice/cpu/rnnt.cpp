// The RNN-T loss on the CPU. lattice/problem.h says what it makes of each sample.
//
// Forward first shares out the cells, whose rows it reads once for their softmax and the probabilities of the blank and
// the next label. It then shares out the samples, each swept forward for the loss and back for the occupancies. The
// sweeps are scalar, since a cell costs them less than its row of logits did. Backward shares out the cells again.
#include "generated/rnnt_args.h"
#include "generated/rnnt_backward_args.h"
#include "lattice/cpu/logit_rows.h"

namespace lightop::lattice::LIGHTOP_ISA {
namespace {

// The occupancies are the chances that a path leaves the cell each way. The label's includes FastEmit's factor.
struct CellStats {
  RowStats row;
  float blank_occupancy, label_occupancy;
};

struct Extents {
  template <class Args>
  explicit Extents(const Args& args)
      : samples(args.logits.size(0)),
        frames(args.logits.size(1)),
        positions(args.logits.size(2)),
        classes(args.logits.size(3)),
        cells(args.logits.rows()),
        labels(std::min(args.targets.width(), positions - 1)),
        blank(blank_class(args.blank, classes)) {}

  // Calls body(cell, sample, frame, position) in parallel.
  template <class Body>
  void for_each_cell(const Launch& launch, Body body) const {
    for_each_in_parallel(cells, classes, launch, [&](int64_t cell) {
      const int64_t frame = cell / positions;
      body(cell, frame / frames, frame % frames, cell % positions);
    });
  }

  int64_t samples, frames, positions, classes, cells, labels, blank;
};

int64_t no_labels(int64_t) { return 0; }

class Forward {
 public:
  Forward(const RnntArgs& args, Launch& launch)
      : args_(args),
        extents_(args),
        logits_(args.logits),
        targets_(args.targets),
        stats_(args.stats.data<CellStats>()),
        samples_(launch.take<Sample>(extents_.samples)),
        cells_(launch.take<Cell>(extents_.cells)),
        frontiers_(launch.take<Scalar>(extents_.samples * extents_.positions)) {}

  void run(const Launch& launch) const {
    constexpr int64_t kWorkOfCell = 64;  // in logits
    for (int64_t n = 0; n < extents_.samples; ++n) samples_[n] = judge(n);
    extents_.for_each_cell(launch, [this](auto... where) { measure(where...); });
    for_each_in_parallel(extents_.samples, extents_.frames * extents_.positions * kWorkOfCell, launch,
                         [this](int64_t n) { sweep(n); });
    write_total(args_, launch, no_labels);
  }

 private:
  using Scalar = Probability<double>;

  // An invalid one has no frames.
  struct Sample {
    int64_t frames = 0, labels = 0;
  };

  struct Cell {
    double blank, label;  // base-2 log-probabilities
    Scalar alpha;
  };

  Sample judge(int64_t n) const {
    const int64_t frames = Integers(args_.logit_lengths)(n), labels = Integers(args_.target_lengths)(n);
    if (frames < 1 || frames > extents_.frames || labels < 0 || labels > extents_.labels) return {};
    for (int64_t u = 0; u < labels; ++u) {
      if (!is_label(targets_(u, n), extents_.blank, extents_.classes)) return {};
    }
    return {frames, labels};
  }

  int64_t first_cell(int64_t n, int64_t t) const { return (n * extents_.frames + t) * extents_.positions; }

  void measure(int64_t cell, int64_t n, int64_t t, int64_t u) const {
    const Sample sample = samples_[n];
    if (t >= sample.frames || u > sample.labels) {
      if (stats_) stats_[cell] = {{0, sample.frames > 0 ? 0 : NAN}, 0, 0};
      return;
    }
    const int64_t blank = extents_.blank, label = u < sample.labels ? targets_(u, n) : -1;
    float of_blank = 0, of_label = -INFINITY;
    const Softmax softmax = measure_row(logits_, cell, extents_.classes, [&](const Tile& tile, const float* x) {
      if (holds(tile, blank)) of_blank = x[blank - tile.column];
      if (holds(tile, label)) of_label = x[label - tile.column];
    });
    cells_[cell].blank = softmax.log2_probability(of_blank);
    cells_[cell].label = softmax.log2_probability(of_label);
    if (stats_) stats_[cell] = {{softmax.maximum, static_cast<float>(1 / softmax.sum)}, 0, 0};
  }

  void sweep(int64_t n) const {
    const Sample sample = samples_[n];
    const Scalar likelihood = likelihood_of(n);
    const float loss = args_.losses.data<float>()[n] = likelihood.negative_log();
    if (!stats_) return;
    if (std::isfinite(loss)) return write_occupancies(n, likelihood.inverse());
    for (int64_t t = 0; t < sample.frames; ++t) {
      for (int64_t u = 0; u <= sample.labels; ++u) stats_[first_cell(n, t) + u].row.weight = NAN;
    }
  }

  Scalar likelihood_of(int64_t n) const {
    constexpr Scalar kNan{NAN, NAN};
    const Sample sample = samples_[n];
    if (sample.frames == 0) return kNan;
    Scalar* by_blank = frontiers_ + n * extents_.positions;  // what reaches each position from the frame before
    std::fill_n(by_blank, sample.labels + 1, Scalar::zero());
    by_blank[0] = Scalar::one();
    for (int64_t t = 0; t < sample.frames; ++t) {
      Cell* cells = cells_ + first_cell(n, t);
      Scalar by_label = Scalar::zero();
      for (int64_t u = 0; u <= sample.labels; ++u) {
        if (std::isnan(cells[u].blank)) return kNan;
        const Scalar alpha = cells[u].alpha = (by_blank[u] + by_label).normalised();
        by_blank[u] = alpha * Scalar::from_log2(cells[u].blank);
        by_label = alpha * Scalar::from_log2(cells[u].label);
      }
    }
    return by_blank[sample.labels].normalised();
  }

  void write_occupancies(int64_t n, Scalar inverse_likelihood) const {
    const Sample sample = samples_[n];
    const double boost = 1. + args_.fastemit_lambda;
    Scalar* betas = frontiers_ + n * extents_.positions;  // over the likelihood
    std::fill_n(betas, sample.labels, Scalar::zero());
    betas[sample.labels] = inverse_likelihood;
    for (int64_t t = sample.frames - 1; t >= 0; --t) {
      const Cell* cells = cells_ + first_cell(n, t);
      CellStats* stats = stats_ + first_cell(n, t);
      Scalar beta = Scalar::zero();
      for (int64_t u = sample.labels; u >= 0; --u) {
        const Scalar by_blank = betas[u] * Scalar::from_log2(cells[u].blank);
        const Scalar by_label = beta * Scalar::from_log2(cells[u].label);
        betas[u] = beta = (by_blank + by_label).normalised();
        const double blank = (cells[u].alpha * by_blank).plain(), label = (cells[u].alpha * by_label).plain() * boost;
        stats[u].row.weight *= blank + label;
        stats[u].blank_occupancy = blank, stats[u].label_occupancy = label;
      }
    }
  }

  const RnntArgs& args_;
  Extents extents_;
  StridedRows logits_;
  Integers targets_;
  CellStats* stats_;
  Sample* samples_;
  Cell* cells_;
  Scalar* frontiers_;
};

}  // namespace

void rnnt(const RnntArgs& args, Launch& launch) {
  const Forward forward(args, launch);
  if (!launch.sizing()) forward.run(launch);
}

void rnnt_backward(const RnntBackwardArgs& args, Launch& launch) {
  require_dense(args.stats, "stats");
  if (!args.grad_logits) return;
  const float* scales = incoming_gradients(args, 0, launch, no_labels);
  if (launch.sizing()) return;

  const Extents extents(args);
  const StridedRows logits(args.logits), gradient(args.grad_logits);
  const Integers targets(args.targets);
  extents.for_each_cell(launch, [&](int64_t cell, int64_t n, int64_t, int64_t u) {
    const CellStats stats = args.stats.data<CellStats>()[cell];
    const int64_t blank = extents.blank, label = u < extents.labels ? targets(u, n) : -1;
    // The clamp comes before the incoming gradient, which otherwise needs no pass of its own.
    const float clamp = args.clamp, scale = scales[n], early = clamp > 0 ? 1 : scale;
    write_gradient_row(logits, gradient, cell, extents.classes, stats.row, early, [=](const Tile& tile, float* values) {
      if (holds(tile, blank)) values[blank - tile.column] -= stats.blank_occupancy * early;
      if (holds(tile, label)) values[label - tile.column] -= stats.label_occupancy * early;
      if (clamp <= 0) return;
      for_each_step(tile.count, [=](auto s) {
        s.store(values, smaller(larger(s.load(values), splat(-clamp)), splat(clamp)) * scale);
      });
    });
  });
}

}  // namespace lightop::lattice::LIGHTOP_ISA
