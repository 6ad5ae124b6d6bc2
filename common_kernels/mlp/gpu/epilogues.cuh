// The activation and its gradient, as epilogues of the GEMM (gemm/gpu/strip.cuh). mlp/problem.h has the formula.
//
// A warp has its scheduler almost to itself, so a lane works on two rows' chunks at once, to hide latency.
#pragma once

#include "gemm/gpu/gemm.cuh"
#include "mlp/gpu/activations.cuh"

namespace lightop::mlp::gpu {

using namespace lightop::gemm::gpu;

constexpr int kRowsAtOnce = 2;  // which the sums across rows count on
using Values = Chunk<kRowsAtOnce * kChunk>;
using Raw = RawChunk<kChunk>;

// The pre-activations, or their gradients: rows with a chunk in each of two places for each chunk of hidden values.
// Without a gate there is only the first.
struct Halves {
  Halves() = default;
  Halves(const MatrixView& gate, const MatrixView& up = {})
      : data{gate.data, up.data}, row_bytes(gate.row_stride * float_bytes(gate.dtype)), is_present(gate) {}
  // Both in one matrix.
  static Halves of_packed(const MatrixView& both, bool interleaved) {
    return both ? Halves(both, both.with_columns(interleaved ? kChunk : both.columns / 2, 0)) : Halves();
  }

  bool is_aligned() const {
    return lightop::gpu::is_aligned(data[0], 16) && lightop::gpu::is_aligned(data[1], 16) && row_bytes % 16 == 0;
  }

  char* data[2] = {};
  int64_t row_bytes = 0;
  bool is_present = false;
};

enum class Gate { kNone, kPlain, kAny };

// Calls body(gate, acts) with what its loop must have code for. The usual blocks each get a loop without branches.
template <bool kGated, class Strip, class Body>
LIGHTOP_DEVICE void with_form(const Activation& f, Body body) {
  constexpr MlpAct kThird = kGated ? MlpAct::kSilu : MlpAct::kRelu;
  constexpr std::integral_constant<Gate, kGated ? Gate::kPlain : Gate::kNone> kPlain;
  if constexpr (Strip::kIsFast) {
    if (!kGated || (f.limit == INFINITY && f.up_offset == 0 && !f.interleaved)) {
      if (f.act == MlpAct::kGelu) return body(kPlain, Choices<MlpAct::kGelu>{});
      if (f.act == MlpAct::kGeluTanh) return body(kPlain, Choices<MlpAct::kGeluTanh>{});
      if (f.act == kThird) return body(kPlain, Choices<kThird>{});
    }
  }
  body(std::integral_constant<Gate, kGated ? Gate::kAny : Gate::kNone>{}, EveryMlpAct{});
}

// A lane's chunks in one row after another. It keeps a pointer, which costs fewer instructions than an index.
class Cursor {
 public:
  LIGHTOP_DEVICE Cursor(char* first, int64_t stride, int rows, ElementSet elements)
      : at_(first), stride_(stride), rows_(elements ? rows : 0), elements_(elements) {}

  template <class Strip>
  LIGHTOP_DEVICE Raw load(const Strip& strip, int row) {
    const Raw raw = strip.load(at_, row < rows_, elements_);
    at_ += stride_;
    return raw;
  }
  template <Reuse kReuse = Reuse::kSoon, class Strip>
  LIGHTOP_DEVICE void store(const Strip& strip, int row, const Raw& raw) {
    strip.template store<kReuse>(at_, row < rows_, elements_, raw);
    at_ += stride_;
  }

 private:
  char* at_;
  int64_t stride_;
  int rows_;
  ElementSet elements_;
};

// A lane's share of a strip: one chunk of hidden values, in every row that it takes.
template <Gate kGate>
struct Lane {
  static constexpr bool kGated = kGate != Gate::kNone;
  static constexpr int kHalves = 1 + kGated;
  using Raws = Raw[kRowsAtOnce][kHalves];

  LIGHTOP_DEVICE Lane(const Activation& f, int64_t column, int64_t width, Dtype dtype)
      : f(f), dtype(dtype), offset(column * float_bytes(dtype)), elements(elements_within<kChunk>(column, width)) {
    unrolled<kHalves>([&](int half) {
      half_elements[half] =
          is_interleaved() ? elements_within<kChunk>(2 * column + half * kChunk, 2 * width) : elements;
    });
  }

