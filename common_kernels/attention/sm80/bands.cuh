// A band is 32 rows of q, k, v or grad_y in shared memory. This moves bands, and multiplies them on tensor cores.
//
// The tensor cores give a lane every eighth row of a product, and two of every eight columns. A band's rows are stored
// shuffled to undo that, so a lane has 4 consecutive queries and 8 consecutive keys of a patch. Those keys are one
// load of the bias and one block of dropout's mask, and the whole has only 11 relative positions.
#pragma once

#include "attention/gpu/elements.cuh"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"

namespace lightop::attention::gpu {

constexpr int kLaneRows = 4;
constexpr int kPatchThreads = kPatchWarps * kWarpSize;

enum class Side { kQueries, kKeys };

template <Side kSide>
LIGHTOP_DEVICE unsigned place_in_band(unsigned row) {
  return kSide == Side::kQueries ? row % 4 * 8 + row / 4 : row % 8 / 2 * 8 + row / 8 * 2 + row % 2;
}

LIGHTOP_DEVICE int first_lane_query() { return lane_id() / 4 * kLaneRows; }
LIGHTOP_DEVICE int first_lane_key() { return lane_id() % 4 * kChunk; }

// A lane's share of a warp's product of 32 rows.
template <int kColumns>
struct Sums {
  static constexpr int kLaneColumns = kColumns / 4;

  LIGHTOP_DEVICE float& operator()(int row, int column) { return tiles[row / 2][column / 2][row % 2 * 2 + column % 2]; }
  template <class Body>
  LIGHTOP_DEVICE void for_each(Body body) {
    unrolled<kLaneRows>(
        [&](int row) { unrolled<kLaneColumns>([&](int column) { body(row, column, (*this)(row, column)); }); });
  }

  float tiles[2][kColumns / 8][4] = {};
};

using Patch = Sums<kPatch>;

// A patch in 16 bits, as the left operand of a product.
struct PackedPatch {
  // Packs value(row, column).
  template <class Value>
  LIGHTOP_DEVICE static PackedPatch of(Dtype dtype, Value value) {
    PackedPatch packed;
    unrolled<kLaneRows>([&](int row) {
      unrolled<4>([&](int i) { packed.words[row][i] = pack_pair(value(row, 2 * i), value(row, 2 * i + 1), dtype); });
    });
    return packed;
  }

  LIGHTOP_DEVICE PackedPatch transposed() const {
    PackedPatch result;
    unrolled<kLaneRows>(
        [&](int row) { unrolled<4>([&](int i) { result.words[i][row] = ptx::transpose_matrix(words[row][i]); }); });
    return result;
  }

  uint32_t words[kLaneRows][4];
};

// Some consecutive rows of one head. Those from `count` on do not exist.
struct BandRows {
  LIGHTOP_DEVICE BandRows(const HeadRows& tensor, int64_t sample, int64_t head, int first, int count, int depth)
      : tensor(tensor), data(tensor.address(sample, head, first)), count(count), depth(depth) {}

  const HeadRows& tensor;
  char* data;
  int count, depth;
};

static __device__ __noinline__ void copy_any_chunk(uint32_t shared, const char* address, int64_t column_bytes,
                                                   Dtype stored, Dtype wanted, ElementSet elements) {
  store_whole(shared_at<char>(shared), wanted, pack(load_any_chunk(address, column_bytes, stored, elements), wanted));
}

// The depth is padded with zeros to kDepth.
template <Dtype kDtype, int kDepth>
struct Bands {
  static constexpr int kPitch = 2 * kDepth + 16;  // so that 8 rows meet all the banks
  static constexpr int kBytes = kPatch * kPitch;
  static constexpr int kRowChunks = kDepth / kChunk;

  // The whole block copies a band, as part of its current batch of copies.
  template <Side kSide>
  LIGHTOP_DEVICE static void fetch(uint32_t band, const BandRows& rows, const AttentionPlan& plan) {
    constexpr int kRowsAtOnce = kPatchThreads / kRowChunks;
    const int column = threadIdx.x % kRowChunks * kChunk, depth = rows.depth;
    auto target = [&](int row) { return band + place_in_band<kSide>(row) * kPitch + 2 * column; };
    if (plan.operands_are_aligned) {
      unrolled<kPatch / kRowsAtOnce>([&](int turn) {
        const int row = turn * kRowsAtOnce + threadIdx.x / kRowChunks;
        const char* source = rows.data + row * rows.tensor.row_bytes + 2 * column;
        ptx::copy_async<16>(target(row), source, row < rows.count && column < depth ? 16 : 0);
      });
      return;
    }
#pragma unroll 1
    for (int row = threadIdx.x / kRowChunks; row < kPatch; row += kRowsAtOnce) {
      copy_any_chunk(target(row), rows.data + row * rows.tensor.row_bytes + column * rows.tensor.column_bytes,
                     rows.tensor.column_bytes, rows.tensor.dtype, kDtype,
                     row < rows.count ? elements_within<kChunk>(column, depth) : 0);
    }
  }

  // A band for each warp, one after the other.
  template <Side kSide>
  LIGHTOP_DEVICE static void fetch_for_each_warp(uint32_t bands, BandRows rows, const AttentionPlan& plan) {
#pragma unroll 1
    for (int warp = 0; warp < kPatchWarps; ++warp) {
      fetch<kSide>(bands + warp * kBytes, rows, plan);
      rows.data += kPatch * rows.tensor.row_bytes, rows.count -= kPatch;
    }
  }

