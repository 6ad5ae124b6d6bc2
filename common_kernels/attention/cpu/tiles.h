// What both CPU attention kernels are made of: float32 tiles of q, k, v and the scores, and their products.
#pragma once

#include <cfloat>

#include "attention/cpu/samples.h"
#include "runtime/launch.h"
#include "simd/dropout.h"
#include "simd/math.h"
#include "simd/tasks.h"

namespace lightop::attention::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

constexpr int64_t kProductWidth = 2 * kLanes;

// Rows are padded to a multiple of kProductWidth. What the padding holds never reaches another column.
struct Matrix {
  static int64_t pitch_for(int64_t columns) { return round_up(columns, kProductWidth); }
  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix from_row(int64_t row) const { return {(*this)[row], pitch}; }
  void clear(int64_t rows) const { std::fill_n(data, rows * pitch, 0.f); }

  float* data;
  int64_t pitch;
};

// Hands out a task's scratch memory. Without any, it only counts.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  Matrix matrix(int64_t rows, int64_t columns) {
    const Matrix result{memory_ ? memory_ + used_ : nullptr, Matrix::pitch_for(columns)};
    used_ += rows * result.pitch;
    return result;
  }
  int64_t used() const { return used_; }

 private:
  float* memory_;
  int64_t used_ = 0;
};

// Shares out items among tasks, each of which has a Worker(arena, arguments...) of its own.
template <class Worker>
class Workers {
 public:
  template <class... Arguments>
  Workers(Launch& launch, const AttentionProblem& problem, int64_t items, const Arguments&... arguments)
      : launch_(launch), items_(items) {
    const int64_t rows = problem.is_varlen() ? problem.heads * problem.query_tokens : problem.query_rows();
    const double work = static_cast<double>(rows) * problem.keys * problem.depth;
    tasks_ = items == 0 ? 0 : task_count(work, items);
    Arena counter;
    Worker(counter, problem, arguments...);
    floats_each_ = counter.used();
    memory_ = launch.take<float>(tasks_, floats_each_);
  }

  template <class... Arguments>
  void run(const Arguments&... arguments) const {
    launch_.parallel_for(tasks_, [&](int64_t task) {
      // Stray subnormals in the padding would be slow.
      std::fill_n(memory_ + task * floats_each_, floats_each_, 0.f);
      Arena arena(memory_ + task * floats_each_);
      const Worker worker(arena, arguments...);
      const int64_t end = part_begin(items_, tasks_, task + 1);
      for (int64_t item = part_begin(items_, tasks_, task); item < end; ++item) worker.run(item);
    });
  }

 private:
  const Launch& launch_;
  int64_t items_, tasks_, floats_each_;
  float* memory_;
};

enum class Into { kOverwrite, kAdd };

// out[rows, columns] from a[rows, inner] and b[inner, columns].
void multiply(Into into, Matrix out, Matrix a, Matrix b, int64_t rows, int64_t inner, int64_t columns);
// The same from a[inner, rows].
void multiply_transposed(Into into, Matrix out, Matrix a, Matrix b, int64_t rows, int64_t inner, int64_t columns);

void load_rows(const HeadRows& tensor, int64_t sample, int64_t head, Range rows, int64_t depth, Matrix target);
// Leaves the rows in `straight` too, which must have room for kSide of them.
void load_transposed(const HeadRows& tensor, int64_t sample, int64_t head, Range rows, int64_t depth, Matrix straight,
                     Matrix transposed);
// Multiplies `source` by `factor` on the way. Does nothing for an absent tensor.
void store_rows(const HeadRows& tensor, int64_t sample, int64_t head, Range rows, Range columns, Matrix source,
                float factor = 1);

// To the same bits in both directions. With a soft cap, `slopes` gets its derivatives, unless it is null.
void make_logits(const AttentionProblem& problem, const Block& block, Matrix q, Matrix k_transposed, Matrix logits,
                 Matrix slopes = {});

inline float sink_of(const AttentionProblem& problem, int64_t head) {
  if (!problem.sinks) return -INFINITY;
  float buffer[kLanes];
  return *read(StridedRows(problem.sinks.address(0, head), problem.sinks.dtype), Tile{0, 0, 1}, buffer);
}

// For one of the block's rows, or null if nothing is dropped.
inline const float* multipliers(const AttentionProblem& problem, const Block& block, int64_t row, float* buffer) {
  if (!problem.dropout.active) return nullptr;
  const int64_t query_row = block.sample.query_rows(block.queries).first + row;
  const uint64_t first = problem.mask_index(block.sample.index, block.head, query_row) + block.keys.first;
  dropout_multipliers(problem.dropout, first, block.keys.count, buffer);
  return buffer;
}

}  // namespace lightop::attention::LIGHTOP_ISA
