// The rotary embedding on the CPU. A band of tokens goes in runs of a few positions, whose tables are made float32 and
// given their signs once for all heads. Within a run, heads are taken in the order that they have in memory.
#include <cmath>

#include "rope/problem.h"
#include "simd/row_bands.h"

namespace lightop::rope::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

constexpr int64_t kRunElements = 2048;  // of each table, so that both stay in the first-level cache

StridedRows as_row(const Heads& tensor, int64_t sample, int64_t position, int64_t head) {
  StridedRows row(tensor.address(sample, position, head), tensor.dtype);
  row.column_stride = tensor.column_stride / float_bytes(tensor.dtype);
  return row;
}

// Moves one head at a time. Pointing a row elsewhere is much cheaper than making one.
class Cursor {
 public:
  Cursor(const Heads& tensor, int64_t width) : tensor_(tensor), row_(as_row(tensor, 0, 0, 0)), whole_{0, 0, width} {
    if (width == 1) row_.column_stride = 1;
  }

  void move_to(int64_t sample, int64_t position, int64_t head) { row_.data = tensor_.address(sample, position, head); }
  const float* read(float* buffer) const { return lightop::LIGHTOP_ISA::read(row_, whole_, buffer); }
  float* destination(float* buffer) const { return lightop::LIGHTOP_ISA::destination(row_, whole_, buffer); }
  void write(const float* values) const {
    if (!row_ || row_.column_stride == 1) return lightop::LIGHTOP_ISA::write(row_, whole_, values);
    for (int64_t column = 0; column < whole_.count; ++column) {
      lightop::LIGHTOP_ISA::write(row_, {0, column, 1}, values + column);
    }
  }

 private:
  const Heads& tensor_;
  StridedRows row_;
  Tile whole_;
};

LIGHTOP_INLINE Vec neighbours_swapped(Vec v) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
  return (Vec)((Pairs)v << 32 | (Pairs)v >> 32);
}

// One position's factors, for each column and for its partner.
struct Turn {
  float *own, *partner;
};

// `target` must not be `source`.
LIGHTOP_INLINE void rotate(const Problem& p, const Turn turn, const float* source, float* target) {
  if (p.interleaved) {
    for_each_step(p.rotary, [=](auto s) {
      const Vec x = s.load(source);
      s.store(target, x * s.load(turn.own) + neighbours_swapped(x) * s.load(turn.partner));
    });
  } else {
    const int64_t half = p.rotary / 2;
    for_each_step(half, [=](auto s) {
      const Vec low = s.load(source), high = s.load(source + half);
      s.store(target, low * s.load(turn.own) + high * s.load(turn.partner));
      s.store(target + half, high * s.load(turn.own + half) + low * s.load(turn.partner + half));
    });
  }
  std::copy(source + p.rotary, source + p.depth, target + p.rotary);
}

void load_turn(const Problem& p, const Cursor& cos, const Cursor& sin, const Turn turn, float* buffer) {
  if (const float* cosines = cos.read(turn.own); cosines != turn.own) std::copy_n(cosines, p.rotary, turn.own);
  const float* sines = sin.read(buffer);
  const int64_t half = p.rotary / 2;
  if (p.interleaved) {
    Vec signs{};
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane % 2 ? 1 : -1;
    for_each_step(p.rotary, [&](auto s) {
      const Vec signed_sines = s.load(sines) * signs;
      s.store(turn.partner, p.is_backward ? neighbours_swapped(signed_sines) : signed_sines);
    });
  } else {
    for_each_step(half, [&](auto s) {
      const Vec low = -s.load(sines), high = s.load(sines + half);
      s.store(turn.partner, p.is_backward ? high : low);
      s.store(turn.partner + half, p.is_backward ? low : high);
    });
  }
}

float inverse_root(const Problem& p, double squares) {
  return 1 / std::sqrt(static_cast<float>(squares / p.depth) + p.eps);
}

// Each holds a head.
struct Buffers {
  float *source, *middle, *other;
};

void normalise_and_rotate(const Problem& p, Turn turn, const float* x, const float* weight, float* middle, float* y) {
  const SumPair sums = sum_over_steps(p.depth, [=](auto s, Vec& squares, Vec&) { squares += s.load(x) * s.load(x); });
  const float rstd = inverse_root(p, sums.first);
  for_each_step(p.depth, [=](auto s) { s.store(middle, s.load(x) * rstd * s.load(weight)); });
  rotate(p, turn, middle, y);
}

// `grad_n` is the gradient of the weighted norm. `grad_weight` may be null, and `grad_x` may be either input.
void norm_backward(const Problem& p, const float* grad_n, const float* x, const float* weight, float* grad_weight,
                   float* grad_x) {
  const SumPair sums = sum_over_steps(p.depth, [=](auto s, Vec& squares, Vec& products) {
    squares += s.load(x) * s.load(x);
    products += s.load(grad_n) * s.load(weight) * s.load(x);
  });
  const float rstd = inverse_root(p, sums.first), mean = sums.second / p.depth * rstd;
  for_each_step(p.depth, [=](auto s) {
    const Vec grad = s.load(grad_n), unit = s.load(x) * rstd;
    if (grad_weight) s.store(grad_weight, s.load(grad_weight) + grad * unit);
    s.store(grad_x, (grad * s.load(weight) - unit * mean) * rstd);
  });
}

// Consecutive positions of one sample.
struct Run {
  int64_t sample, first, count;
  float* factors;

  Turn turn(int64_t index, int64_t rotary) const {
    return {factors + 2 * index * rotary, factors + (2 * index + 1) * rotary};
  }
};

