// A sweep over one of LoRA's wide matrices, which does all the products that it takes part in at the speed of memory.
//
// A warp owns 64 columns, whose part of the factor and of its gradient stay in registers, and walks down a band of
// rows. Each lane copies its own 16-byte chunks through a ring in shared memory. A product does not care in which order
// its terms come, so those chunks serve as MMA fragments as they are: word w of lane (g, c) counts as columns 2c and 2c
// + 1 of the w-th 8 by 8 matrix. `movmatrix` turns them where a product sums over rows, and results come out as chunks
// too. Projections are summed over a block's warps, and left in one part for each strip. Gradients are left in one part
// for each band. Whoever reads them adds the parts up in order, so no atomics are needed.
//
// The tensor cores have time to spare. So the factor and the narrow matrix are each the sum of two 16-bit terms, which
// keeps most of a float32 adapter's precision.
#include "gpu/dropout.cuh"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"
#include "lora/gpu/sweep.cuh"

namespace lightop::lora::gpu {
namespace {

constexpr int kThreads = kStripWarps * kWarpSize, kStages = 4, kTerms = 2;
constexpr int kHalves = 2;  // of a warp's columns, and of a step's rows: a lane has a chunk in each quarter
constexpr int kRingBytes = kStages * kHalves * kHalves * kThreads * 16;
static_assert(kThreads == kStepSums);

constexpr int exchange_bytes(int tiles) { return kStripWarps * tiles * kStepSums * sizeof(float); }
constexpr int narrow_step_bytes(int tiles) { return tiles * kStepSums * kTerms * 2; }

// A pair rounded, and then what that lost.
LIGHTOP_DEVICE uint2 in_two_terms(float first, float second, Dtype dtype) {
  const uint32_t high = pack_pair(first, second, dtype);
  const float2 rounded = unpack_pair(high, dtype);
  return {high, pack_pair(first - rounded.x, second - rounded.y, dtype)};
}

LIGHTOP_DEVICE uint4 transposed(uint4 tile) {
  return {ptx::transpose_matrix(tile.x), ptx::transpose_matrix(tile.z), ptx::transpose_matrix(tile.y),
          ptx::transpose_matrix(tile.w)};
}

// Rounds the band's part of the narrow matrix into shared memory, as left operands. A quad is a lane's four sums of 16
// rows by 8 ranks.
template <Dtype kDtype, int kTiles>
LIGHTOP_DEVICE void stage_narrow(const Sweep& p, int64_t first_step, int steps, bool saves, uint4* staged) {
  constexpr int kStepQuads = kTiles * kStepSums / 4, kInFlight = 4;
  const int octet = threadIdx.x / kWarpSize % (2 * kTiles), rank = 8 * octet + 2 * (lane_id() % 4);
  for (int first = threadIdx.x; first < steps * kStepQuads; first += kInFlight * kThreads) {
    Chunk<4> quads[kInFlight] = {};
    auto for_each_quad = [&](auto body) {
      unrolled<kInFlight>([&](int i) {
        if (first + i * kThreads < steps * kStepQuads) body(quads[i], first + i * kThreads);
      });
    };
    auto for_each_element = [&](auto body) {
      for_each_quad([&](Chunk<4>& quad, int index) {
        unrolled<4>([&](int i) {
          const int64_t row = (first_step + index / kStepQuads) * kStepRows + lane_id() / 4 + 8 * (i / 2);
          if (row >= p.split.rows || rank + i % 2 >= p.split.rank) return;
          body(quad[i], reinterpret_cast<float*>(p.hidden.data + row * p.hidden.row_bytes)[rank + i % 2]);
        });
      });
    };
    if (!p.narrow.parts) for_each_element([](float& own, float& stored) { own = stored; });
    const float* part = p.narrow.data + first_step * kStepQuads * 4;
#pragma unroll 4
    for (int each = 0; each < p.narrow.parts; ++each, part += p.narrow.part_size) {
      for_each_quad([&](Chunk<4>& quad, int index) { add(quad, load_floats<4>(part + 4 * index)); });
    }
    if (p.narrow.parts && saves) for_each_element([](float& own, float& stored) { stored = own; });
    for_each_quad([&](Chunk<4>& quad, int index) {
      const uint2 upper = in_two_terms(quad[0], quad[1], kDtype), lower = in_two_terms(quad[2], quad[3], kDtype);
      staged[index] = {upper.x, lower.x, upper.y, lower.y};
    });
  }
}

// A lane's chunks of a step, by the half of the rows, the half of the columns and the word.
struct Chunks {
  uint32_t words[kHalves][kHalves][4];
};

// A step of the narrow matrix, as left operands.
template <int kTiles>
struct Narrow {
  LIGHTOP_DEVICE Narrow(const uint4* staged, int step) {
    unrolled<kTiles>([&](int tile) {
      const uint4* own = staged + (step * kTiles + tile) * 2 * kWarpSize + lane_id();
      const uint4 first = own[0], second = own[kWarpSize];
      terms[0][tile] = uint4{first.x, first.y, second.x, second.y};
      terms[1][tile] = uint4{first.z, first.w, second.z, second.w};
    });
  }