  LIGHTOP_DEVICE bool is_interleaved() const { return kGate == Gate::kAny && f.interleaved; }
  LIGHTOP_DEVICE char* address(const Halves& halves, int half, int64_t row) const {
    return halves.data[half] + row * halves.row_bytes + (is_interleaved() ? 2 * offset : offset);
  }

  LIGHTOP_DEVICE Cursor cursor(const Halves& halves, int half, const StripPlace& strip) const {
    return {address(halves, half, strip.first_row), halves.row_bytes, halves.is_present ? strip.rows : 0,
            half_elements[half]};
  }

  LIGHTOP_DEVICE void unpack(const Raws& raws, Values& gate, Values& up) const {
    Chunk<kChunk> chunks[kRowsAtOnce][kHalves];
    unrolled<kRowsAtOnce * kHalves>(
        [&](int i) { chunks[i / kHalves][i % kHalves] = lightop::gpu::unpack(raws[i / kHalves][i % kHalves], dtype); });
    unrolled<kRowsAtOnce * kChunk>([&](int i) {
      gate[i] = chunks[i / kChunk][0][i % kChunk], up[i] = chunks[i / kChunk][kHalves - 1][i % kChunk];
    });
    if constexpr (kGate == Gate::kAny) {
      if (!f.interleaved) return;
      unrolled<kRowsAtOnce * kChunk>([&](int i) {
        const Chunk<kChunk>& pairs = chunks[i / kChunk][i % kChunk / 4];
        gate[i] = pairs[i % 4 * 2], up[i] = pairs[i % 4 * 2 + 1];
      });
    }
  }

  LIGHTOP_DEVICE Raw pack(const Values& values, int row) const {
    Chunk<kChunk> chunk;
    unrolled<kChunk>([&](int i) { chunk[i] = values[row * kChunk + i]; });
    return lightop::gpu::pack(chunk, dtype);
  }

  LIGHTOP_DEVICE void pack(const Values& gate, const Values& up, Raws& raws) const {
    if (is_interleaved()) {
      unrolled<kRowsAtOnce * kHalves>([&](int i) {
        Chunk<kChunk> pairs;
        unrolled<kChunk>([&](int j) { pairs[j] = (j % 2 ? up : gate)[4 * i + j / 2]; });
        raws[i / kHalves][i % kHalves] = lightop::gpu::pack(pairs, dtype);
      });
    } else {
      unrolled<kRowsAtOnce * kHalves>(
          [&](int i) { raws[i / kHalves][i % kHalves] = pack(i % kHalves ? up : gate, i / kHalves); });
    }
  }

  LIGHTOP_DEVICE static constexpr bool clamps() { return kGate == Gate::kAny; }
  // Selections keep a NaN.
  LIGHTOP_DEVICE void clamp(Values& gate, Values& up) const {
    unrolled<kRowsAtOnce * kChunk>([&](int i) {
      gate[i] = gate[i] > f.limit ? f.limit : gate[i];
      up[i] = (fabsf(up[i]) > f.limit ? copysignf(f.limit, up[i]) : up[i]) + f.up_offset;
    });
  }

  const Activation& f;
  Dtype dtype;
  int64_t offset;
  ElementSet elements, half_elements[kHalves];
};

// Where the rows of a gated strip have their pre-activations: in the same rows, or with experts in those of their
// slots.
class SavedRows {
 public:
  LIGHTOP_DEVICE SavedRows(const StripPlace& strip, const int* slots)
      : first_(slots ? 0 : strip.first_row), own_(strip.lane) {
    if (slots) own_ = slots[strip.first_row + min(strip.lane, strip.rows - 1)];
  }

  LIGHTOP_DEVICE int64_t operator[](int row) const { return first_ + __shfl_sync(kWholeWarp, own_, row, kStripRows); }

 private:
  int64_t first_;
  int own_;
};

// Of the first projection. It stores the hidden values, and the pre-activations if backward will need them.
template <bool kGated>
struct Activate {
  Activation f;
  Halves pre;
  MatrixView hidden;
  const int* slots = nullptr;

  bool moves_whole_chunks() const { return hidden.columns % kChunk == 0 && pre.is_aligned(); }

  template <class Strip>
  LIGHTOP_DEVICE void operator()(const Strip& strip) const {
    with_form<kGated, Strip>(f, [&](auto gate, auto acts) { finish<decltype(gate)::value, decltype(acts)>(strip); });
  }