void run_side(const Problem& p, const Side& side, const Run& run, const float* weight, float* grad_weight,
              const Buffers buffers) {
  Cursor source(side.source, p.depth), target(side.target, p.depth), saved(side.saved, p.depth);
  auto visit = [&](int64_t index, int64_t head) {
    const Turn turn = run.turn(index, p.rotary);
    source.move_to(run.sample, run.first + index, head), target.move_to(run.sample, run.first + index, head);
    const float* given = source.read(buffers.source);
    float* result = target.destination(buffers.other);
    if (!p.normalises) {
      rotate(p, turn, given, result);
    } else if (!p.is_backward) {
      normalise_and_rotate(p, turn, given, weight, buffers.middle, result);
    } else {
      saved.move_to(run.sample, run.first + index, head);
      rotate(p, turn, given, buffers.middle);
      norm_backward(p, buffers.middle, saved.read(buffers.source), weight, grad_weight, result);
    }
    target.write(result);
  };
  const bool heads_outermost = std::abs(side.source.head_stride) > std::abs(side.source.position_stride);
  for (int64_t outer = 0; outer < (heads_outermost ? side.heads : run.count); ++outer) {
    for (int64_t inner = 0; inner < (heads_outermost ? run.count : side.heads); ++inner) {
      visit(heads_outermost ? inner : outer, heads_outermost ? outer : inner);
    }
  }
}

void solve(const Problem& p, Launch& launch) {
  const RowBands bands(p.tokens(), (p.sides[0].heads + p.sides[1].heads) * p.depth);
  const int64_t run_length = std::max<int64_t>(kRunElements / std::max<int64_t>(p.depth, 1), 1);
  const int64_t pitch = round_up(p.depth, kLanes), rows = 3 + 2 * run_length;
  float* scratch = launch.take<float>(bands.count(), rows, pitch);
  const int64_t weight_width = p.normalises ? p.depth : 0;
  const FloatParameter weights[] = {{p.sides[0].weight, weight_width, 1, launch, p.weight_offset},
                                    {p.sides[1].weight, weight_width, 1, launch, p.weight_offset}};
  const ColumnSum grad_weights[] = {{p.sides[0].grad_weight, bands, launch}, {p.sides[1].grad_weight, bands, launch}};
  if (launch.sizing()) return;

  launch.parallel_for(bands.count(), [&](int64_t band) {
    float* own = scratch + band * rows * pitch;
    const Buffers buffers{own, own + pitch, own + 2 * pitch};
    Cursor cos(p.cos, p.rotary), sin(p.sin, p.rotary);
    for (const ColumnSum& sum : grad_weights) sum.clear(band);
    for (int64_t token = bands.begin(band); token < bands.end(band);) {
      const int64_t position = token % p.positions;
      const int64_t count = std::min({run_length, p.positions - position, bands.end(band) - token});
      const Run run{token / p.positions, position, count, own + 3 * pitch};
      for (int64_t index = 0; index < count; ++index) {
        cos.move_to(run.sample, position + index, 0), sin.move_to(run.sample, position + index, 0);
        load_turn(p, cos, sin, run.turn(index, p.rotary), buffers.source);
      }
      for (int each = 0; each < kSides; ++each) {
        run_side(p, p.sides[each], run, weights[each].at({}), grad_weights[each].partial(band, {}), buffers);
      }
      token += count;
    }
  });
  for (const ColumnSum& sum : grad_weights) sum.finish();
}

// From [B, H, positions, D] to [B, H, slots, D].
class CacheCopy {
 public:
  CacheCopy(const Tensor& source, const Tensor& cache, Launch& launch)
      : source_(source),
        cache_(cache),
        depth_(source.elements() > 0 ? source.width() : 0),
        bands_(depth_ > 0 ? source.rows() : 0, depth_),
        scratch_(launch.take<float>(bands_.count(), depth_)) {}

  void run(const Problem& p, const Tensor& slot, const Launch& launch) const {
    if (depth_ == 0) return;
    const int64_t heads = source_.size(1), positions = source_.size(2);
    const Heads from = p.as_heads(source_), to = p.as_heads(cache_);
    launch.parallel_for(bands_.count(), [&](int64_t band) {
      Cursor reader(from, depth_), writer(to, depth_);
      for (int64_t row = bands_.begin(band); row < bands_.end(band); ++row) {
        const int64_t position = row % positions, head = row / positions % heads, sample = row / positions / heads;
        const int64_t place = slot_of(*slot.data<int64_t>(), position, cache_.size(2));
        if (place < 0) continue;
        reader.move_to(sample, position, head), writer.move_to(sample, place, head);
        writer.write(reader.read(scratch_ + band * depth_));
      }
    });
  }

 private:
  Tensor source_, cache_;
  int64_t depth_;
  RowBands bands_;
  float* scratch_;
};

}  // namespace

void rope_append(const RopeAppendArgs& args, Launch& launch) {
  const Problem p(args);
  // All the workspace is taken before anything is written, so that a refused call changes nothing.
  const CacheCopy copies[] = {{args.y_k, args.keys, launch}, {args.v, args.values, launch}};
  if (p.has_work()) solve(p, launch);
  if (launch.sizing()) return;
  for (const CacheCopy& copy : copies) copy.run(p, args.slot, launch);
}

void rope(const RopeArgs& args, Launch& launch) { solve(Problem(args), launch); }

void rope_backward(const RopeBackwardArgs& args, Launch& launch) { solve(Problem(args), launch); }

}  // namespace lightop::rope::LIGHTOP_ISA
