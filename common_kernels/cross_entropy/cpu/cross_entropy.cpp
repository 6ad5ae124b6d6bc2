// Cross-entropy on the CPU. Forward reads a row once, a tile at a time, and rescales its sum when the largest logit
// grows. Backward reads it again and writes its gradient. A thread takes whole rows.
#include "cross_entropy/problem.h"
#include "generated/cross_entropy_args.h"
#include "generated/cross_entropy_backward_args.h"
#include "generated/cross_entropy_in_place_args.h"
#include "generated/cross_entropy_of_terms_args.h"
#include "generated/cross_entropy_of_terms_backward_args.h"
#include "generated/cross_entropy_scale_args.h"
#include "generated/cross_entropy_terms_args.h"
#include "generated/cross_entropy_terms_backward_args.h"
#include "simd/largest.h"
#include "simd/math.h"
#include "simd/row_bands.h"

namespace lightop::cross_entropy::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

// A tile stays in the first-level cache from one pass over it to the next.
constexpr int64_t kWidth = 2048;

struct alignas(64) Buffer {
  float values[kWidth];
};

float load_float(const char* address, Dtype dtype) {
  float value;
  return *read(StridedRows(const_cast<char*>(address), dtype), {0, 0, 1}, &value);
}

// Calls body(tile, the target's place in it or -1).
template <class Body>
void for_each_tile_of(const Segment& segment, Body body) {
  for (int64_t at = 0; at < segment.count; at += kWidth) {
    const int64_t count = std::min(kWidth, segment.count - at), target = segment.target_column - at;
    body(Tile{segment.row, segment.first + at, count}, target >= 0 && target < count ? target : -1);
  }
}

// With a cap, `slopes` gets its derivatives unless it is null.
const float* read_capped(const Segments& all, const Tile& tile, float* buffer, float* slopes = nullptr) {
  const float *x = read(all.logits, tile, buffer), cap = all.softcap;
  if (cap == 0) return x;
  for_each_step(tile.count, [=, inverse = all.inverse_cap](auto s) {
    const Activated<Vec> tanh = activated<Act::kTanh>(s.load(x) * inverse);
    s.store(buffer, tanh.value * cap);
    if (slopes) s.store(slopes, tanh.slope);
  });
  return buffer;
}

Terms measure(const Segments& all, const Segment& segment) {
  Terms terms;
  if (segment.is_ignored) return terms;
  Buffer buffer;
  double sum = 0, total = 0;
  for_each_tile_of(segment, [&](const Tile& tile, int64_t target) {
    const float *x = read_capped(all, tile, buffer.values), top = largest(x, tile.count, terms.largest);
    if (sum != 0 && top != terms.largest) sum *= std::exp(double{terms.largest} - top);
    terms.largest = top;
    const SumPair own = sum_over_steps(tile.count, [=](auto s, Vec& exponentials, Vec& logits) {
      const Vec logit = s.load(x);
      exponentials += s.without_padding(Math::exp_of_negative(logit - top));
      logits += logit;
    });
    sum += own.first, total += own.second;
    if (target >= 0) terms.target = x[target];
  });
  terms.sum = sum, terms.total = total;
  return terms;
}

// `output` may be the logits themselves.
void write_gradient(const Segments& all, const Segment& segment, const Gradient& gradient, const StridedRows& output) {
  Buffer buffer, cap_slopes;
  for_each_tile_of(segment, [&](const Tile& tile, int64_t target) {
    float* values = destination(output, tile, buffer.values);
    if (segment.is_ignored) {
      std::fill_n(values, tile.count, 0.f);
    } else {
      const float *x = read_capped(all, tile, buffer.values, cap_slopes.values), *capping = cap_slopes.values;
      for_each_step(tile.count, [=, top = gradient.largest, slopes = gradient.slopes](auto s) {
        s.store(values, Math::exp_of_negative(s.load(x) - top) * slopes.sum + slopes.total);
      });
      if (target >= 0) values[target] += gradient.slopes.target;
      if (all.softcap != 0)
        for_each_step(tile.count, [=](auto s) { s.store(values, s.load(values) * s.load(capping)); });
    }
    if (output.column_stride == 1) return write(output, tile, values);
    for (int64_t i = 0; i < tile.count; ++i) write(output, {tile.row, tile.column + i, 1}, values + i);
  });
}