  uint4 terms[kTerms][kTiles];
};

// A warp's columns of the factor, as right operands: of a projection, or else of an expansion.
template <Dtype kDtype, int kTiles>
class Factor {
 public:
  static constexpr int kOctets = 2 * kTiles;

  LIGHTOP_DEVICE Factor(const Sweep& p, int column) {
    RawChunk<8> raw[kOctets][kHalves] = {};
    unrolled<kOctets * kHalves>([&](int i) {
      const int rank = 8 * (i / kHalves) + lane_id() / 4, at = column + 32 * (i % kHalves);
      if (rank >= p.split.rank || at >= p.split.width) return;
      raw[i / kHalves][i % kHalves] =
          load_some<8>(p.factor.address(rank, at), p.factor.dtype, kAllElements<8>, p.factor.column_stride);
    });
    unrolled<kOctets * kHalves>([&](int i) {
      const Chunk<8> values = unpack(raw[i / kHalves][i % kHalves], p.factor.dtype);
      unrolled<4>([&](int w) {
        const uint2 pair = in_two_terms(values[2 * w], values[2 * w + 1], kDtype);
        words_[0][i / kHalves][i % kHalves][w] = p.target ? ptx::transpose_matrix(pair.x) : pair.x;
        words_[1][i / kHalves][i % kHalves][w] = p.target ? ptx::transpose_matrix(pair.y) : pair.y;
      });
    });
  }

  // Leaves a quad for each octet of ranks.
  LIGHTOP_DEVICE void project(const Chunks& x, float4* quads) const {
    float sums[kTerms][kOctets][4] = {};
    unrolled<kHalves * 2>([&](int i) {
      const int right = i / 2, w = 2 * (i % 2);
      const uint4 rows{x.words[0][right][w], x.words[1][right][w], x.words[0][right][w + 1], x.words[1][right][w + 1]};
      unrolled<kTerms * kOctets>([&](int j) {
        const uint32_t* own = words_[j / kOctets][j % kOctets][right];
        ptx::multiply_add<kDtype>(sums[j / kOctets][j % kOctets], rows, {own[w], own[w + 1]});
      });
    });
    unrolled<kOctets>([&](int octet) {
      const float *high = sums[0][octet], *low = sums[1][octet];
      quads[octet * kWarpSize] = {high[0] + low[0], high[1] + low[1], high[2] + low[2], high[3] + low[3]};
    });
  }

  // Gives word w of a lane's upper chunk and then of its lower one.
  LIGHTOP_DEVICE Chunk<4> expand(const Narrow<kTiles>& narrow, int right, int w) const {
    Chunk<4> sums{};
    unrolled<kTiles>([&](int tile) {
      auto ranks = [&](int term) {
        return uint2{words_[term][2 * tile][right][w], words_[term][2 * tile + 1][right][w]};
      };
      ptx::multiply_add<kDtype>(sums.values, narrow.terms[1][tile], ranks(0));
      ptx::multiply_add<kDtype>(sums.values, narrow.terms[0][tile], ranks(1));
      ptx::multiply_add<kDtype>(sums.values, narrow.terms[0][tile], ranks(0));
    });
    return sums;
  }

