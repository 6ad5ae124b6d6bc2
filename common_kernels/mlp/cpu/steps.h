// What comes between the products of a feed-forward block on the CPU. mlp/problem.h has the formula.
#pragma once

#include "gemm/cpu/gemm.h"
#include "mlp/problem.h"

namespace lightop::mlp::LIGHTOP_ISA {

using namespace lightop::gemm::LIGHTOP_ISA;

// The pre-activations, or their gradients. Without a gate there is only the first.
struct Halves {
  static Halves of_packed(const MatrixView& both, bool interleaved) {
    const int64_t width = both.columns / 2, step = interleaved ? 2 : 1;
    return {both.with_columns(0, width, step), both.with_columns(interleaved ? 1 : width, width, step)};
  }

  MatrixView gate, up;
};

// With experts, what each sorted row has.
struct RowSlots {
  const int* slots = nullptr;  // its row of the saved pre-activations
  const float* weights = nullptr;
  float* dots = nullptr;  // of its hidden values with their gradient
};

void activate(const Activation& f, const Halves& pre, const MatrixView& hidden, const Launch& launch);

// Turns the hidden values' gradient into the hidden values, in place, and writes the pre-activations' gradient.
void differentiate(const Activation& f, const Halves& pre, const MatrixView& hidden, const Halves& grad_pre,
                   const RowSlots& rows, const Launch& launch);

// Each row of `result`, if it is there, is the sum of a group's rows of `source`, each times its weight if it has one.
void sum_rows(const MatrixView& source, const MatrixView& result, const Groups& groups, const float* weights,
              const Launch& launch);

// Calls body(run) for runs that cover each row, on the framework's threads. A row's runs come in order.
template <class Body>
void for_each_run(int64_t rows, int64_t columns, const Launch& launch, Body body) {
  constexpr int64_t kTaskElements = 1 << 14;
  const int64_t task_rows = ceil_div(kTaskElements, std::max<int64_t>(columns, 1));
  launch.parallel_for(columns > 0 ? ceil_div(rows, task_rows) : 0, [&](int64_t task) {
    for (int64_t row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) {
      for (int64_t at = 0; at < columns; at += kShortTileWidth)
        body(Tile{row, at, std::min(columns - at, kShortTileWidth)});
    }
  });
}

}  // namespace lightop::mlp::LIGHTOP_ISA