template <class Body>
void for_each_segment(const Segments& all, const Launch& launch, Body body) {
  if (launch.sizing()) return;
  for_each_in_parallel(all.count(), all.classes / all.parts, launch, [&](int64_t index) { body(all[index], index); });
}

void measure_all(const Segments& all, const Measurements& results, const Launch& launch) {
  for_each_segment(all, launch, [&](const Segment& segment, int64_t index) {
    results.record(segment, index, measure(all, segment));
  });
}

void differentiate_all(const Segments& all, const GradientSource& source, const Tensor& output, const Launch& launch) {
  const StridedRows rows(output);
  for_each_segment(all, launch, [&](const Segment& segment, int64_t) {
    write_gradient(all, segment, source.at(segment, load_float), rows);
  });
}

template <class Args>
void write_totals(const Args& args, const Launch& launch) {
  if (launch.sizing()) return;
  const PerRow targets(args.targets, 0);
  const float* losses = args.losses.template data<float>();
  double loss = 0;
  int64_t count = 0;
  for (int64_t row = 0, rows = args.losses.elements(); row < rows; ++row) {
    loss += losses[row], count += targets.integer(row) != args.ignore_index;
  }
  *args.loss.template data<float>() = loss, *args.count.template data<float>() = count;
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, Launch& launch) {
  const Objective objective(args, args.logits.width());
  measure_all(Segments(args), {objective, args.losses.data<float>(), args.stats.data<float>(), nullptr}, launch);
  write_totals(args, launch);
}

void cross_entropy_backward(const CrossEntropyBackwardArgs& args, Launch& launch) {
  differentiate_all(Segments(args), GradientSource::of_losses(args), args.grad_logits, launch);
}

void cross_entropy_in_place(const CrossEntropyInPlaceArgs& args, Launch& launch) {
  const Segments all(args);
  const Measurements results{Objective(args, all.classes), args.losses.data<float>(), nullptr, nullptr};
  for_each_segment(all, launch, [&](const Segment& row, int64_t index) {
    const Terms terms = measure(all, row);
    results.record(row, index, terms);
    write_gradient(all, row, {terms.largest, results.objective.slopes(terms.largest, terms.sum, row.target, 1)},
                   all.logits);
  });
}

void cross_entropy_scale(const CrossEntropyScaleArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const StridedRows x(args.x), y(args.y);
  const float factor = *args.factor.data<float>();
  for_each_in_parallel(args.x.rows(), args.x.width(), launch, [&](int64_t row) {
    TileBuffer buffer;
    for_each_tile(row, args.x.width(), [&](const Tile& tile) {
      const float* values = read(x, tile, buffer.values);
      float* scaled = destination(y, tile, buffer.values);
      for_each_step(tile.count, [=](auto s) { s.store(scaled, s.load(values) * factor); });
      write(y, tile, scaled);
    });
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
  if (launch.sizing()) return;
  const PartedRows all(args);
  float* losses = args.losses.data<float>();
  for_each_in_parallel(all.rows, 4 * all.parts, launch, [&](int64_t row) { losses[row] = all.loss(row); });
  write_totals(args, launch);
}

void cross_entropy_of_terms_backward(const CrossEntropyOfTermsBackwardArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const PartedRows all(args);
  const Incoming incoming(args);
  const StridedRows output(args.grad_terms);
  for_each_in_parallel(all.rows, 4 * all.parts, launch, [&](int64_t row) {
    all.differentiate(row, incoming.at(row, load_float), [&](int64_t part, const Slopes& slopes) {
      const float values[] = {0, slopes.sum, slopes.target, slopes.total};
      write(output, {row * all.parts + part, 0, 4}, values);
    });
  });
}

}  // namespace lightop::cross_entropy::LIGHTOP_ISA