 private:
  uint32_t words_[kTerms][kOctets][kHalves][4];
};

// A warp's columns of the factor's gradient.
template <Dtype kDtype, int kTiles>
class Gradient {
 public:
  LIGHTOP_DEVICE void add(const Narrow<kTiles>& narrow, const Chunks& x) {
    uint4 by_rank[kTerms * kTiles];
    unrolled<kTerms * kTiles>([&](int i) { by_rank[i] = transposed(narrow.terms[i / kTiles][i % kTiles]); });
    unrolled<kHalves * 4>([&](int word) {
      const uint2 by_column{ptx::transpose_matrix(x.words[0][word / 4][word % 4]),
                            ptx::transpose_matrix(x.words[1][word / 4][word % 4])};
      unrolled<kTerms * kTiles>(
          [&](int i) { ptx::multiply_add<kDtype>(sums_[word][i % kTiles], by_rank[i], by_column); });
    });
  }

  LIGHTOP_DEVICE void store(float* part, int column) const {
    float4* own = reinterpret_cast<float4*>(part) + int64_t{column / 32} * 4 * kTiles * kWarpSize + lane_id();
    unrolled<kHalves * 4 * kTiles>([&](int i) {
      const float* sums = sums_[i / kTiles][i % kTiles];
      own[i * kWarpSize] = {sums[0], sums[1], sums[2], sums[3]};
    });
  }

 private:
  float sums_[kHalves * 4][kTiles][4] = {};
};

// Where a lane's chunks lie.
struct Walk {
  LIGHTOP_DEVICE explicit Walk(const Split& split)
      : strip(blockIdx.x % split.strips),
        band(blockIdx.x / split.strips),
        column(strip * kStripColumns + threadIdx.x / kWarpSize * kWarpColumns + 8 * (lane_id() % 4)),
        first_step(int64_t{band} * split.band_steps),
        steps(min(int64_t{split.band_steps}, split.steps - first_step)),
        rows_left_(min(int64_t{steps} * kStepRows, split.rows - first_step * kStepRows) - lane_id() / 4),
        columns_left_(split.width - column) {}

  // Calls body(half of the rows, half of the columns, row, column, whether the matrix has that chunk).
  template <class Body>
  LIGHTOP_DEVICE void for_each_chunk(int step, Body body) const {
    unrolled<kHalves * kHalves>([&](int i) {
      const int lower = i / kHalves, right = i % kHalves, row = step * kStepRows + 8 * lower;
      const bool exists = row < rows_left_ && 32 * right < columns_left_;
      body(lower, right, first_step * kStepRows + lane_id() / 4 + row, column + 32 * right, exists);
    });
  }

  int strip, band, column;
  int64_t first_step;
  int steps;

