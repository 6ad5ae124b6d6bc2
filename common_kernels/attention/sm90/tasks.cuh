// A task, as its index in the schedule decides it, and the steps that it takes.
#pragma once

#include "attention/sm90/job.h"
#include "gpu/chunk.cuh"

namespace lightop::attention::hopper {

using namespace lightop::gpu;

// The scores as a pass sees them: on the key side, the band's queries are keys and its keys are queries.
struct alignas(16) Task {
  Band band;
  char* results[2];             // where the first row goes
  int sample, head, heads;      // of the rows
  int row;                      // the first, within the sample
  int row_token, column_token;  // where the sample begins
  int part;
  float filler;  // NaN if the sample's length is invalid
};

struct alignas(16) Step {
  enum Flag {
    kBegins = 1,  // its task
    kEnds = 2,
    kCrossesStart = 4,  // of the band
    kCrossesEnd = 8,
    kCrossesMask = 16,
    kIsEmpty = 32,  // the one step of a task that sees nothing, which has no tiles
    kStops = 64,    // the kernel, and has none either
  };
  static constexpr int kHidesSome = kCrossesStart | kCrossesEnd | kCrossesMask;
  static constexpr int kHasNoTiles = kIsEmpty | kStops;

  LIGHTOP_DEVICE bool has(int any_flags) const { return flags & any_flags; }

  int flags, task_slot;
  int column;  // the first, within the sample
  int head;    // of the queries
  // Of the tile's first score: its place in the relative table, and in dropout's mask.
  int64_t diagonal;
  uint64_t mask_index;
};

// The head and the row, within its sample, of a row of the task's tile.
template <class T>
struct RowPlace {
  LIGHTOP_DEVICE RowPlace(const Job& job, const Task& task, int tile_row) {
    packed = T::kPass == Pass::kForward ? tile_row >> job.schedule.row_bits : 0;
    down = tile_row - (packed << job.schedule.row_bits);
    head = task.head + min(static_cast<int>(packed), task.heads - 1), row = task.row + down;
    exists = static_cast<int>(packed) < task.heads && row < task.band.queries;
  }

  LIGHTOP_DEVICE char* in_result(const Job& job, const Task& task, int index) const {
    const HeadRows& rows = job.results[index].rows;
    return task.results[index] + packed * rows.head_bytes + down * rows.row_bytes;
  }

  uint32_t packed, down;  // from the tile's first head and row
  int head, row;
  bool exists;
};

LIGHTOP_DEVICE int divide(int& number, const ShortDivisor& divisor) {
  const int quotient = divisor.quotient(number);
  number -= quotient * divisor.value;
  return quotient;
}

// Returns the sample that has a tile of the packed rows, and makes `tile` count from that sample's first.
template <bool kIsKeySide>
LIGHTOP_DEVICE int find_packed_sample(const Job& job, int& tile) {
  auto first_tile = [&](int sample) {
    const Span& span = job.plan.spans[sample];
    return static_cast<int>(job.schedule.rows_per_head.quotient(kIsKeySide ? span.first_key : span.first_query)) +
           sample;
  };
  int low = 0;
  for (int high = job.plan.batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_tile(middle) <= tile ? low : high) = middle;
  }
  tile -= first_tile(low);
  return low;
}

// False if the tile lies between packed samples.
template <class T>
LIGHTOP_DEVICE bool describe_task(const Job& job, int index, Task& task) {
  constexpr bool kIsKeySide = T::kIsKeySide;
  const Schedule& schedule = job.schedule;
  const AttentionPlan& plan = job.plan;
  task.part = index;
  int place = divide(task.part, schedule.parts);
  const int section = min(schedule.section_tiles.quotient(place), schedule.last_section);
  place -= section * schedule.section_tiles.value;
  const int rank =
      divide(place, section < schedule.last_section ? schedule.section_series : schedule.last_section_series);
  int minor = section * schedule.section_series.value + place;
  const int major = divide(minor, schedule.minor);
  int series = schedule.is_head_major ? major : minor;
  int tile = kIsKeySide ? rank : schedule.tiles - 1 - rank;  // a causal query sees more the later it is
  task.sample = plan.is_varlen() ? find_packed_sample<kIsKeySide>(job, tile) : schedule.is_head_major ? minor : major;
  task.row = tile * schedule.rows_per_head.value;

  const Span span = plan.span(task.sample);
  const Band band = plan.band(span);
  task.band = band, task.filler = span.filler();
  if constexpr (kIsKeySide) {
    task.band.queries = band.keys, task.band.keys = band.queries;
    task.band.lowest = -band.highest, task.band.highest = -band.lowest;
    task.row_token = span.first_key, task.column_token = span.first_query;
    task.head = series, task.heads = 1;
  } else {
    task.row_token = span.first_query, task.column_token = span.first_key;
    const int kv_head = divide(series, schedule.series_per_group), in_group = series * schedule.heads_per_tile;
    task.head = kv_head * schedule.group.value + in_group;
    task.heads = min(schedule.heads_per_tile, static_cast<int>(schedule.group.value) - in_group);
  }
  if (plan.is_varlen() && (tile < 0 || task.row >= task.band.queries)) return false;
  if constexpr (T::kWarpgroups == 3) {
    // The tile that is short is the first, which under a causal mask has the fewest steps.
    const int end = task.row + T::kRows - (round_up(band.queries, T::kRows) - round_up(band.queries, kPanel));
    task.row = max(end - T::kRows, 0), task.band.queries = min(end, band.queries);
  }
  unrolled<2>([&](int i) {
    const Result& result = job.results[i];
    task.results[i] =
        result.rows.address(task.sample, task.head, task.row_token + task.row) + task.part * result.part_bytes;
  });
  return true;
}