  // Each row of the first band times each of the second.
  LIGHTOP_DEVICE static Patch dot_rows(uint32_t query_band, uint32_t key_band) {
    query_band += lane_id() % 16 * kPitch + lane_id() / 16 * 16;
    key_band += (lane_id() % 8 + lane_id() / 16 * 8) * kPitch + lane_id() / 8 % 2 * 16;
    Patch patch;
    unrolled<kDepth / 16>([&](int step) {
      uint4 queries[2], keys[2];
      unrolled<2>([&](int half) {
        queries[half] = ptx::load_matrices(query_band + 16 * half * kPitch + 32 * step);
        keys[half] = ptx::load_matrices(key_band + 16 * half * kPitch + 32 * step);
      });
      unrolled<2>([&](int half) { add_products(patch, 2 * half, queries, keys[half]); });
    });
    return patch;
  }

  LIGHTOP_DEVICE static void add_weighted_rows(Sums<kDepth>& sums, const PackedPatch& weights, uint32_t band) {
    band += lane_id() % 16 * kPitch + lane_id() / 16 * 16;
    unrolled<2>([&](int step) {
      uint4 left[2];
      unrolled<2>([&](int half) {
        const uint32_t *upper = weights.words[2 * half] + 2 * step, *lower = weights.words[2 * half + 1] + 2 * step;
        left[half] = {upper[0], lower[0], upper[1], lower[1]};
      });
      unrolled<kDepth / 16>([&](int i) {
        add_products(sums, 2 * i, left, ptx::load_matrices_transposed(band + 16 * step * kPitch + 32 * i));
      });
    });
  }

  // Writes sums * factor(row), by way of a band that only this warp uses.
  template <Side kSide, class Factor>
  LIGHTOP_DEVICE static void store(Sums<kDepth>& sums, Factor factor, uint32_t band, const BandRows& rows) {
    __syncwarp();
    unrolled<kLaneRows>([&](int row) {
      const float multiplier = factor(row);
      const uint32_t first = band + (8 * row + lane_id() / 4) * kPitch + lane_id() % 4 * 4;
      unrolled<kRowChunks>([&](int i) {
        *shared_at<uint32_t>(first + 16 * i) =
            pack_pair(sums(row, 2 * i) * multiplier, sums(row, 2 * i + 1) * multiplier, kDtype);
      });
    });
    __syncwarp();
    const int column = lane_id() % kRowChunks * kChunk;
    const Dtype dtype = rows.tensor.dtype;
#pragma unroll 1
    for (int row = lane_id() / kRowChunks; row < min(rows.count, kPatch); row += kWarpSize / kRowChunks) {
      auto raw = load_whole<kChunk>(shared_at<char>(band + place_in_band<kSide>(row) * kPitch + 2 * column), kDtype);
      if (dtype != kDtype) raw = pack(unpack(raw, kDtype), dtype);
      store_some(rows.data + row * rows.tensor.row_bytes + column * float_bytes(dtype), dtype,
                 elements_within<kChunk>(column, rows.depth), raw);
    }
  }

 private:
  // 32 rows by 16 columns, at a depth of 16.
  template <int kColumns>
  LIGHTOP_DEVICE static void add_products(Sums<kColumns>& sums, int tile, const uint4* left, uint4 right) {
    unrolled<2>([&](int half) {
      ptx::multiply_add<kDtype>(sums.tiles[half][tile], left[half], {right.x, right.y});
      ptx::multiply_add<kDtype>(sums.tiles[half][tile + 1], left[half], {right.z, right.w});
    });
  }
};

// A block's shared memory: the bands that its warps keep, then stages of the two bands that stream past them.
struct Stream {
  // A card that has no room for two stages does without the overlap.
  Stream(int band_bytes, int kept_bands, int other_bytes, const Launch& launch)
      : first_stage(other_bytes + kept_bands * kPatchWarps * band_bytes), second_stage(first_stage + 2 * band_bytes) {
    if (second_stage + 2 * band_bytes > device_of(launch).max_shared_bytes) second_stage = first_stage;
    shared_bytes = second_stage + 2 * band_bytes;
  }

  Grid grid(int64_t tasks) const { return {task_grid(tasks, kPatchThreads).blocks, kPatchThreads, shared_bytes}; }

  // Calls fetch(stage) and later use(stage), `steps` times each. The block's earlier copies arrive with the first.
  template <class Int, class Fetch, class Use>
  LIGHTOP_DEVICE void run(uint32_t shared, Int steps, Fetch fetch, Use use) const {
    const int lead = second_stage != first_stage;  // how many steps the copies are ahead
    uint32_t stage = shared + first_stage, other = shared + second_stage;
#pragma unroll 1
    for (Int step = -lead; step < steps; ++step) {
      if (step + lead < steps) fetch(other);
      if (lead == 0) await_stage();
      if (step >= 0) use(stage);
      await_stage();
      const uint32_t used = stage;
      stage = other, other = used;
    }
    if (steps == 0) await_stage();
  }

  LIGHTOP_DEVICE static void await_stage() {
    ptx::end_copy_batch();
    ptx::await_copy_batches<0>();
    __syncthreads();
  }

  int first_stage, second_stage, shared_bytes;
};

// Calls body(dtype, depth), as constants, for the build that takes the call.
template <class Body>
void with_bands(const AttentionPlan& plan, Body body) {
  const int padded_depth = std::max<int>(next_power_of_two(std::max(plan.depth, plan.value_depth)), 32);
  with_constant<Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}>(plan.y.dtype, [&](auto dtype) {
    with_constant<32, 64, kMostTensorCoreDepth>(padded_depth, [&](auto depth) { body(dtype, depth); });
  });
}

}  // namespace lightop::attention::gpu