 private:
  int rows_left_, columns_left_;
};

// Multiplies a step's chunks by their masks, and returns a bit for each element that is kept.
template <Dtype kDtype>
LIGHTOP_DEVICE uint32_t drop(const Mask& mask, uint64_t seed, const Walk& walk, int step, Chunks& x) {
  uint32_t kept = 0;
  walk.for_each_chunk(step, [&](int lower, int right, int64_t row, int column, bool) {
    const MaskChunk<8> fields = aligned_mask<8>((mask.first_element(row) + column) / 8, seed);
    unrolled<4>([&](int w) {
      const bool first = fields.keeps(2 * w, mask.dropout), second = fields.keeps(2 * w + 1, mask.dropout);
      const float2 pair = unpack_pair(x.words[lower][right][w], kDtype);
      x.words[lower][right][w] = pack_pair(pair.x * (first ? 1.f : 0.f), pair.y * (second ? 1.f : 0.f), kDtype);
      kept |= (uint32_t{first} | uint32_t{second} << 1) << (16 * lower + 8 * right + 2 * w);
    });
  });
  return kept;
}

// Adds up the warps' projections of a step.
template <int kTiles>
LIGHTOP_DEVICE void store_projection(const float* exchange, float* target) {
  __syncthreads();
  unrolled<kTiles>([&](int tile) {
    float total = 0;
    unrolled<kStripWarps>([&](int warp) { total += exchange[(warp * kTiles + tile) * kStepSums + threadIdx.x]; });
    target[tile * kStepSums + threadIdx.x] = total;
  });
  __syncthreads();
}

template <Dtype kDtype, int kTiles, bool kSumsRows>
__global__ void __launch_bounds__(kThreads, kTiles == 1 && !kSumsRows ? 2 : 1)
    sweep_rows(const __grid_constant__ Sweep p) {
  const Walk walk(p.split);
  char* memory = ptx::dynamic_shared_memory();
  const uint32_t ring = pinned_address(memory) + 16 * threadIdx.x;
  float* exchange = reinterpret_cast<float*>(memory + kRingBytes);
  uint4* staged = reinterpret_cast<uint4*>(memory + kRingBytes + (p.projection.parts ? exchange_bytes(kTiles) : 0));

  auto slot = [&](int step, int lower, int right) {
    return ring + ((step % kStages * kHalves + lower) * kHalves + right) * kThreads * 16;
  };
  auto fetch = [&](int step) {
    if (p.source && step < walk.steps) {
      walk.for_each_chunk(step, [&](int lower, int right, int64_t row, int column, bool exists) {
        const char* source = p.source.data + (exists ? row * p.source.row_bytes + 2 * column : 0);
        ptx::copy_async<16>(slot(step, lower, right), source, 16 * exists);
      });
    }
    ptx::end_copy_batch();
  };
  unrolled<kStages>(fetch);

  const uint64_t seed = p.mask.dropout.seed();
  const Factor<kDtype, kTiles> factor(p, walk.column);
  if (kSumsRows || p.target) {
    stage_narrow<kDtype, kTiles>(p, walk.first_step, walk.steps, walk.strip == 0 && bool(p.hidden), staged);
  }
  __syncthreads();

  Gradient<kDtype, kTiles> gradient;
#pragma unroll 1
  for (int step = 0; step < walk.steps; ++step) {
    ptx::await_copy_batches<kStages - 1>();
    Chunks x{};
    if (p.source) {
      walk.for_each_chunk(step, [&](int lower, int right, int64_t, int, bool) {
        load_words<4>(shared_at<char>(slot(step, lower, right)), x.words[lower][right]);
      });
    }
    const uint32_t kept = p.mask ? drop<kDtype>(p.mask, seed, walk, step, x) : ~0u;
    if constexpr (kSumsRows) gradient.add(Narrow<kTiles>(staged, step), x);

    if (p.target) {
      const Narrow<kTiles> narrow(staged, step);
      unrolled<kHalves * 4>([&](int word) {
        const int right = word / 4, w = word % 4;
        Chunk<4> sums = factor.expand(narrow, right, w);
        unrolled<kHalves>([&](int lower) {
          const float2 addend = unpack_pair(!kSumsRows && p.adds ? x.words[lower][right][w] : 0, kDtype);
          auto scale = [&](int i) { return kept >> (16 * lower + 2 * word + i) & 1 ? p.scale : 0.f; };
          x.words[lower][right][w] =
              pack_pair(sums[2 * lower] * scale(0) + addend.x, sums[2 * lower + 1] * scale(1) + addend.y, kDtype);
        });
      });
      walk.for_each_chunk(step, [&](int lower, int right, int64_t row, int column, bool exists) {
        if (exists) store_words<4>(p.target.data + row * p.target.row_bytes + 2 * column, x.words[lower][right]);
      });
    } else if (p.projection.parts) {
      factor.project(x, reinterpret_cast<float4*>(exchange + threadIdx.x / kWarpSize * kTiles * kStepSums) + lane_id());
    }
    fetch(step + kStages);
    if (p.projection.parts) {
      const int64_t offset = walk.strip * p.projection.part_size + (walk.first_step + step) * kTiles * kStepSums;
      store_projection<kTiles>(exchange, p.projection.data + offset);
    }
  }
  if constexpr (kSumsRows) gradient.store(p.gradient.data + walk.band * p.gradient.part_size, walk.column);
}

struct FactorGradients {
  FactorGradient each[2];
  int first_blocks, rank, tiles;
  float scale;
};

// A block takes one matrix of 16 ranks by 8 columns, and its warps share out the parts.
__global__ void __launch_bounds__(kThreads) add_gradient_parts(const __grid_constant__ FactorGradients p) {
  __shared__ float4 exchange[kStripWarps][kWarpSize];
  const bool is_second = static_cast<int>(blockIdx.x) >= p.first_blocks;
  const FactorGradient& gradient = p.each[is_second];
  const int matrix = blockIdx.x - (is_second ? p.first_blocks : 0), warp = threadIdx.x / kWarpSize;
  const float* own = gradient.sums.data + (int64_t{matrix} * kWarpSize + lane_id()) * 4;
  Chunk<4> sums{};
#pragma unroll 8
  for (int64_t part = warp; part < gradient.sums.parts; part += kStripWarps) {
    add(sums, load_floats<4>(own + part * gradient.sums.part_size));
  }
  exchange[warp][lane_id()] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (threadIdx.x >= 4 * kWarpSize) return;

  float total = 0;
  unrolled<kStripWarps>([&](int each) { total += reinterpret_cast<const float*>(exchange[each])[threadIdx.x]; });
  const int lane = threadIdx.x / 4, i = threadIdx.x % 4, word = matrix / p.tiles;
  const int rank = matrix % p.tiles * kTileRanks + lane / 4 + 8 * (i / 2);
  const int column = word / 4 * 32 + 8 * (lane % 4) + 2 * (word % 4) + i % 2;
  if (rank >= p.rank || column >= gradient.width) return;
  const Strided& result = gradient.result;
  store_whole(result.address(rank, column), result.dtype, pack(Chunk<1>{total * p.scale}, result.dtype));
}

}  // namespace

Split split_sweep(int64_t rows, int width, int rank, bool sums_rows, const Launch& launch) {
  const DeviceInfo& device = device_of(launch);
  const int tiles = ceil_div(rank, kTileRanks), strips = ceil_div(width, kStripColumns);
  // Each block leaves a gradient's part, so where there is one, a multiprocessor gets a single block.
  const bool shares = !sums_rows && tiles == 1 && device.shared_bytes_for(2) >= kRingBytes + 4 * exchange_bytes(1);
  const int at_once = device.multiprocessors * (shares ? 2 : 1);
  const int spare_bytes = device.shared_bytes_for(shares ? 2 : 1) - kRingBytes - exchange_bytes(tiles);
  const int64_t steps = ceil_div(rows, kStepRows),
                fewest_bands = ceil_div(steps, spare_bytes / narrow_step_bytes(tiles));
  const int64_t bands = round_up(fewest_bands * strips, at_once) / strips;  // whole waves, as nearly as can be
  const int band_steps = ceil_div(steps, bands);
  return {rows, steps, width, rank, tiles, strips, ceil_div(steps, band_steps), band_steps};
}

void enqueue_sweep(const Sweep& sweep, const Launch& launch) {
  const Split& split = sweep.split;
  const int narrow_bytes = sweep.gradient.parts || sweep.target ? split.band_steps * narrow_step_bytes(split.tiles) : 0;
  const int bytes = kRingBytes + (sweep.projection.parts ? exchange_bytes(split.tiles) : 0) + narrow_bytes;
  const Grid grid{dim3(split.bands * split.strips), kThreads, bytes};
  with_constant<LIGHTOP_FLOAT16, LIGHTOP_BFLOAT16>(sweep.dtype, [&](auto dtype) {
    with_constant<1, kMostFastRank / kTileRanks>(split.tiles, [&](auto tiles) {
      constexpr Dtype kDtype = decltype(dtype)::value;
      constexpr int kTiles = decltype(tiles)::value;
      sweep.gradient.parts ? enqueue<sweep_rows<kDtype, kTiles, true>>(grid, launch, sweep)
                           : enqueue<sweep_rows<kDtype, kTiles, false>>(grid, launch, sweep);
    });
  });
}

void enqueue_factor_gradients(const FactorGradient& a, const FactorGradient& b, int rank, float scale,
                              const Launch& launch) {
  const int tiles = ceil_div(rank, kTileRanks);
  auto blocks = [&](const FactorGradient& each) { return each.result ? ceil_div(each.width, 32) * 4 * tiles : 0; };
  if (blocks(a) + blocks(b) == 0) return;
  enqueue<add_gradient_parts>({dim3(blocks(a) + blocks(b)), kThreads}, launch,
                              FactorGradients{{a, b}, blocks(a), rank, tiles, scale});
}

}  // namespace lightop::lora::gpu
