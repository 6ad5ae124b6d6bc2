// Scales a tile's sums, adds the bias and stores them. It is made before the sums, so that its loads have long arrived.
//
// Sums lie by channel and results by row, so each four warps transpose their 64 channels in shared memory, a piece at a
// time. A piece has 16 lines of words, and a word is a float32, or the 16-bit results of two neighbouring rows. A
// thread then has 8 channels of one line, and stores are whole cache lines.
#pragma once

#include "gpu/ptx.cuh"
#include "quant_gemm/gpu/product.cuh"

namespace lightop::quant_gemm::gpu {

template <int kRows>
class Epilogue {
  static constexpr int kResultChunk = 8, kLines = 16, kLineChunks = kWarpgroupWarps * kSlabChannels / kResultChunk;
  // A line has the first half of every chunk, and then the second. These distances avoid bank conflicts.
  static constexpr int kSecondHalves = 36, kLineWords = 72;
  static constexpr int kOwnRows = ceil_div(kRows, kWarpgroupThreads);

 public:
  // For each four warps.
  struct alignas(16) Memory {
    uint32_t piece[kLines][kLineWords];
    int64_t row_offsets[kRows];
    float row_scales[kRows];
  };

  LIGHTOP_DEVICE Epilogue(const Product& p, const Tile& tile, int warp)
      : p_(p), rows_(tile.rows), first_channel_(tile.first_channel), warp_(warp) {
    unrolled<2>([&](int half) {
      const int channel = min(first_channel_ + warp * kSlabChannels + lane_id() / 4 + 8 * half, p.channels - 1);
      const uint32_t row = tile.expert * p.expert_channels + channel;
      channel_scales_[half] =
          p.channel_scales.load_one(wide_product(row / kSlabChannels, p.slab_scale_spacing) + row % kSlabChannels);
      biases_[half] = p.bias.load_one(channel);
    });
    unrolled<kOwnRows>([&](int i) {
      const int row = tile.first_row + min(i * kWarpgroupThreads + own_thread(), rows_ - 1);
      row_scales_[i] = p.row_scales.load_one(row);
      destinations_[i] = p.destinations ? p.destinations[row] : row;
    });
  }

  // All the tile's warps call it. Bit i of `slabs` says that warp i's totals are complete, and are to be stored.
  template <class Total>
  LIGHTOP_DEVICE void finish(const Total* totals, Memory* memories, uint32_t slabs = ~0u) const {
    Memory& memory = memories[warp_ / kWarpgroupWarps];
    sync_group();  // for the readers of the tile before
    unrolled<kOwnRows>([&](int i) {
      const int row = i * kWarpgroupThreads + own_thread();
      if (row >= kRows) return;
      memory.row_scales[row] = p_.row_scales.value(row_scales_[i], 1);
      memory.row_offsets[row] = destinations_[i] * p_.y.row_bytes;
    });
    if (p_.y.dtype == LIGHTOP_BFLOAT16) return store<LIGHTOP_BFLOAT16>(totals, memory, slabs);
    if (p_.y.dtype == LIGHTOP_FLOAT16) return store<LIGHTOP_FLOAT16>(totals, memory, slabs);
    store<LIGHTOP_FLOAT32>(totals, memory, slabs);
  }

 private:
  LIGHTOP_DEVICE static int own_thread() { return threadIdx.x % kWarpgroupThreads; }
  LIGHTOP_DEVICE void sync_group() const {
    ptx::sync_at_barrier(kEpilogueBarriers + warp_ / kWarpgroupWarps, kWarpgroupThreads);
  }

  // For rows at any alignment. Neighbouring threads take neighbouring channels.
  template <int kLineRows>
  static __device__ __noinline__ void store_singly(const Product& p, const Memory& memory, int first_row, int rows,
                                                   int first_channel, uint32_t slabs) {
    constexpr int kChannels = kLineChunks * kResultChunk;
    using Bits = std::conditional_t<kLineRows == 1, uint32_t, uint16_t>;
    const int own = threadIdx.x % kChannels, within = threadIdx.x / kWarpgroupThreads * kChannels + own;
    if (!(slabs >> within / kSlabChannels & 1) || first_channel + within >= p.channels) return;
    char* const column = p.y.data + (first_channel + within) * sizeof(Bits);
    const int place = own / kResultChunk * 4 + own % kResultChunk / 4 * kSecondHalves + own % 4;
    unrolled<kLines * kChannels / kWarpgroupThreads>([&](int i) {
      const int line = own_thread() / kChannels + i * kWarpgroupThreads / kChannels;
      unrolled<kLineRows>([&](int which) {
        const int row = first_row + line * kLineRows + which;
        if (row < rows)
          *reinterpret_cast<Bits*>(column + memory.row_offsets[row]) = memory.piece[line][place] >> 16 * which;
      });
    });
  }

