// The two passes over the logits, which are all of a loss's traffic that matters. Forward reads each row once, for its
// softmax's statistics and the few log-probabilities that the lattice needs. Backward reads it again and writes its
// gradient. Neither reads rows that are padding.
//
// Up to a warp takes a row, and each lane has four 16-byte chunks in flight. Chunks are cut at aligned addresses. In a
// dense tensor those at a row's ends are loaded whole, and what belongs to its neighbours is ignored.
#pragma once

#include <cfloat>

#include "lattice/gpu/samples.cuh"

namespace lightop::lattice::gpu {

constexpr int kRowThreads = 256, kChunksAtOnce = 4;

struct LogitRows {
  enum Use { kRead, kWrite };

  // Besides its logits, a row's lanes share about `other_items` pieces of work.
  LogitRows(const Tensor& tensor, Use use, int64_t other_items = 0)
      : logits(tensor),
        dense_bytes(tensor.is_dense() ? tensor.elements() * float_bytes(tensor.dtype()) : 0),
        rows(tensor.rows()),
        classes(tensor.width()) {
    // Every lane repeats the row's set-up, so where it only reads, and rows are plenty, it takes several batches.
    // Writing needs the longer runs of more lanes.
    constexpr int64_t kPlentyOfLanes = 1 << 18;
    // A row that begins within a chunk touches one more.
    const int64_t bytes = tensor.width() * float_bytes(tensor.dtype()),
                  chunks = ceil_div(bytes, 16) + (bytes % 16 != 0);
    for (lanes = chunks > 4 * kChunksAtOnce ? 4 : 2; lanes < kWarpSize; lanes *= 2) {
      const int most_batches = use == kRead && rows * lanes >= kPlentyOfLanes ? 4 : 1;
      if (chunks <= lanes * kChunksAtOnce * most_batches && other_items <= lanes * kChunksAtOnce) break;
    }
  }

  Grid grid() const { return task_grid(ceil_div(rows, kRowThreads / lanes), kRowThreads); }

  LIGHTOP_DEVICE int own_lane() const { return threadIdx.x & (lanes - 1); }

  // Whole warps call the body. Those of their lanes that are past the last row get it again, and `exists` false.
  template <class Body>
  LIGHTOP_DEVICE void for_each_row(Body body) const {
    const int shift = __ffs(lanes) - 1, block_rows = kRowThreads >> shift;
#pragma unroll 1
    for (int64_t first = int64_t{blockIdx.x} * block_rows; first < rows; first += int64_t{gridDim.x} * block_rows) {
      const int64_t row = first + (threadIdx.x >> shift);
      body(min(row, rows - 1), row < rows);
    }
  }

  StridedRows logits;
  int64_t dense_bytes, rows;
  int classes, lanes;
};

template <Dtype kDtype>
struct LogitRow {
  static constexpr int kBytes = float_bytes(kDtype), kSize = 16 / kBytes;

  LIGHTOP_DEVICE LogitRow(const LogitRows& all, int64_t row)
      : data(all.logits.data + all.logits.row_offset(row) * kBytes),
        stride(all.logits.column_stride),
        classes(all.classes),
        lanes(all.lanes),
        lane(all.own_lane()),
        has_margins(data >= all.logits.data + 16 &&
                    data + int64_t{classes} * kBytes + 16 <= all.logits.data + all.dense_bytes) {}

  LIGHTOP_DEVICE float operator[](int column) const {
    return unpack(load_whole<1>(data + column * stride * kBytes, kDtype), kDtype)[0];
  }

  // Calls body(first column, spacing, element sets, values) for a few of this lane's chunks at a time. They are
  // aligned in the row that begins at `aligning`. With `reads` false, the values are zeros.
  template <class Body>
  LIGHTOP_DEVICE void for_each_batch(const char* aligning, bool reads, Body body) const {
    const int lead = reinterpret_cast<uintptr_t>(aligning) % 16 / kBytes, spacing = lanes * kSize;
    const bool loads_whole = has_margins && is_aligned(data - lead * kBytes, 16);
#pragma unroll 1
    for (int first = lane * kSize - lead; first < classes; first += kChunksAtOnce * spacing) {
      ElementSet elements[kChunksAtOnce];
      RawChunk<kSize> raws[kChunksAtOnce] = {};
      unrolled<kChunksAtOnce>([&](int i) { elements[i] = elements_within<kSize>(first + i * spacing, classes); });
      if (reads && loads_whole) {
        unrolled<kChunksAtOnce>([&](int i) {
          if (elements[i]) raws[i] = load_whole<kSize>(data + int64_t{first + i * spacing} * kBytes, kDtype);
        });
      } else if (reads) {
        unrolled<kChunksAtOnce>([&](int i) {
          if (elements[i])
            raws[i] = load_some<kSize>(data + (first + i * spacing) * stride * kBytes, kDtype, elements[i], stride);
        });
      }
      body(first, spacing, elements, raws);
    }
  }

