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

constexpr int kMaxTeam = 1024, kChunksAtOnce = 4;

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

// Where a thread leaves its first chunks between the sweeps: in shared memory that no other thread touches.
struct KeptChunks {
  LIGHTOP_DEVICE char* slot(int step) const {
    return ptx::dynamic_shared_memory() + (step * blockDim.x + threadIdx.x) * 16;
  }

  int count = 0;
};

template <Dtype kDtype>
class Sweeps {
  static constexpr int kBytes = float_bytes(kDtype), kSize = 16 / kBytes;

 public:
  // Chunks are cut where they are aligned in `output`. One that cannot take chunks gets single elements throughout.
  LIGHTOP_DEVICE Sweeps(const Segments& all, const Segment& segment, const Teams& teams, const StridedRows& output)
      : source_(all.logits.address(segment.row, segment.first)),
        target_(output.address(segment.row, segment.first)),
        stride_(all.logits.column_stride),
        output_(output),
        count_(segment.count),
        target_column_(segment.target_column),
        is_ignored_(segment.is_ignored),
        team_(teams.size),
        place_(teams.own_place()),
        cap_(all.softcap),
        inverse_cap_(cap_ != 0 ? 1 / cap_ : 0) {
    const bool takes_chunks = output.dtype == kDtype && output.column_stride == 1;
    head_ = takes_chunks ? min(count_, static_cast<int>(-reinterpret_cast<uintptr_t>(target_) % 16 / kBytes)) : count_;
    chunks_ = (count_ - head_) / kSize;
  }

  // The whole block calls it, and each thread gets its team's terms.
  LIGHTOP_DEVICE Terms measure(KeptChunks kept = {}) const {
    Terms terms;
    auto include = [&](auto logits) {
      constexpr int kCount = sizeof logits / sizeof(float);
      if (cap_ != 0) apply_cap(logits, cap_, inverse_cap_);
      const float top = fmaxf(terms.largest, largest(logits));
      float sum = Math::exp(logits[0] - top), total = logits[0];
      unrolled<kCount - 1>([&](int i) { sum += Math::exp(logits[i + 1] - top), total += logits[i + 1]; });
      terms.sum = terms.sum * Math::exp(terms.largest - top) + sum, terms.total += total, terms.largest = top;
    };
    if (!is_ignored_) {
      Chunk<1> at_target{target_column_ >= 0 ? element(target_column_) : 0};
      for_each_chunk({}, [&](int, int step, const RawChunk<kSize>& raw) {
        if (step < kept.count) store_whole(kept.slot(step), kDtype, raw);
        include(unpack(raw, kDtype));
      });
      for_each_end([&](int column) { include(Chunk<1>{element(column)}); });
      if (cap_ != 0) apply_cap(at_target, cap_, inverse_cap_);
      terms.target = at_target[0];
    }
    combine_over_team(terms);
    return terms;
  }

  LIGHTOP_DEVICE void write(const Gradient& gradient, KeptChunks kept = {}) const {
    auto end_at = [&](int column) { return target_ + column * output_.column_stride * float_bytes(output_.dtype); };
    auto chunk_at = [&](int column) { return target_ + int64_t{column} * kBytes; };
    if (is_ignored_) {
      for (int chunk = place_; chunk < chunks_; chunk += team_) {
        store_whole(chunk_at(head_ + chunk * kSize), kDtype, RawChunk<kSize>{});
      }
      for_each_end([&](int column) { store_float(end_at(column), output_.dtype, 0); });
      return;
    }
    for_each_chunk(kept, [&](int column, int, const RawChunk<kSize>& raw) {
      store_whole(chunk_at(column), kDtype, pack(differentiated(unpack(raw, kDtype), column, gradient), kDtype));
    });
    for_each_end([&](int column) {
      store_float(end_at(column), output_.dtype, differentiated(Chunk<1>{element(column)}, column, gradient)[0]);
    });
  }

 private:
  LIGHTOP_DEVICE float element(int column) const { return load_float(source_ + column * stride_ * kBytes, kDtype); }

