// The two sweeps over a segment of logits: one for its terms, and one that writes its gradient.
//
// A team of threads takes a segment: a few lanes of a warp, or a whole block. Its aligned middle moves in 16-byte
// chunks, four to a thread at once, and the few elements at its ends one at a time, so an odd vocabulary costs nothing.
// Each thread keeps a running maximum of its own, so the first sweep reads the logits once and meets one barrier.
#pragma once

#include "cross_entropy/problem.h"
#include "gpu/launch.cuh"
#include "gpu/math.cuh"

namespace lightop::cross_entropy::gpu {

using namespace lightop::gpu;

constexpr int kMaxTeam = 1024, kChunksAtOnce = 4, kEveryBatch = INT32_MAX;

LIGHTOP_DEVICE float load_float(const char* address, Dtype dtype) {
  return unpack(load_whole<1>(address, dtype), dtype)[0];
}

LIGHTOP_DEVICE void store_float(char* address, Dtype dtype, float value) {
  store_whole(address, dtype, pack(Chunk<1>{value}, dtype));
}

struct Teams {
  // The fewest threads, up to `most`, that leave each no more than `chunks_each`.
  Teams(const Segments& all, int chunks_each, int most)
      : chunks(ceil_div(ceil_div(all.classes, all.parts) * float_bytes(all.logits.dtype), 16)),
        size(std::min<int64_t>(next_power_of_two(ceil_div(chunks, chunks_each)), most)) {}

  int block_threads() const { return size > kWarpSize ? size : 256; }
  Grid grid(const Segments& all) const {
    return task_grid(ceil_div(all.count(), block_threads() / size), block_threads());
  }

  LIGHTOP_DEVICE int own_place() const { return threadIdx.x & (size - 1); }

  // Whole blocks call body(segment, index, exists). A team past the end gets an empty segment.
  template <class Body>
  LIGHTOP_DEVICE void for_each_segment(const Segments& all, Body body) const {
    const int shift = __ffs(size) - 1, in_block = blockDim.x >> shift;
#pragma unroll 1
    for (int64_t first = int64_t{blockIdx.x} * in_block; first < all.count(); first += int64_t{gridDim.x} * in_block) {
      const int64_t index = first + (threadIdx.x >> shift);
      const bool exists = index < all.count();
      body(exists ? all[index] : Segment{0, 0, 0, 0, 0, -1, true}, index, exists);
    }
  }

  int64_t chunks;  // of a segment
  int size;
};

// Turns logits into cap * tanh(logit / cap), and gives the tanh. A polynomial serves where 1 - 2 / (e^2u + 1) would
// cancel. It errs by under 5e-9.
template <int kSize>
LIGHTOP_DEVICE Chunk<kSize> apply_cap(Chunk<kSize>& logits, float cap, float inverse) {
  constexpr float kPolynomialReach = 0.625f;
  Chunk<kSize> tanh;
  float reach = 0;
  unrolled<kSize>([&](int i) {
    const float u = logits[i] * inverse, s = u * u;
    const float series = (((-0.00570498438f * s + 0.020639085f) * s - 0.0537397145f) * s + 0.133314422f) * s;
    logits[i] = u, tanh[i] = (series - 0.333332819f) * s * u + u, reach = fmaxf(reach, fabsf(u));
  });
  if (reach > kPolynomialReach) {
    unrolled<kSize>([&](int i) {
      const float far = 1 - 2 * Math::reciprocal(Math::exp(2 * logits[i]) + 1);
      tanh[i] = fabsf(logits[i]) > kPolynomialReach ? far : tanh[i];
    });
  }
  unrolled<kSize>([&](int i) { logits[i] = tanh[i] * cap; });
  return tanh;
}

// A thread's chunks come in batches, which it loads together and works on without a branch. A last batch that is short
// is filled with repeats of its first chunk.
template <Dtype kDtype>
class Sweeps {
  static constexpr int kBytes = float_bytes(kDtype), kSize = 16 / kBytes;

 public:
  struct Batch {
    RawChunk<kSize> chunks[kChunksAtOnce];
  };