 private:
  template <Gate kGate, class Acts, class Strip>
  LIGHTOP_DEVICE void finish(const Strip& strip) const {
    // A gated strip gives half as many hidden values, so the lanes spread over two rows.
    constexpr int kHalves = 1 + kGated, kAcross = kStripChunks / kHalves;
    const int chunk = strip.lane % kAcross, own_row = strip.lane / kAcross;
    const Lane<kGate> lane(f, strip.first_column / kHalves + chunk * kChunk, hidden.columns, strip.dtype());
    const SavedRows saved(strip, kGated ? slots : nullptr);
    const int64_t row_bytes = hidden.row_stride * float_bytes(strip.dtype());
    Cursor to_hidden(hidden.data + (strip.first_row + own_row) * row_bytes + lane.offset, kHalves * row_bytes,
                     strip.rows - own_row, lane.elements);
    Cursor to_pre = lane.cursor(pre, 0, strip);
    typename Lane<kGate>::Raws raws;
    auto read = [&](int first) {
      unrolled<kRowsAtOnce * kHalves>([&](int each) {
        const int i = each / kHalves, half = each % kHalves;
        raws[i][half] = strip.staged(first + i * kHalves + own_row,
                                     lane.is_interleaved() ? 2 * chunk + half : chunk + half * kAcross);
      });
    };
    strip.await();
    read(0);
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsAtOnce * kHalves) {
      Values gate, up;
      lane.unpack(raws, gate, up);
      if (!kGated) {
        unrolled<kRowsAtOnce>([&](int i) { to_pre.store<Reuse::kLate>(strip, first + i, raws[i][0]); });
      } else if (pre.is_present) {
        unrolled<kRowsAtOnce>([&](int i) {
          const int row = first + i * kHalves + own_row;
          const int64_t target = saved[row];
          unrolled<kHalves>([&](int half) {
            strip.template store<Reuse::kLate>(lane.address(pre, half, target), row < strip.rows,
                                               lane.half_elements[half], raws[i][half]);
          });
        });
      }
      read((first + kRowsAtOnce * kHalves) % kStripRows);
      if (lane.clamps()) lane.clamp(gate, up);
      Values values = activated(Acts{}, f, strip.dtype(), gate).value;
      if (kGated) multiply(values, up);
      unrolled<kRowsAtOnce>([&](int i) { to_hidden.store(strip, first + i * kHalves, lane.pack(values, i)); });
    }
  }
};

// Of the product that gives the hidden values' gradient. It stores the pre-activations' gradient, and the hidden values
// again, for the second weight's. With experts both are times the slot's weight, whose own gradient is the dot product
// of the hidden values with theirs. So the slots' results never have to be kept.
template <bool kGated>
struct Differentiate {
  Activation f;
  int64_t width;
  Halves pre, grad_pre;
  Halves hidden;
  float* column_sums = nullptr;  // of grad_pre without a gate: a row for each strip's, padded to whole chunks
  // With experts, for each sorted row.
  const int* slots = nullptr;
  const float* weights = nullptr;
  float* dots = nullptr;  // one for each strip across

  bool moves_whole_chunks() const { return width % kChunk == 0 && pre.is_aligned(); }

  template <class Strip>
  LIGHTOP_DEVICE void operator()(const Strip& strip) const {
    with_form<kGated, Strip>(f, [&](auto gate, auto acts) { finish<decltype(gate)::value, decltype(acts)>(strip); });
  }