  // Calls body(first column, how many of this thread's chunks came before, its values).
  template <class Body>
  LIGHTOP_DEVICE void for_each_chunk(KeptChunks kept, Body body) const {
    const bool loads_whole = stride_ == 1 && is_aligned(source_ + head_ * kBytes, 16);
#pragma unroll 1
    for (int step = 0, first = place_; first < chunks_; step += kChunksAtOnce, first += kChunksAtOnce * team_) {
      auto column = [&](int i) { return head_ + (first + i * team_) * kSize; };
      auto exists = [&](int i) { return first + i * team_ < chunks_; };
      RawChunk<kSize> raws[kChunksAtOnce] = {};
      if (loads_whole) {
        unrolled<kChunksAtOnce>([&](int i) {
          if (exists(i) && step + i >= kept.count)
            raws[i] = load_whole<kSize>(source_ + int64_t{column(i)} * kBytes, kDtype);
          if (exists(i) && step + i < kept.count) raws[i] = load_whole<kSize>(kept.slot(step + i), kDtype);
        });
      } else {
        unrolled<kChunksAtOnce>([&](int i) {
          if (exists(i))
            raws[i] = load_each<kSize>(source_ + column(i) * stride_ * kBytes, kDtype, kAllElements<kSize>, stride_);
        });
      }
      unrolled<kChunksAtOnce>([&](int i) {
        if (exists(i)) body(column(i), step + i, raws[i]);
      });
    }
  }

  template <class Body>
  LIGHTOP_DEVICE void for_each_end(Body body) const {
    const int middle = chunks_ * kSize;
#pragma unroll 1
    for (int at = place_; at < count_ - middle; at += team_) body(at < head_ ? at : at + middle);
  }

  template <int kCount>
  LIGHTOP_DEVICE Chunk<kCount> differentiated(Chunk<kCount> logits, int column, const Gradient& gradient) const {
    auto before_cap = [&] {
      Chunk<kCount> result;
      unrolled<kCount>([&](int i) {
        result[i] = Math::exp(logits[i] - gradient.largest) * gradient.slopes.sum + gradient.slopes.total;
      });
      if (const unsigned place = target_column_ - column; place < kCount) {
        unrolled<kCount>([&](int i) { result[i] += place == static_cast<unsigned>(i) ? gradient.slopes.target : 0; });
      }
      return result;
    };
    if (cap_ == 0) return before_cap();
    const Chunk<kCount> tanh = apply_cap(logits, cap_, inverse_cap_);
    Chunk<kCount> result = before_cap();
    unrolled<kCount>([&](int i) { result[i] *= 1 - tanh[i] * tanh[i]; });
    return result;
  }

  LIGHTOP_DEVICE static void combine_over_lanes(int lanes, Terms& terms) {
    const float top = max_over_lanes(lanes, terms.largest);
    terms.sum *= Math::exp(terms.largest - top), terms.largest = top;
    sum_over_lanes(lanes, terms.sum, terms.total);
  }

  // It also orders the team's reads before its writes.
  LIGHTOP_DEVICE void combine_over_team(Terms& terms) const {
    __shared__ float of_warps[3][kMaxTeam / kWarpSize];
    __syncwarp();
    combine_over_lanes(min(team_, kWarpSize), terms);
    if (team_ <= kWarpSize) return;
    const int warps = team_ / kWarpSize, own = threadIdx.x / kWarpSize, other = lane_id() & (warps - 1);
    if (lane_id() == 0) of_warps[0][own] = terms.largest, of_warps[1][own] = terms.sum, of_warps[2][own] = terms.total;
    __syncthreads();
    terms.largest = of_warps[0][other], terms.sum = of_warps[1][other], terms.total = of_warps[2][other];
    __syncthreads();  // for the block's next segment
    combine_over_lanes(warps, terms);
  }

  const char* source_;
  char* target_;
  int64_t stride_;
  const StridedRows& output_;
  int count_, target_column_;
  bool is_ignored_;
  int team_, place_;
  float cap_, inverse_cap_;
  int head_, chunks_;
};

}  // namespace lightop::cross_entropy::gpu