  // Chunks are cut where they are aligned in `output`. One that cannot take chunks gets single elements throughout.
  LIGHTOP_DEVICE Sweeps(const Segments& all, const Segment& segment, const Teams& teams, const StridedRows& output,
                        unsigned alignment = 16)
      : all_(all),
        output_(output),
        source_(all.logits.address(segment.row, segment.first)),
        target_(&output == &all.logits ? source_ : output.address(segment.row, segment.first)),
        count_(segment.count),
        target_column_(segment.target_column),
        team_(teams.size),
        place_(teams.own_place()) {
    const bool takes_chunks = output.dtype == kDtype && output.column_stride == 1;
    head_ = takes_chunks
                ? min(count_, static_cast<int>((-reinterpret_cast<uintptr_t>(target_) & (alignment - 1)) / kBytes))
                : count_;
    chunks_ = (count_ - head_) / kSize;
    loads_whole_ = all.logits.column_stride == 1 && is_aligned(source_ + head_ * kBytes, 16);
  }

  // Calls body(batch) for those of this thread's that lie in [begin, end).
  template <class Body>
  LIGHTOP_DEVICE void for_each_batch(int begin, int end, Body body) const {
#pragma unroll 1
    for (int batch = begin; batch < end && exists(batch, 0); ++batch) body(batch);
  }

  // Of dense logits.
  LIGHTOP_DEVICE const char* address(int batch, int i) const { return source_ + byte_offset(batch, i); }

  LIGHTOP_DEVICE Batch load(int batch) const {
    Batch raw;
    if (loads_whole_) {
      unrolled<kChunksAtOnce>([&](int i) { raw.chunks[i] = load_whole<kSize>(address(batch, i), kDtype); });
    } else {
      const int64_t stride = all_.logits.column_stride;
      unrolled<kChunksAtOnce>([&](int i) {
        raw.chunks[i] = load_each<kSize>(source_ + byte_offset(batch, i) * stride, kDtype, kAllElements<kSize>, stride);
      });
    }
    return raw;
  }

  LIGHTOP_DEVICE void measure(int batch, const Batch& raw, Terms& terms) const {
    Chunk<kSize> logits[kChunksAtOnce];
    unrolled<kChunksAtOnce>([&](int i) { logits[i] = unpack(raw.chunks[i], kDtype); });
    include(logits, terms, [&](int i) { return exists(batch, i); });
  }

  // The elements outside the chunks, and the target's.
  LIGHTOP_DEVICE void measure_ends(Terms& terms) const {
    Chunk<1> at_target{target_column_ >= 0 ? element(target_column_) : 0};
    for_each_end([&](int column) {
      Chunk<1> logits[] = {{element(column)}};
      include(logits, terms, [](int) { return true; });
    });
    if (all_.softcap != 0) apply_cap(at_target, all_.softcap, all_.inverse_cap);
    terms.target = at_target[0];
  }

  // The whole block calls it, and each thread gets its team's terms. It orders the team's reads before its writes.
  LIGHTOP_DEVICE void combine(Terms& terms) const {
    __shared__ float of_warps[3][kMaxTeam / kWarpSize];
    __syncwarp();
    if (team_ <= kWarpSize) return combine_over_lanes(team_, terms);
    combine_over_lanes(kWarpSize, terms);
    const int warps = team_ / kWarpSize, own = threadIdx.x / kWarpSize, other = lane_id() & (warps - 1);
    if (lane_id() == 0) of_warps[0][own] = terms.largest, of_warps[1][own] = terms.sum, of_warps[2][own] = terms.total;
    __syncthreads();
    terms.largest = of_warps[0][other], terms.sum = of_warps[1][other], terms.total = of_warps[2][other];
    __syncthreads();  // for the block's next segment
    combine_over_lanes(warps, terms);
  }

  LIGHTOP_DEVICE void write(int batch, const Batch& raw, const Gradient& gradient) const {
    auto write_all = [&](auto is_capped) {
      unrolled<kChunksAtOnce>([&](int i) {
        const Chunk<kSize> result =
            differentiated(is_capped, unpack(raw.chunks[i], kDtype), column(batch, i), gradient);
        if (exists(batch, i)) store_whole(target_ + byte_offset(batch, i), kDtype, pack(result, kDtype));
      });
    };
    all_.softcap != 0 ? write_all(std::true_type{}) : write_all(std::false_type{});
  }