  template <Dtype kDtype, class Total>
  LIGHTOP_DEVICE void store(const Total* totals, Memory& memory, uint32_t slabs) const {
    constexpr int kLineRows = kDtype == LIGHTOP_FLOAT32 ? 1 : 2, kPieceRows = std::min(kLines * kLineRows, kRows);
    float scales[2], biases[2];
    unrolled<2>([&](int half) {
      scales[half] = p_.channel_scales.value(channel_scales_[half], 1), biases[half] = p_.bias.value(biases_[half]);
    });
    const int pair = lane_id() % 4, channel = lane_id() / 4;
    uint32_t* const written =
        &memory.piece[pair * 2 / kLineRows][warp_ % kWarpgroupWarps * 8 + channel / 4 * kSecondHalves + channel % 4];

    const int line = own_thread() / kLineChunks, chunk = own_thread() % kLineChunks;
    const int within = (warp_ / kWarpgroupWarps * kLineChunks + chunk) * kResultChunk;
    const bool has_chunk = slabs >> within / kSlabChannels & 1 && first_channel_ + within < p_.channels;
    char* const column = p_.y.data + int64_t{first_channel_ + within} * float_bytes(kDtype);
    const bool has_whole_chunks =
        is_aligned(p_.y.data, 16) && p_.y.row_bytes % 16 == 0 && p_.channels % kResultChunk == 0;

#pragma unroll
    for (int first_row = 0; first_row < kRows; first_row += kPieceRows) {
      if (first_row >= rows_) break;
      sync_group();
      unrolled<kPieceRows / 8>([&](int octet) {
        const float2 row_scales =
            *reinterpret_cast<const float2*>(memory.row_scales + first_row + 8 * octet + 2 * pair);
        unrolled<2>([&](int half) {
          const Total* const two = totals + first_row / 2 + 4 * octet + 2 * half;
          const float upper = as_float(two[0]) * scales[half] * row_scales.x + biases[half];
          const float lower = as_float(two[1]) * scales[half] * row_scales.y + biases[half];
          uint32_t* const word = written + 8 * octet / kLineRows * kLineWords + 4 * half;
          word[0] = kLineRows == 2 ? pack_pair(upper, lower, kDtype) : __float_as_uint(upper);
          if (kLineRows == 1) word[kLineWords] = __float_as_uint(lower);
        });
      });
      sync_group();
      if (!has_whole_chunks) {
        store_singly<kLineRows>(p_, memory, first_row, rows_, first_channel_, slabs);
        continue;
      }
      const int own_row = first_row + line * kLineRows;
      if (own_row >= rows_ || !has_chunk) continue;
      uint32_t words[kResultChunk];
      unrolled<2>([&](int half) {
        load_words<4>(reinterpret_cast<const char*>(&memory.piece[line][4 * chunk + half * kSecondHalves]),
                      words + 4 * half);
      });
      unrolled<kLineRows>([&](int which) {
        RawChunk<kResultChunk> results{};
        unrolled<kResultChunk / kLineRows>([&](int i) {
          results.words[i] =
              kLineRows == 1 ? words[i] : __byte_perm(words[2 * i], words[2 * i + 1], which ? 0x7632 : 0x5410);
        });
        char* const target = column + memory.row_offsets[own_row + which];
        if (own_row + which < rows_) store_whole(target, kDtype, results);
      });
    }
  }

  const Product& p_;
  int rows_, first_channel_, warp_;
  RawChunk<1> channel_scales_[2], biases_[2], row_scales_[kOwnRows];
  int destinations_[kOwnRows];
};

}  // namespace lightop::quant_gemm::gpu
