// A sweep over one of LoRA's wide matrices, which does all the products that it takes part in at the speed of memory.
//
// A warp owns 64 columns, whose part of the factor and of its gradient stay in registers, and walks down a band of
// rows. Each lane copies its own 16-byte chunks through a ring in shared memory. A product does not care in which order
// its terms come, so those chunks serve as MMA fragments as they are: word w of lane (g, c) counts as columns 2c and 2c
// + 1 of the w-th 8 by 8 matrix. `movmatrix` turns them where a product sums over rows, and results come out as chunks
// too. Projections are summed over a block's warps, and left in one part for each strip. Gradients are left in one part
// for each band. Whoever reads them adds the parts up in order, so no atomics are needed.
//
// To keep most of a float32 adapter's precision, the factor and the narrow matrix can each be the sum of two 16-bit
// terms.
#include "gpu/dropout.cuh"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"
#include "lora/gpu/sweep.cuh"

namespace lightop::lora::gpu {
namespace {

constexpr int kThreads = kStripWarps * kWarpSize, kStages = 3, kTerms = 2;
constexpr int kHalves = 2;  // of a warp's columns, and of a step's rows: a lane has a chunk in each quarter
constexpr int kStageBytes = kHalves * kHalves * kThreads * 16, kRingBytes = kStages * kStageBytes;
// The warps meet to add up their projections once they have this many tiles of them each.
constexpr int kExchangedTiles = kThreads * 4 / kStepSums;
constexpr int kExchangeBytes = kStripWarps * kExchangedTiles * kStepSums * sizeof(float);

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
    const float* own = p.narrow.data + (first_step * kStepQuads + first) * 4;
#pragma unroll 1
    for (int part = 0; part < p.narrow.parts; part += kInFlight) {
      Chunk<4> addends[kInFlight][kInFlight] = {};
      unrolled<kInFlight>([&](int each) {
        unrolled<kInFlight>([&](int i) {
          if (part + each >= p.narrow.parts || first + i * kThreads >= steps * kStepQuads) return;
          addends[each][i] = load_floats<4>(own + i * kThreads * 4);
        });
        own += p.narrow.part_size;
      });
      unrolled<kInFlight * kInFlight>([&](int i) { add(quads[i % kInFlight], addends[i / kInFlight][i % kInFlight]); });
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

// A lane's elements of the factor, on their way from memory.
template <int kTiles>
struct RawFactor {
  LIGHTOP_DEVICE RawFactor(const Sweep& p, int column) {
    const Strided& factor = p.factor;
    auto load_all = [&](auto load) {
      unrolled<2 * kTiles * kHalves>([&](int i) {
        const int rank = 8 * (i / kHalves) + lane_id() / 4, at = column + 32 * (i % kHalves);
        if (rank < p.split.rank && at < p.split.width)
          chunks[i / kHalves][i % kHalves] = load(factor.address(rank, at));
      });
    };
    if (factor.column_stride == 1 && factor.row_stride % 8 == 0 && is_aligned(factor.data, 16)) {
      load_all([&](const char* address) { return load_whole<8>(address, factor.dtype); });
    } else {
      load_all([&](const char* address) {
        return load_each<8>(address, factor.dtype, kAllElements<8>, factor.column_stride);
      });
    }
  }

  RawChunk<8> chunks[2 * kTiles][kHalves] = {};
};

// A warp's columns of the factor, as right operands: of an expansion, or else of a projection.
template <Dtype kDtype, int kTiles, bool kExpands>
class Factor {
 public:
  static constexpr int kOctets = 2 * kTiles;

  LIGHTOP_DEVICE Factor(const RawFactor<kTiles>& raw, Dtype dtype) {
    unrolled<kOctets * kHalves>([&](int i) {
      const Chunk<8> values = unpack(raw.chunks[i / kHalves][i % kHalves], dtype);
      unrolled<4>([&](int w) {
        const uint2 pair = in_two_terms(values[2 * w], values[2 * w + 1], kDtype);
        words_[0][i / kHalves][i % kHalves][w] = kExpands ? ptx::transpose_matrix(pair.x) : pair.x;
        words_[1][i / kHalves][i % kHalves][w] = kExpands ? ptx::transpose_matrix(pair.y) : pair.y;
      });
    });
  }

  // Leaves a quad for each octet of ranks.
  LIGHTOP_DEVICE void project(const Chunks& x, bool has_two_terms, float4* quads) const {
    float sums[kOctets][4] = {};
    auto add_term = [&](int term) {
      unrolled<kHalves * 2>([&](int i) {
        const int right = i / 2, w = 2 * (i % 2);
        const uint4 rows{x.words[0][right][w], x.words[1][right][w], x.words[0][right][w + 1],
                         x.words[1][right][w + 1]};
        unrolled<kOctets>([&](int octet) {
          ptx::multiply_add<kDtype>(sums[octet], rows,
                                    {words_[term][octet][right][w], words_[term][octet][right][w + 1]});
        });
      });
    };
    add_term(0);
    if (has_two_terms) add_term(1);
    unrolled<kOctets>([&](int octet) {
      quads[octet * kWarpSize] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
    });
  }

  // Adds to each word of a lane's upper chunks, and of its lower ones.
  LIGHTOP_DEVICE void expand(const Narrow<kTiles>& narrow, bool has_two_terms, float (&sums)[kHalves * 4][4]) const {
    auto add_term = [&](int narrow_term, int term) {
      unrolled<kTiles * kHalves * 4>([&](int i) {
        const int tile = i / (kHalves * 4), right = i / 4 % kHalves, w = i % 4;
        const uint2 ranks{words_[term][2 * tile][right][w], words_[term][2 * tile + 1][right][w]};
        ptx::multiply_add<kDtype>(sums[4 * right + w], narrow.terms[narrow_term][tile], ranks);
      });
    };
    add_term(0, 0);
    if (has_two_terms) add_term(1, 0), add_term(0, 1);
  }

 private:
  uint32_t words_[kTerms][kOctets][kHalves][4];
};

// A warp's columns of the factor's gradient.
template <Dtype kDtype, int kTiles>
class Gradient {
 public:
  LIGHTOP_DEVICE void add(const Narrow<kTiles>& narrow, bool has_two_terms, const Chunks& x) {
    uint2 by_column[kHalves * 4];
    unrolled<kHalves * 4>([&](int word) {
      by_column[word] = uint2{ptx::transpose_matrix(x.words[0][word / 4][word % 4]),
                              ptx::transpose_matrix(x.words[1][word / 4][word % 4])};
    });
    auto add_term = [&](int term) {
      unrolled<kTiles>([&](int tile) {
        const uint4 by_rank = transposed(narrow.terms[term][tile]);
        unrolled<kHalves * 4>(
            [&](int word) { ptx::multiply_add<kDtype>(sums_[word][tile], by_rank, by_column[word]); });
      });
    };
    add_term(0);
    if (has_two_terms) add_term(1);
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
        steps(min(int64_t{split.band_steps}, split.steps - first_step)) {
    const int rows = min(int64_t{steps} * kStepRows, split.rows - first_step * kStepRows) - lane_id() / 4;
    unrolled<kHalves>([&](int right) { rows_[right] = column + 32 * right < split.width ? rows : 0; });
  }

  LIGHTOP_DEVICE int64_t row(int step) const { return (first_step + step) * kStepRows + lane_id() / 4; }
  LIGHTOP_DEVICE char* start(const Matrix& matrix) const {
    return matrix.data + row(0) * matrix.row_bytes + 2 * column;
  }

  // Calls body(half of the rows, half of the columns, address, whether the matrix has that chunk), and moves `at` on.
  template <class Body>
  LIGHTOP_DEVICE void for_each_chunk(int step, const Matrix& matrix, char*& at, Body body) const {
    unrolled<kHalves>([&](int lower) {
      unrolled<kHalves>(
          [&](int right) { body(lower, right, at + 64 * right, step * kStepRows + 8 * lower < rows_[right]); });
      at += 8 * matrix.row_bytes;
    });
  }

  int strip, band, column;
  int64_t first_step;
  int steps;

 private:
  int rows_[kHalves];  // below the lane's first, in each half of the columns
};

static __device__ __noinline__ int64_t first_element_out_of_line(const RowIndexer& indexer, int64_t row) {
  return indexer(row);
}

// A step's mask, as a pair of 16-bit ones and zeros for each word.
template <Dtype kDtype>
LIGHTOP_DEVICE Chunks multipliers_of(const Mask& mask, uint64_t seed, const Walk& walk, int step) {
  constexpr uint32_t kOne = kDtype == LIGHTOP_BFLOAT16 ? 0x3F80 : 0x3C00;
  Chunks multipliers;
  unrolled<kHalves>([&](int lower) {
    const int64_t row = walk.row(step) + 8 * lower;
    const uint64_t first = mask.first_element.outermost() == 0 ? mask.first_of_all + row * mask.first_element.stride(0)
                                                               : first_element_out_of_line(mask.first_element, row);
    unrolled<kHalves>([&](int right) {
      const MaskChunk<8> fields = aligned_mask<8>((first + walk.column) / 8 + 4 * right, seed);
      unrolled<4>([&](int w) {
        const uint32_t low = fields.keeps(2 * w, mask.dropout) ? kOne : 0;
        multipliers.words[lower][right][w] = fields.keeps(2 * w + 1, mask.dropout) ? low | kOne << 16 : low;
      });
    });
  });
  return multipliers;
}

template <Dtype kDtype>
LIGHTOP_DEVICE void multiply(Chunks& x, const Chunks& factors) {
  using Pair = std::conditional_t<kDtype == LIGHTOP_BFLOAT16, __nv_bfloat162, __half2>;
  unrolled<kHalves * kHalves * 4>([&](int i) {
    uint32_t& word = x.words[i / 8][i / 4 % 2][i % 4];
    const Pair product = __hmul2(reinterpret_cast<const Pair&>(word),
                                 reinterpret_cast<const Pair&>(factors.words[i / 8][i / 4 % 2][i % 4]));
    word = reinterpret_cast<const uint32_t&>(product);
  });
}

// Adds up the warps' projections, which are `quads` each.
LIGHTOP_DEVICE void store_projections(const float4* exchange, int quads, float* target) {
  __syncthreads();
  if (static_cast<int>(threadIdx.x) < quads) {
    Chunk<4> total{};
    unrolled<kStripWarps>([&](int warp) {
      add(total, load_floats<4>(reinterpret_cast<const float*>(exchange + warp * kThreads + threadIdx.x)));
    });
    reinterpret_cast<float4*>(target)[threadIdx.x] = {total[0], total[1], total[2], total[3]};
  }
  __syncthreads();
}

// Forward projects and then expands. Backward does the same, and sums the rows each time.
template <Dtype kDtype, int kTiles, bool kExpands, bool kSumsRows>
__global__ void __launch_bounds__(kThreads, kTiles > 1 || kSumsRows ? 1 : 2)
    sweep_rows(const __grid_constant__ Sweep p) {
  constexpr int kStepQuads = kTiles * kStepSums / 4, kExchangedSteps = kExchangedTiles / kTiles;
  const Walk walk(p.split);
  char* memory = ptx::dynamic_shared_memory();
  const uint32_t ring = pinned_address(memory) + 16 * threadIdx.x;
  float4* exchange = reinterpret_cast<float4*>(memory + kRingBytes);
  uint4* staged = reinterpret_cast<uint4*>(memory + kRingBytes + (kExpands ? 0 : kExchangeBytes));

  char *source = walk.start(p.source), *target = walk.start(p.target);
  auto slot = [](uint32_t stage, int lower, int right) { return stage + (lower * kHalves + right) * kThreads * 16; };
  auto fetch = [&](int step, uint32_t stage) {
    if (p.source && step < walk.steps) {
      walk.for_each_chunk(step, p.source, source, [&](int lower, int right, const char* address, bool exists) {
        ptx::copy_async<16>(slot(stage, lower, right), address, 16 * exists);
      });
    }
    ptx::end_copy_batch();
  };
  unrolled<kStages>([&](int step) { fetch(step, ring + step * kStageBytes); });
  const RawFactor<kTiles> raw_factor(p, walk.column);
  const uint64_t seed = p.mask.dropout.seed();
  if (kExpands || kSumsRows) {
    stage_narrow<kDtype, kTiles>(p, walk.first_step, walk.steps, walk.strip == 0 && bool(p.hidden), staged);
    __syncthreads();
  }
  const Factor<kDtype, kTiles, kExpands> factor(raw_factor, p.factor.dtype);

  Gradient<kDtype, kTiles> gradient;
  uint32_t stage = ring;
#pragma unroll 1
  for (int step = 0; step < walk.steps; ++step) {
    Chunks multipliers{};
    if (p.mask) multipliers = multipliers_of<kDtype>(p.mask, seed, walk, step);
    ptx::await_copy_batches<kStages - 1>();
    Chunks x{};
    if (!kExpands || kSumsRows || p.adds) {
      unrolled<kHalves * kHalves>(
          [&](int i) { load_words<4>(shared_at<char>(slot(stage, i / 2, i % 2)), x.words[i / 2][i % 2]); });
    }
    if (p.mask) multiply<kDtype>(x, multipliers);
    if constexpr (kSumsRows) gradient.add(Narrow<kTiles>(staged, step), p.has_two_terms, x);

    if constexpr (kExpands) {
      if (p.target) {
        float sums[kHalves * 4][4] = {};
        factor.expand(Narrow<kTiles>(staged, step), p.has_two_terms, sums);
        unrolled<kHalves * kHalves * 4>([&](int i) {
          const int lower = i / 8, word = i % 8;
          uint32_t& own = x.words[lower][word / 4][word % 4];
          const float2 addend = unpack_pair(kSumsRows ? 0 : own, kDtype);
          own = pack_pair(sums[word][2 * lower] * p.scale + addend.x, sums[word][2 * lower + 1] * p.scale + addend.y,
                          kDtype);
        });
        if (p.mask) multiply<kDtype>(x, multipliers);
        walk.for_each_chunk(step, p.target, target, [&](int lower, int right, char* address, bool exists) {
          if (exists) store_words<4>(address, x.words[lower][right]);
        });
      }
    } else {
      const int place = threadIdx.x / kWarpSize * kThreads + step % kExchangedSteps * kStepQuads + lane_id();
      factor.project(x, p.has_two_terms, exchange + place);
    }
    fetch(step + kStages, stage);
    stage = stage == ring + kRingBytes - kStageBytes ? ring : stage + kStageBytes;

    const int exchanged = step % kExchangedSteps + 1;
    if (!kExpands && (exchanged == kExchangedSteps || step + 1 == walk.steps)) {
      float* part = p.projection.data + walk.strip * p.projection.part_size;
      store_projections(exchange, exchanged * kStepQuads,
                        part + (walk.first_step + step + 1 - exchanged) * kStepQuads * 4);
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
  const bool fits_twice = device.shared_bytes_for(2) >= kRingBytes + kExchangeBytes + 16 * narrow_step_bytes(1);
  const int blocks = tiles > 1 || sums_rows || !fits_twice ? 1 : 2;
  const int at_once = device.multiprocessors * blocks;
  const int spare_bytes = device.shared_bytes_for(blocks) - kRingBytes - kExchangeBytes;
  const int64_t steps = ceil_div(rows, kStepRows),
                fewest_bands = ceil_div(steps, spare_bytes / narrow_step_bytes(tiles));
  const int64_t bands = round_up(fewest_bands * strips, at_once) / strips;  // whole waves, as nearly as can be
  const int band_steps = ceil_div(steps, bands);
  return {rows, steps, width, rank, tiles, strips, ceil_div(steps, band_steps), band_steps};
}

void enqueue_sweep(const Sweep& sweep, const Launch& launch) {
  const Split& split = sweep.split;
  const bool sums_rows = sweep.gradient.parts > 0, expands = sweep.target || (sums_rows && !sweep.projection.parts);
  const int narrow_bytes = sums_rows || expands ? split.band_steps * narrow_step_bytes(split.tiles) : 0;
  const Grid grid{dim3(split.bands * split.strips), kThreads,
                  kRingBytes + (expands ? 0 : kExchangeBytes) + narrow_bytes};
  with_constant<LIGHTOP_FLOAT16, LIGHTOP_BFLOAT16>(sweep.dtype, [&](auto dtype) {
    with_constant<1, kMostFastRank / kTileRanks>(split.tiles, [&](auto tiles) {
      with_constant<0, 1, 2, 3>(2 * expands + sums_rows, [&](auto jobs) {
        constexpr int kJobs = decltype(jobs)::value;
        enqueue<sweep_rows<decltype(dtype)::value, decltype(tiles)::value, kJobs / 2, kJobs % 2>>(grid, launch, sweep);
      });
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
