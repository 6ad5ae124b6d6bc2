// The product for many rows, where the time goes on multiplying.
//
// A block takes a tile of 64 rows by 128 channels. It expands both operands into a stage in shared memory, so that each
// value is expanded once for the whole tile. A thread has the sums of 4 rows by 8 channels, and reads 16 bytes of each
// line for every 128 multiply-adds of words. Two blocks fit on a compute unit, and one multiplies while the other
// loads.
#include "quant_gemm/hip/lines.cuh"
#include "quant_gemm/hip/tactics.h"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kThreads = kStagedRows * kQuarters, kLoadedChannels = kTileChannels / kStagedRows;
// Neighbouring threads have neighbouring channels, and a wavefront has consecutive rows.
constexpr int kOwnRows = 4, kOwnChannels = 8, kThreadsAcross = kTileChannels / kOwnChannels;
static_assert(kThreads / kThreadsAcross * kOwnRows == kStagedRows);

// A stage has as many parts of a step as fill kWords: all of them as int8, and one or two as float32.
struct alignas(16) StagedLine {
  static constexpr int kWords = 32;
  uint32_t words[kWords + 4];  // the padding moves each line on to other banks
};

struct Memory {
  StagedLine rows[kStagedRows], channels[kTileChannels];
  float scales[kParts][kTileChannels];
};

template <Form kForm>
class StagedTile {
 public:
  LIGHTOP_DEVICE StagedTile(const Product& p, const Tile& tile, Memory& memory) : p_(p), tile_(tile), memory_(memory) {}

  // The whole block calls it.
  LIGHTOP_DEVICE void add_step(int step) {
    const int line = threadIdx.x / kQuarters, quarter = threadIdx.x % kQuarters;
    const RowQuarter<kForm> row(p_, row_line(p_, tile_, line), step, quarter);
    WeightQuarter<kForm> weights[kLoadedChannels];
    float scales[kLoadedChannels];  // a line's four threads fetch that of a part each
    unrolled<kLoadedChannels>([&](int i) {
      const Channel<kForm> channel(p_, tile_, i * kStagedRows + line);
      weights[i] = {p_, channel, step, quarter}, scales[i] = channel.group_scale(p_, step, quarter);
    });
    unrolled<kParts / kStageParts>([&](int stage) {
      __syncthreads();  // for the readers of the stage before
      unrolled<kStageParts>([&](int own) {
        const int part = stage * kStageParts + own, at = (own * kQuarters + quarter) * kWords;
        store(memory_.rows[line], at, row[part]);
        unrolled<kLoadedChannels>(
            [&](int i) { store(memory_.channels[i * kStagedRows + line], at, weights[i][part]); });
      });
      if (scales_groups(kForm) && stage == 0) {
        unrolled<kLoadedChannels>([&](int i) { memory_.scales[quarter][i * kStagedRows + line] = scales[i]; });
      }
      __syncthreads();
      if (own_row(0) >= tile_.rows) return;  // which spares whole wavefronts in an expert's last band
#pragma unroll 1
      for (int own = 0; own < kStageParts; ++own) add_part(stage * kStageParts + own, own * kQuarters * kWords);
    });
  }

  LIGHTOP_DEVICE void store_results() const {
    for_each_sum([&](int r, int c) {
      finish<kForm>(p_, tile_, own_row(r), own_channel(c), sums_exactly(kForm) ? as_float(sums_[r][c]) : totals_[r][c]);
    });
  }

 private:
  static constexpr int kWords = kPartWords<kForm>, kStageParts = StagedLine::kWords / (kQuarters * kWords);

  LIGHTOP_DEVICE static int own_row(int r) { return threadIdx.x / kThreadsAcross * kOwnRows + r; }
  LIGHTOP_DEVICE static int own_channel(int c) { return c * kThreadsAcross + threadIdx.x % kThreadsAcross; }

  template <class Body>
  LIGHTOP_DEVICE static void for_each_sum(Body body) {
    unrolled<kOwnRows * kOwnChannels>([&](int i) { body(i % kOwnRows, i / kOwnRows); });
  }

  LIGHTOP_DEVICE static void store(StagedLine& line, int at, const Part<kForm>& part) {
    store_words<kWords>(reinterpret_cast<char*>(line.words + at), part.words);
  }
  LIGHTOP_DEVICE static RawChunk<4> load(const StagedLine& line, int at) {
    return load_whole<4>(reinterpret_cast<const char*>(line.words + at), LIGHTOP_FLOAT32);
  }

  LIGHTOP_DEVICE void add_part(int part, int first) {
#pragma unroll 1
    for (int at = first; at < first + kQuarters * kWords; at += 4) {
      RawChunk<4> rows[kOwnRows];
      unrolled<kOwnRows>([&](int r) { rows[r] = load(memory_.rows[own_row(r)], at); });
      unrolled<kOwnChannels>([&](int c) {
        const RawChunk<4> weights = load(memory_.channels[own_channel(c)], at);
        unrolled<4 * kOwnRows>([&](int i) {
          multiply_add(sums_[i % kOwnRows][c], weights.words[i / kOwnRows], rows[i % kOwnRows].words[i / kOwnRows]);
        });
      });
    }
    if (sums_exactly(kForm) || !ends_group<kForm>(p_, part)) return;
    for_each_sum([&](int r, int c) {
      totals_[r][c] += as_float(sums_[r][c]) * (scales_groups(kForm) ? memory_.scales[part][own_channel(c)] : 1);
      sums_[r][c] = 0;
    });
  }

  const Product& p_;
  const Tile& tile_;
  Memory& memory_;
  Sum<kForm> sums_[kOwnRows][kOwnChannels] = {};
  float totals_[kOwnRows][kOwnChannels] = {};
};

template <Form kForm>
__global__ void __launch_bounds__(kThreads, 2) multiply_staged(const __grid_constant__ Product p, int64_t tasks) {
  __shared__ Memory memory;
  for_each_block_task(tasks, [&](int64_t task) {
    const Panel panel = p.panel_of(task, kStagedRows);
    if (panel.rows == 0) return;
    const Tile tile = p.tile_of(panel, task, kStagedRows);
    StagedTile<kForm> sums(p, tile, memory);
#pragma unroll 1
    for (int step = 0; step < p.steps / p.terms; ++step) sums.add_step(step);
    sums.store_results();
  });
}

}  // namespace

void enqueue_staged_tiles(const Product& p, const Launch& launch) {
  const int64_t tasks = int64_t{p.bands} * p.columns();
  with_form(p.form, [&](auto form) {
    enqueue<multiply_staged<decltype(form)::value>>(task_grid(tasks, kThreads), launch, p, tasks);
  });
}

}  // namespace lightop::quant_gemm::gpu
