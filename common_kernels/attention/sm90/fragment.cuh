// A warpgroup's 64 rows of a matrix in registers, the products that make and use them, and how they are stored.
#pragma once

#include "attention/sm90/tasks.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace lightop::attention::hopper {

constexpr int kQuad = 4;  // the lanes that share a row
constexpr int kSlice = 16;

LIGHTOP_DEVICE int lane_in_quad() { return lane_id() % kQuad; }
// Within the task's tile. A lane has two rows, in the two halves of its warp's 16.
LIGHTOP_DEVICE int lane_row(int warp, int half) { return warp * kWarpRows + half * 8 + lane_id() / kQuad; }

// Rounded to 16 bits, as wgmma takes its left operand.
template <int kWidth>
struct Operand {
  LIGHTOP_DEVICE void pin() {
    unrolled<kWidth / kSlice>([&](int i) { sm90::Wgmma<LIGHTOP_FLOAT16, kWidth>::pin(slices[i]); });
  }

  // Of columns 8 * group + 2 * lane_in_quad() and the next.
  LIGHTOP_DEVICE uint32_t& pair(int half, int group) {
    uint4& slice = slices[group / 2];
    return group % 2 ? (half ? slice.w : slice.z) : (half ? slice.y : slice.x);
  }

  uint4 slices[kWidth / kSlice];
};

// A lane's columns are numbered 0, 1, 2, ..., and number j is column 8 * (j / 2) + 2 * lane_in_quad() + j % 2.
template <int kWidth>
struct Fragment {
  static constexpr int kLaneColumns = kWidth / kQuad;

  LIGHTOP_DEVICE float& operator()(int half, int j) { return values[j / 2 * 4 + half * 2 + j % 2]; }

  // Calls body(half, j, value), in the order of the registers.
  template <class Body>
  LIGHTOP_DEVICE void for_each(Body body) {
    unrolled<kWidth / 2>([&](int i) { body(i / 2 % 2, i / 4 * 2 + i % 2, values[i]); });
  }

  LIGHTOP_DEVICE void clear() {
    for_each([](int, int, float& value) { value = 0; });
  }
  LIGHTOP_DEVICE void pin() { sm90::Wgmma<LIGHTOP_FLOAT16, kWidth>::pin(values); }

  // Of change(half, j, value).
  template <class Change>
  LIGHTOP_DEVICE Operand<kWidth> rounded(Dtype dtype, Change change) {
    Operand<kWidth> operand;
    auto pair = [&](int half, int j) {
      return pack_pair(change(half, j, (*this)(half, j)), change(half, j + 1, (*this)(half, j + 1)), dtype);
    };
    unrolled<kWidth / kSlice>(
        [&](int i) { operand.slices[i] = {pair(0, 4 * i), pair(1, 4 * i), pair(0, 4 * i + 2), pair(1, 4 * i + 2)}; });
    return operand;
  }
  LIGHTOP_DEVICE Operand<kWidth> rounded(Dtype dtype) {
    return rounded(dtype, [](int, int, float value) { return value; });
  }

  float values[kWidth / 2];
};

// Starts scores = the warpgroup's resident rows times the transpose of a streamed tile, as a batch of its own.
// Heads of 72 to 96 are common, so the slices that only pad those are left out.
template <class T, int kDepth>
LIGHTOP_DEVICE void start_scores(Fragment<T::kColumns>& scores, const char* resident, const char* streamed, int warp,
                                 int depth) {
  constexpr int kSlices = kPanel / kSlice;
  const sm90::Descriptor rows(resident + warp / kWarpgroupWarps * kPanelBytes), columns(streamed);
  auto start = [&](auto slices) {
    sm90::begin_batch();
    unrolled<slices.value>([&](int i) {
      auto slice = [&](int tile_rows) { return i / kSlices * tile_rows * kTileRowBytes + i % kSlices * kSliceBytes; };
      sm90::Wgmma<T::kDtype, T::kColumns>::issue(rows + slice(T::kRows), columns + slice(T::kColumns), scores.values,
                                                 i > 0);
    });
    sm90::commit_batch();
  };
  if constexpr (T::kDepth == 128 && T::kWarpgroups > 1 && !T::kChangesScores) {
    if (depth <= 5 * kSlice) return start(std::integral_constant<int, 5>{});
    if (depth <= 6 * kSlice) return start(std::integral_constant<int, 6>{});
  }
  start(std::integral_constant<int, kDepth / kSlice>{});
}

// Starts sums += weights times a streamed tile, likewise.
template <class T, int kDepth>
LIGHTOP_DEVICE void start_sums(Fragment<kDepth>& sums, Operand<T::kColumns>& weights, const char* streamed) {
  using Mma = sm90::Wgmma<T::kDtype, kDepth, sm90::Major::kK, sm90::Major::kMN>;
  const sm90::Descriptor tile(streamed, T::kColumns * kTileRowBytes);
  sums.pin(), weights.pin();
  sm90::begin_batch();
  unrolled<T::kColumns / kSlice>(
      [&](int i) { Mma::issue(weights.slices[i], tile + i * sm90::kSliceRowsBytes, sums.values); });
  sm90::commit_batch();
}

// Stores one of each lane's rows as far as `width`, in whole chunks. A row that does not exist is null. The lanes of a
// quad swap words, so that each has 16 bytes in a row.
template <int kWidth>
LIGHTOP_DEVICE void store_row(Operand<kWidth> operand, int half, char* row, int width) {
  const int lane = lane_in_quad();
  unrolled<kWidth / (8 * kQuad)>([&](int round) {
    uint32_t words[kQuad];
    unrolled<kQuad>([&](int i) { words[i] = operand.pair(half, round * kQuad + i); });
    auto swap = [&](int low, int distance) {
      const bool is_upper = lane & distance;
      const uint32_t got = __shfl_xor_sync(kWholeWarp, is_upper ? words[low] : words[low + distance], distance);
      words[low] = is_upper ? got : words[low], words[low + distance] = is_upper ? words[low + distance] : got;
    };
    swap(0, 1), swap(2, 1), swap(0, 2), swap(1, 2);
    const int column = (round * kQuad + lane) * 8;
    if (row && column < width) store_words<kQuad>(row + 2 * column, words);
  });
}

// Stores sums * factors[half] + filler, in 16 bits or as a float32 part. address_of(half) gives each row.
template <Dtype kDtype, int kWidth, class AddressOf>
LIGHTOP_DEVICE void store_result(Fragment<kWidth>& sums, const float* factors, float filler, const Result& result,
                                 AddressOf address_of) {
  sums.for_each([&](int half, int, float& sum) { sum = fmaf(sum, factors[half], filler); });
  if (result.rows.dtype == kDtype) {
    const Operand<kWidth> rounded = sums.rounded(kDtype);
    unrolled<2>([&](int half) { store_row(rounded, half, address_of(half), result.width); });
  } else {
    unrolled<2>([&](int half) {
      float2* pairs = reinterpret_cast<float2*>(address_of(half));
      unrolled<kWidth / 8>([&](int group) {
        if (pairs && 8 * group < result.width) {
          pairs[group * kQuad + lane_in_quad()] = {sums(half, 2 * group), sums(half, 2 * group + 1)};
        }
      });
    });
  }
}

}  // namespace lightop::attention::hopper