// The tiles of columns in which a task sees anything, from the last to the first. All blocks of a causal key side then
// begin at the same queries, and stay together in L2.
template <class T>
class ColumnTiles {
  static constexpr int kPatches = T::kColumns / kPanel, kTilesPerWord = PackedMask::kPatchesPerWord / kPatches;
  static constexpr uint64_t kEveryPatch = 0x0101010101010101;

 public:
  LIGHTOP_DEVICE ColumnTiles(const Job& job, const Task& task) : job_(job), task_(task) {
    const Band& band = task.band;
    const int last_row = min(task.row + static_cast<int>(job.schedule.rows_per_head.value), band.queries) - 1;
    const int first = band.first_key(task.row), end = band.end_key(last_row);
    lowest_ = first / T::kColumns;
    const int tiles = last_row >= task.row && end > first ? ceil_div(end, T::kColumns) - lowest_ : 0;
    auto before_part = [&](int part) { return static_cast<int>(job.schedule.parts.quotient(tiles * part)); };
    next_ = lowest_ + before_part(task.part + 1) - 1;
    lowest_ += before_part(task.part);
    first_whole_ = band.first_key(last_row), end_whole_ = band.end_key(task.row);
    skip_hidden();
  }

  LIGHTOP_DEVICE bool is_done() const { return next_ < lowest_; }

  // Sets a step's column, and the flags that say whether any of its scores are hidden.
  LIGHTOP_DEVICE void take(Step& step) {
    step.column = next_ * T::kColumns;
    step.flags = (step.column < first_whole_ ? Step::kCrossesStart : 0) |
                 (step.column + T::kColumns > end_whole_ ? Step::kCrossesEnd : 0);
    if (job_.mask && patches_of_next() >> next_ % kTilesPerWord * kPatches * 8 & kInTile * PackedMask::kHidesSome) {
      step.flags |= Step::kCrossesMask;
    }
    --next_;
    skip_hidden();
  }

 private:
  static constexpr uint64_t kInTile = kEveryPatch >> (64 - 8 * kPatches);

  LIGHTOP_DEVICE void skip_hidden() {
    while (job_.mask && !is_done()) {
      const int in_word = next_ % kTilesPerWord;
      const uint64_t up_to_next = kEveryPatch >> (kTilesPerWord - 1 - in_word) * kPatches * 8;
      const uint64_t shown = patches_of_next() & up_to_next * PackedMask::kShowsSome;
      next_ -= in_word;
      if (shown) {
        next_ += (63 - __clzll(shown)) / (8 * kPatches);
        return;
      }
      --next_;
    }
  }

  // The word that holds the next tile's patches, over all the task's rows and heads.
  LIGHTOP_DEVICE uint64_t patches_of_next() const {
    const PackedMask& mask = job_.mask;
    const int group = job_.schedule.group.value, heads = !mask.head_step ? 1 : T::kIsKeySide ? group : task_.heads;
    const int across = next_ / kTilesPerWord * PackedMask::kPatchesPerWord & mask.across_bits;
    uint64_t word = 0;
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      const int64_t matrix = mask.matrix(task_.sample, task_.head * (T::kIsKeySide ? group : 1) + head);
      unrolled<T::kWarpgroups>([&](int warpgroup) {
        const int down = min(task_.row / kPanel + warpgroup, mask.patches_down - 1);
        const uint8_t* patches = mask.patches + (matrix * mask.patches_down + down) * mask.patches_across;
        word |= __ldg(reinterpret_cast<const uint64_t*>(patches + across));
      });
    }
    return word;
  }

  const Job& job_;
  const Task& task_;
  int next_, lowest_;
  int first_whole_, end_whole_;  // the columns that every row sees
};

}  // namespace lightop::attention::hopper