 private:
  template <Gate kGate, class Acts, class Strip>
  LIGHTOP_DEVICE void finish(const Strip& strip) const {
    using Raws = typename Lane<kGate>::Raws;
    constexpr int kHalves = 1 + kGated;
    const int64_t column = strip.first_column + strip.lane * kChunk;
    const Lane<kGate> lane(f, column, width, strip.dtype());
    const SavedRows saved(strip, kGated ? slots : nullptr);
    Cursor from_pre = lane.cursor(pre, 0, strip);
    Cursor to_grads[] = {lane.cursor(grad_pre, 0, strip), lane.cursor(grad_pre, kHalves - 1, strip)};
    Cursor to_hidden(hidden.data[0] + strip.first_row * hidden.row_bytes + lane.offset, hidden.row_bytes,
                     hidden.is_present ? strip.rows : 0, lane.elements);
    const float own_weight = kGated && weights && strip.lane < strip.rows ? weights[strip.first_row + strip.lane] : 0;
    // Loads take longer than a turn of the loop, so they go out in batches, each a batch ahead.
    constexpr int kTurns = 2, kBatchRows = kTurns * kRowsAtOnce;
    struct Batch {
      Raws turns[kTurns];
    } batch{}, next;
    auto load = [&](int first) {
      unrolled<kBatchRows>([&](int i) {
        Raw* const raws = next.turns[i / kRowsAtOnce][i % kRowsAtOnce];
        if constexpr (kGated) {
          const int64_t row = saved[first + i];
          unrolled<kHalves>([&](int half) {
            raws[half] = strip.load(lane.address(pre, half, row), first + i < strip.rows, lane.half_elements[half]);
          });
        } else {
          raws[0] = from_pre.load(strip, first + i);
        }
      });
    };
    load(0);
    // Without a gate the loop is too short to hide its loads, unless they are in L2. A lane fetches a row.
    if constexpr (Strip::kIsFast && !kGated) {
      if (strip.lane >= kBatchRows && strip.lane < strip.rows) strip.prefetch(pre.data[0], pre.row_bytes, width);
    }
    strip.await();

    Chunk<kChunk> sums{};
#pragma unroll 1
    for (int first = 0; first < strip.rows; first += kRowsAtOnce) {
      Raw staged[kRowsAtOnce];
      unrolled<kRowsAtOnce>([&](int i) { staged[i] = strip.staged(first + i, strip.lane); });
      if (first % kBatchRows == 0) batch = next, load(first + kBatchRows);
      Values gate, up, grad;
      lane.unpack(batch.turns[0], gate, up);
      unrolled<kRowsAtOnce * kHalves>(
          [&](int i) { batch.turns[0][i / kHalves][i % kHalves] = batch.turns[1][i / kHalves][i % kHalves]; });
      uint32_t clamped_gates = 0, clamped_ups = 0;
      if (lane.clamps()) {
        unrolled<kRowsAtOnce * kChunk>(
            [&](int i) { clamped_gates |= (gate[i] > f.limit) << i, clamped_ups |= (fabsf(up[i]) > f.limit) << i; });
        lane.clamp(gate, up);
      }
      Activated<Values> act = activated(Acts{}, f, strip.dtype(), gate);
      Values &values = act.value, &grad_gate = act.slope;
      unrolled<kRowsAtOnce>([&](int i) {
        const Chunk<kChunk> chunk = unpack(staged[i], strip.dtype());
        unrolled<kChunk>([&](int j) { grad[i * kChunk + j] = chunk[j]; });
      });
      Values grad_up = values;
      if constexpr (kGated) {
        multiply(values, up), multiply(grad_gate, up);
        if (weights) weigh(strip, first, own_weight, values, grad);
        multiply(grad_up, grad);
      }
      multiply(grad_gate, grad);
      if (lane.clamps()) keep_only(~clamped_gates, grad_gate), keep_only(~clamped_ups, grad_up);

      Raws raws;
      lane.pack(grad_gate, grad_up, raws);
      unrolled<kRowsAtOnce>([&](int i) {
        unrolled<kHalves>([&](int half) { to_grads[half].store(strip, first + i, raws[i][half]); });
        to_hidden.store(strip, first + i, lane.pack(values, i));
      });
      // Past a dense product's last row the gradient is zero.
      if (!kGated) unrolled<kChunk>([&](int j) { sums[j] += grad_gate[j] + grad_gate[kChunk + j]; });
    }
    if (!kGated && column_sums && lane.elements) {
      float* const target = column_sums + strip.first_row / kStripRows * round_up(width, kChunk) + column;
      store_whole(reinterpret_cast<char*>(target), LIGHTOP_FLOAT32, pack(sums, LIGHTOP_FLOAT32));
    }
  }

  template <class Strip>
  LIGHTOP_DEVICE void weigh(const Strip& strip, int first, float own_weight, Values& values, Values& grad) const {
    float row_dots[kRowsAtOnce] = {};
    unrolled<kRowsAtOnce>([&](int i) {
      const float weight = __shfl_sync(kWholeWarp, own_weight, first + i, kStripRows);
      unrolled<kChunk>([&](int j) {
        const int at = i * kChunk + j;
        row_dots[i] += grad[at] * values[at], grad[at] *= weight, values[at] *= weight;
      });
    });
    if (!dots) return;
    sum_over_lanes(kStripChunks, row_dots[0], row_dots[1]);
    const int row = first + strip.lane;
    const int64_t at = (strip.first_row + row) * strips_across(width, false) + strip.first_column / kStripColumns;
    if (strip.lane < kRowsAtOnce && row < strip.rows) dots[at] = strip.lane ? row_dots[1] : row_dots[0];
  }
};

}  // namespace lightop::mlp::gpu