  const char* data;
  int64_t stride;
  int classes, lanes, lane;
  bool has_margins;  // of a chunk on each side, inside a dense tensor
};

LIGHTOP_DEVICE float exp_below(float value, float largest) { return ptx::exp2((value - largest) * kLog2OfE); }

struct Softmax {
  LIGHTOP_DEVICE bool exists() const { return sum > 0 && sum < INFINITY; }
  LIGHTOP_DEVICE float log2_probability(float logit) const { return (logit - largest) * kLog2OfE - log2_sum; }

  float largest, sum, log2_sum;
};

// The whole warp calls it.
template <Dtype kDtype>
LIGHTOP_DEVICE Softmax measure(const LogitRow<kDtype>& row, bool reads) {
  constexpr int kSize = LogitRow<kDtype>::kSize;
  float own_largest = -FLT_MAX, sum = 0;
  if (reads) {
    row.for_each_batch(row.data, true, [&](int, int, const ElementSet* elements, const RawChunk<kSize>* raws) {
      Chunk<kSize> chunks[kChunksAtOnce];
      const float before = own_largest;
      unrolled<kChunksAtOnce>([&](int i) {
        chunks[i] = unpack(raws[i], kDtype);
        if (!elements[i]) return;
        if (elements[i] != kAllElements<kSize>) keep_only(elements[i], chunks[i], -INFINITY);
        own_largest = fmaxf(own_largest, largest(chunks[i]));
      });
      Chunk<kSize> sums{};
      unrolled<kChunksAtOnce>([&](int i) {
        if (elements[i]) unrolled<kSize>([&](int j) { sums[j] += exp_below(chunks[i][j], own_largest); });
      });
      float batch = 0;
      unrolled<kSize>([&](int j) { batch += sums[j]; });
      sum = sum * exp_below(before, own_largest) + batch;
    });
  }
  const float row_largest = max_over_lanes(row.lanes, own_largest);
  sum *= exp_below(own_largest, row_largest);
  sum_over_lanes(row.lanes, sum);
  return {row_largest, sum, log2f(sum)};
}

// A row's gradient is factor * clamp(weight * exp(logit - largest) - occupancy), where only a few classes have an
// occupancy. A weight of 0 or NaN is the whole row's gradient.
struct RowGradient {
  LIGHTOP_DEVICE bool is_uniform() const { return !(weight > 0); }
  LIGHTOP_DEVICE float at(float logit, float occupancy = 0) const {
    return factor * fminf(fmaxf(weight * exp_below(logit, largest) - occupancy, -limit), limit);
  }

  float largest, weight, factor, limit;
};

// The whole warp calls it. `for_each_occupied` calls its argument with this lane's share of (class, occupancy). Those
// few elements are stored a second time.
template <Dtype kDtype, class ForEachOccupied>
LIGHTOP_DEVICE void write_gradient(const LogitRow<kDtype>& row, bool exists, const RowGradient& gradient, char* target,
                                   Dtype dtype, ForEachOccupied for_each_occupied) {
  constexpr int kSize = LogitRow<kDtype>::kSize;
  const bool reads = !gradient.is_uniform();
  auto write_as = [&](Dtype result) {
    row.for_each_batch(result == kDtype ? target : row.data, reads,
                       [&](int first, int spacing, const ElementSet* elements, const RawChunk<kSize>* raws) {
                         unrolled<kChunksAtOnce>([&](int i) {
                           if (!elements[i]) return;
                           Chunk<kSize> chunk = unpack(raws[i], kDtype);
                           unrolled<kSize>([&](int j) { chunk[j] = reads ? gradient.at(chunk[j]) : gradient.weight; });
                           store_some(target + int64_t{first + i * spacing} * float_bytes(result), result, elements[i],
                                      pack(chunk, result));
                         });
                       });
  };
  if (exists) dtype == kDtype ? write_as(kDtype) : write_as(dtype);
  __syncwarp();
  if (!exists || !reads) return;
  for_each_occupied([&](int64_t column, float occupancy) {
    if (column < 0 || column >= row.classes) return;
    store_whole(target + column * float_bytes(dtype), dtype,
                pack(Chunk<1>{gradient.at(row[column], occupancy)}, dtype));
  });
}

template <class Body>
void with_float_dtype(Dtype dtype, Body body) {
  with_constant<Dtype{LIGHTOP_FLOAT32}, Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(dtype, body);
}

}  // namespace lightop::lattice::gpu