  LIGHTOP_DEVICE void write_ends(const Gradient& gradient) const {
    for_each_end([&](int column) {
      store_end(column, differentiated(all_.softcap != 0, Chunk<1>{element(column)}, column, gradient)[0]);
    });
  }

  LIGHTOP_DEVICE void write_zeros() const {
#pragma unroll 1
    for (int chunk = place_; chunk < chunks_; chunk += team_) {
      store_whole(target_ + int64_t{head_ + chunk * kSize} * kBytes, kDtype, RawChunk<kSize>{});
    }
    for_each_end([&](int column) { store_end(column, 0); });
  }

 private:
  LIGHTOP_DEVICE int chunk_at(int batch, int i) const { return place_ + (batch * kChunksAtOnce + i) * team_; }
  LIGHTOP_DEVICE bool exists(int batch, int i) const { return chunk_at(batch, i) < chunks_; }
  LIGHTOP_DEVICE int column(int batch, int i) const {
    return head_ + (i == 0 || exists(batch, i) ? chunk_at(batch, i) : chunk_at(batch, 0)) * kSize;
  }
  LIGHTOP_DEVICE int64_t byte_offset(int batch, int i) const { return int64_t{column(batch, i)} * kBytes; }

  LIGHTOP_DEVICE float element(int column) const {
    return load_float(source_ + column * all_.logits.column_stride * kBytes, kDtype);
  }
  LIGHTOP_DEVICE void store_end(int column, float value) const {
    store_float(target_ + column * output_.column_stride * float_bytes(output_.dtype), output_.dtype, value);
  }

  template <class Body>
  LIGHTOP_DEVICE void for_each_end(Body body) const {
    const int middle = chunks_ * kSize;
#pragma unroll 1
    for (int at = place_; at < count_ - middle; at += team_) body(at < head_ ? at : at + middle);
  }

  template <int kCount, int kChunks, class Counts>
  LIGHTOP_DEVICE void include(Chunk<kCount> (&logits)[kChunks], Terms& terms, Counts counts) const {
    if (all_.softcap != 0) unrolled<kChunks>([&](int i) { apply_cap(logits[i], all_.softcap, all_.inverse_cap); });
    auto add_up = [&](float& sum, auto term) {
      unrolled<kChunks>([&](int i) {
        float own = term(logits[i][0]);
        unrolled<kCount - 1>([&](int j) { own += term(logits[i][j + 1]); });
        sum += counts(i) ? own : 0;
      });
    };
    if (all_.needs_total) add_up(terms.total, [](float logit) { return logit; });
    float top = terms.largest, sum = 0;
    unrolled<kChunks>([&](int i) { top = fmaxf(top, largest(logits[i])); });
    add_up(sum, [&](float logit) { return Math::exp(logit - top); });
    terms.sum = terms.sum * Math::exp(terms.largest - top) + sum, terms.largest = top;
  }

  template <int kCount>
  LIGHTOP_DEVICE Chunk<kCount> differentiated(bool is_capped, Chunk<kCount> logits, int column,
                                              const Gradient& gradient) const {
    const Chunk<kCount> tanh = is_capped ? apply_cap(logits, all_.softcap, all_.inverse_cap) : Chunk<kCount>{};
    Chunk<kCount> result;
    unrolled<kCount>([&](int i) {
      result[i] = Math::exp(logits[i] - gradient.largest) * gradient.slopes.sum + gradient.slopes.total;
    });
    if (const unsigned place = target_column_ - column; __builtin_expect(place < kCount, 0)) {
      unrolled<kCount>([&](int i) { result[i] += place == static_cast<unsigned>(i) ? gradient.slopes.target : 0; });
    }
    if (is_capped) unrolled<kCount>([&](int i) { result[i] *= 1 - tanh[i] * tanh[i]; });
    return result;
  }

  LIGHTOP_DEVICE static void combine_over_lanes(int lanes, Terms& terms) {
    const float top = max_over_lanes(lanes, terms.largest);
    terms.sum *= Math::exp(terms.largest - top), terms.largest = top;
    sum_over_lanes(lanes, terms.sum, terms.total);
  }

  const Segments& all_;
  const StridedRows& output_;
  char *source_, *target_;
  int count_, target_column_, team_, place_, head_, chunks_;
  bool loads_whole_;
};

}  // namespace lightop::cross_entropy::gpu
