// Loading, multiplying and storing the tiles of attention/cpu/tiles.h.
#include "attention/cpu/tiles.h"
#include "simd/registers.h"
#include "simd/transpose.h"

namespace lightop::attention::LIGHTOP_ISA {
namespace {

struct LeftOperand {
  const float* data;
  int64_t row_step, inner_step;
};

// kRows by kProductWidth sums, which stay in registers.
template <int kRows>
[[gnu::flatten]] void multiply_patch(Into into, Matrix out, LeftOperand a, Matrix b, int64_t row, int64_t column,
                                     int64_t inner) {
  const WholeStep low{column}, high{column + kLanes};
  Vec sums[kRows][2] = {};
  const float *left = a.data + row * a.row_step, *right = b.data;
  for (int64_t i = 0; i < inner; ++i, left += a.inner_step, right += b.pitch) {
    const Vec first = low.load(right), second = high.load(right);
    unrolled<kRows>([&](auto r) {
      const Vec factor = splat(left[r * a.row_step]);
      multiply_add(sums[r][0], factor, first), multiply_add(sums[r][1], factor, second);
    });
  }
  unrolled<kRows>([&](auto r) {
    float* target = out[row + r];
    low.store(target, into == Into::kAdd ? low.load(target) + sums[r][0] : sums[r][0]);
    high.store(target, into == Into::kAdd ? high.load(target) + sums[r][1] : sums[r][1]);
  });
}

void multiply_any(Into into, Matrix out, LeftOperand a, Matrix b, int64_t rows, int64_t inner, int64_t columns) {
  constexpr int kPatchRows = 4;
  for (int64_t column = 0; column < columns; column += kProductWidth) {
    int64_t row = 0;
    for (; row + kPatchRows <= rows; row += kPatchRows) multiply_patch<kPatchRows>(into, out, a, b, row, column, inner);
    for (; row < rows; ++row) multiply_patch<1>(into, out, a, b, row, column, inner);
  }
}

// The run itself if it is dense float32, else a copy in `buffer`.
const float* read_run(const HeadRows& tensor, char* source, int64_t count, float* buffer) {
  StridedRows run(source, tensor.dtype);
  run.column_stride = tensor.column_bytes / float_bytes(tensor.dtype);
  return read(run, Tile{0, 0, count}, buffer);
}

void hide(const char* flags, int64_t stride, int64_t count, float* __restrict logits) {
  // Written to store always and to know a stride of 1, so that it vectorises.
  const auto select = [=](auto step) {
    for (int64_t i = 0; i < count; ++i) {
      const float logit = logits[i];
      logits[i] = flags[i * step] ? -INFINITY : logit;
    }
  };
  stride == 1 ? select(std::integral_constant<int, 1>{}) : select(stride);
}

void cap(const AttentionProblem& problem, int64_t count, float* scores, float* slopes) {
  const float scale = problem.scale_under_cap, softcap = problem.softcap;
  for_each_step(count, [=](auto s) {
    const auto capped = Activations<Math>::apply<Act::kTanh>(s.load(scores) * scale, 0);
    s.whole().store(scores, capped.value * softcap);
    if (slopes) s.whole().store(slopes, capped.slope);
  });
}

}  // namespace

void multiply(Into into, Matrix out, Matrix a, Matrix b, int64_t rows, int64_t inner, int64_t columns) {
  multiply_any(into, out, {a.data, a.pitch, 1}, b, rows, inner, columns);
}

void multiply_transposed(Into into, Matrix out, Matrix a, Matrix b, int64_t rows, int64_t inner, int64_t columns) {
  multiply_any(into, out, {a.data, 1, a.pitch}, b, rows, inner, columns);
}

void load_rows(const HeadRows& tensor, int64_t sample, int64_t head, Range rows, int64_t depth, Matrix target) {
  for (int64_t row = 0; row < rows.count; ++row) {
    float* copy = target[row];
    const float* values = read_run(tensor, tensor.address(sample, head, rows.first + row), depth, copy);
    if (values != copy) for_each_step(depth, [=](auto s) { s.whole().store(copy, s.load(values)); });
  }
}

void load_transposed(const HeadRows& tensor, int64_t sample, int64_t head, Range rows, int64_t depth, Matrix straight,
                     Matrix transposed) {
  load_rows(tensor, sample, head, rows, depth, straight);
  for (int64_t row = 0; row < rows.count; row += kLanes) {
    for (int64_t column = 0; column < depth; column += 4) {
      for_each_transposed(reinterpret_cast<const int8_t*>(straight[row] + column), straight.pitch * sizeof(float),
                          [=](int index, Ints words) {
                            if (column + index < depth) WholeStep{row}.store(transposed[column + index], words);
                          });
    }
  }
}

void store_rows(const HeadRows& tensor, int64_t sample, int64_t head, Range rows, Range columns, Matrix source,
                float factor) {
  if (!tensor || columns.count == 0) return;
  for (int64_t row = 0; row < rows.count; ++row) {
    const StridedRows target(tensor.address(sample, head, rows.first + row, columns.first), tensor.dtype);
    const Tile run{0, 0, columns.count};
    float *values = source[row], *scaled = destination(target, run, values);
    for_each_step(run.count, [=](auto s) { s.store(scaled, s.load(values) * factor); });
    write(target, run, scaled);
  }
}

void make_logits(const AttentionProblem& problem, const Block& block, Matrix q, Matrix k_transposed, Matrix logits,
                 Matrix slopes) {
  const int64_t count = block.keys.count;
  const float scale = problem.scale;
  multiply(Into::kOverwrite, logits, q, k_transposed, block.queries.count, problem.depth, count);
  for (int64_t row = 0; row < block.queries.count; ++row) {
    const int64_t query = block.queries.first + row;
    const auto row_of = [&](const HeadRows& tensor) {
      return tensor.address(block.sample.index, block.head, query, block.keys.first);
    };
    float* z = logits[row];
    if (problem.softcap) {
      cap(problem, count, z, slopes.data ? slopes[row] : nullptr);
    } else if (scale != 1) {
      for_each_step(count, [=](auto s) { s.whole().store(z, s.load(z) * scale); });
    }
    for (const HeadRows* addend : {&problem.relative_bias, &problem.bias}) {
      if (!*addend) continue;
      float buffer[kSide];
      const float* values = read_run(*addend, row_of(*addend), count, buffer);
      for_each_step(count, [=](auto s) { s.whole().store(z, s.load(z) + s.load(values)); });
    }
    if (problem.masked_out) hide(row_of(problem.masked_out), problem.masked_out.column_bytes, count, z);
    const auto place_of = [&](int64_t key) { return z + std::clamp<int64_t>(key - block.keys.first, 0, count); };
    std::fill(z, place_of(block.sample.band.first_key(query)), -INFINITY);
    std::fill(place_of(block.sample.band.end_key(query)), z + count, -INFINITY);
  }
}

}  // namespace lightop::attention::LIGHTOP_ISA
