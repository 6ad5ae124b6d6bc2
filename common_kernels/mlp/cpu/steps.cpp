#include "mlp/cpu/steps.h"

#include "elementwise/activations.h"
#include "simd/math.h"

namespace lightop::mlp::LIGHTOP_ISA {
namespace {

// A run's hidden values, with their slopes by the clamped gate and `up`.
struct Hidden {
  Hidden(const Activation& f, const Halves& pre, const Tile& run) {
    read_run(pre.gate, run, 0, gates);
    with_constant(EveryMlpAct{}, f.act, [&](auto which) {
      for_each_step(run.count, [&](auto s) {
        const auto act = elementwise::mlp_activated<Math, which()>(smaller(s.load(gates), splat(f.limit)), f.parameter);
        s.whole().store(values, act.value), s.whole().store(gate_slopes, act.slope);
      });
    });
    if (!pre.up) return;
    read_run(pre.up, run, 0, ups);
    for_each_step(run.count, [&](auto s) {
      const Vec up = s.load(ups), act = s.load(values);
      const Vec factor = larger(smaller(up, splat(f.limit)), splat(-f.limit)) + f.up_offset;
      s.store(values, act * factor), s.store(gate_slopes, s.load(gate_slopes) * factor);
      s.store(up_slopes, act);
    });
  }

  alignas(64) float gates[kShortTileWidth], ups[kShortTileWidth];
  alignas(64) float values[kShortTileWidth], gate_slopes[kShortTileWidth], up_slopes[kShortTileWidth];
};

}  // namespace

void activate(const Activation& f, const Halves& pre, const MatrixView& hidden, const Launch& launch) {
  for_each_run(hidden.rows, hidden.columns, launch,
               [&](const Tile& run) { write_run(hidden, run, 0, Hidden(f, pre, run).values); });
}

void differentiate(const Activation& f, const Halves& pre, const MatrixView& hidden, const Halves& grad_pre,
                   const RowSlots& rows, const Launch& launch) {
  if (rows.dots) std::fill_n(rows.dots, hidden.rows, 0.f);
  for_each_run(hidden.rows, hidden.columns, launch, [&](const Tile& run) {
    Hidden h(f, pre, {rows.slots ? rows.slots[run.row] : run.row, run.column, run.count});
    ShortTileBuffer grads;
    read_run(hidden, run, 0, grads.values);
    const float weight = rows.weights ? rows.weights[run.row] : 1;
    Vec dot{};
    for_each_step(run.count, [&](auto s) {
      const Vec grad = s.load(grads.values), value = s.load(h.values);
      dot += grad * value;
      s.store(h.values, value * weight);
      s.store(h.gate_slopes, s.load(h.gates) > f.limit ? Vec{} : s.load(h.gate_slopes) * (grad * weight));
      if (!pre.up) return;
      s.store(h.up_slopes, Math::abs(s.load(h.ups)) > f.limit ? Vec{} : s.load(h.up_slopes) * (grad * weight));
    });
    if (rows.dots) rows.dots[run.row] += sum_of_lanes(dot);
    write_run(hidden, run, 0, h.values), write_run(grad_pre.gate, run, 0, h.gate_slopes);
    if (pre.up) write_run(grad_pre.up, run, 0, h.up_slopes);
  });
}

void sum_rows(const MatrixView& source, const MatrixView& result, const Groups& groups, const float* weights,
              const Launch& launch) {
  constexpr int64_t kWidth = 256, kRowsApart = 64;  // which are summed apart, so that the error grows slowly
  const int64_t across = ceil_div(result.columns, kWidth);
  launch.parallel_for(result.rows * across, [&](int64_t task) {
    const Tile run{task / across, task % across * kWidth, std::min(result.columns - task % across * kWidth, kWidth)};
    const int64_t end = groups.axis ? groups.starts[run.row + 1] : source.rows;
    float totals[kWidth] = {}, row[kWidth];
    for (int64_t first = groups.axis ? groups.starts[run.row] : 0; first < end; first += kRowsApart) {
      float part[kWidth] = {};
      for (int64_t at = first; at < std::min(end, first + kRowsApart); ++at) {
        read_run(source, {groups.gathers ? groups.sources[at] : at, run.column, run.count}, 0, row);
        const float weight = weights ? weights[at] : 1;
        for_each_step(run.count, [&](auto s) { s.store(part, s.load(part) + s.load(row) * weight); });
      }
      add_to(totals, part, run.count);
    }
    write_run(result, run, 0, totals);
  });
}

}  // namespace lightop::mlp::LIGHTOP_ISA
