// Copies tile by tile. A tile is a stack of planes, each spanned by the innermost axes of the two tensors.
#include <tuple>
#include <utility>

#include "permute/strided_copy.h"
#include "runtime/launch.h"
#include "simd/tasks.h"
#include "simd/vec.h"

namespace lightop::permute::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

constexpr int kTileBytes = 32 << 10;
constexpr int kVectorBytes = 16;
constexpr int kLongRun = 64;  // bytes
constexpr int kLineBytes = 64;
constexpr int kCacheWays = 8;
// How far to prefetch. A tile's rows are too short for the hardware to, and a store that misses holds up those behind.
constexpr int kRowsAhead = 8;
constexpr int kBytesAhead = 1024;

template <int kBytes>
using Unsigned = std::tuple_element_t<__builtin_ctz(kBytes), std::tuple<uint8_t, uint16_t, uint32_t, uint64_t>>;

// Part of an axis, with steps in bytes.
struct Span {
  int64_t count = 1, source_step = 0, target_step = 0;
};

// The address need not be in the tensor.
template <bool kToWrite>
LIGHTOP_INLINE void prefetch(const char* base, int64_t offset, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset + at), kToWrite);
  }
}

// Elements of `a` and `b` in turn, from the low or the high half of each.
template <int kHalf, class Row, int... kLane>
LIGHTOP_INLINE Row interleaved(Row a, Row b, std::integer_sequence<int, kLane...>) {
  constexpr int kSide = sizeof...(kLane);
  constexpr auto pick = [](int lane) { return lane % 2 * kSide + kHalf * kSide / 2 + lane / 2; };
#ifdef __clang__
  return __builtin_shufflevector(a, b, pick(kLane)...);
#else
  return __builtin_shuffle(a, b, Row{pick(kLane)...});
#endif
}

// A square whose rows are one vector each. Every round of interleaving rotates the bits of an element's index by one.
template <int kBytes, int kSide>
LIGHTOP_INLINE void transpose_square(const char* source, int64_t source_pitch, char* target, int64_t target_pitch) {
  typedef Unsigned<kBytes> Row __attribute__((vector_size(kBytes * kSide)));
  constexpr auto kAllLanes = std::make_integer_sequence<int, kSide>{};
  Row rows[kSide], mixed[kSide];
#pragma GCC unroll 16
  for (int row = 0; row < kSide; ++row) std::memcpy(&rows[row], source + row * source_pitch, sizeof(Row));
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (int row = 0; row < kSide / 2; ++row) {
      mixed[2 * row] = interleaved<0>(rows[row], rows[row + kSide / 2], kAllLanes);
      mixed[2 * row + 1] = interleaved<1>(rows[row], rows[row + kSide / 2], kAllLanes);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kSide; ++row) rows[row] = mixed[row];
  }
#pragma GCC unroll 16
  for (int row = 0; row < kSide; ++row) std::memcpy(target + row * target_pitch, &rows[row], sizeof(Row));
}

// The source is dense along `across`, and the target along `along`. The last squares overlap their neighbours.
template <int kBytes, int kSide>
void transpose_plane(const char* source, char* target, Span along, Span across) {
  // Rows far apart tend to share a cache set, and would evict one another between visits.
  alignas(64) char staged[kTileBytes];
  if (const int64_t row_bytes = across.count * kBytes; along.count > kCacheWays && along.source_step != row_bytes) {
    for (int64_t row = 0; row < along.count; ++row) {
      if (row + kRowsAhead < along.count) prefetch<false>(source, (row + kRowsAhead) * along.source_step, row_bytes);
      std::memcpy(staged + row * row_bytes, source + row * along.source_step, row_bytes);
    }
    source = staged;
    along.source_step = row_bytes;
  }
  for (int64_t next_column = 0; next_column < across.count; next_column += kSide) {
    const int64_t column = std::min(next_column, across.count - kSide);
    if (const int64_t run_bytes = along.count * kBytes; across.target_step != run_bytes) {
      const int64_t first = column + std::max(kRowsAhead, kSide), end = std::min(first + kSide, across.count);
      for (int64_t ahead = first; ahead < end; ++ahead) prefetch<true>(target, ahead * across.target_step, run_bytes);
    }
    for (int64_t next_row = 0; next_row < along.count; next_row += kSide) {
      const int64_t row = std::min(next_row, along.count - kSide);
      transpose_square<kBytes, kSide>(source + row * along.source_step + column * kBytes, along.source_step,
                                      target + column * across.target_step + row * kBytes, across.target_step);
    }
  }
}

// Between a few planes, `pitch` bytes apart, and pixels that have an element of each. The compiler finds the shuffles.
template <int kBytes, int kPlanes, bool kMakesPixels>
void regroup(const char* __restrict source, char* __restrict target, int64_t pitch, int64_t pixels) {
#pragma GCC ivdep
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
#pragma GCC unroll 4
    for (int plane = 0; plane < kPlanes; ++plane) {
      const int64_t in_pixels = (pixel * kPlanes + plane) * kBytes, in_planes = plane * pitch + pixel * kBytes;
      std::memcpy(target + (kMakesPixels ? in_pixels : in_planes), source + (kMakesPixels ? in_planes : in_pixels),
                  kBytes);
    }
  }
}

// Takes a plane as transpose_plane does, with one side too short for a square. Returns whether it could.
template <int kBytes>
bool try_regroup(const char* source, char* target, Span along, Span across) {
  bool done = false;
  with_constant<2, 3, 4>(static_cast<int>(std::min(along.count, across.count)), [&](auto planes) {
    if (along.count == planes && across.target_step == planes * kBytes) {
      regroup<kBytes, planes, true>(source, target, along.source_step, across.count), done = true;
    } else if (across.count == planes && along.source_step == planes * kBytes) {
      regroup<kBytes, planes, false>(source, target, across.target_step, along.count), done = true;
    }
  });
  return done;
}

// At least kLongRun bytes. A call to memcpy would cost more than a few lines do.
LIGHTOP_INLINE void copy_run(const char* source, char* target, int64_t bytes) {
  auto copy_line = [&](int64_t at) {
    prefetch<true>(target, at + kBytesAhead, kLongRun);
#pragma GCC unroll 4
    for (int part = 0; part < kLongRun; part += sizeof(Vec)) {
      Words words;
      std::memcpy(&words, source + at + part, sizeof words);
      std::memcpy(target + at + part, &words, sizeof words);
    }
  };
  for (int64_t at = 0; at < bytes; at += kLongRun) copy_line(std::min(at, bytes - kLongRun));
}

template <int kBytes>
void copy_plane(const char* source, char* target, Span along, Span across) {
  if (along.source_step == kBytes && along.count * kBytes >= kLongRun) {
    for (int64_t run = 0; run < across.count; ++run) {
      copy_run(source + run * across.source_step, target + run * across.target_step, along.count * kBytes);
    }
    return;
  }
  if constexpr (kBytes < kVectorBytes) {
    if (across.source_step == kBytes) {
      // A narrow vector holds too few wide elements to repay its loads and stores.
      constexpr int kSide = kVectorBytes / kBytes, kWideSide = kBytes >= 4 ? sizeof(Vec) / kBytes : kSide;
      const int64_t side = std::min(along.count, across.count);
      if (side >= kWideSide) return transpose_plane<kBytes, kWideSide>(source, target, along, across);
      if (side >= kSide) return transpose_plane<kBytes, kSide>(source, target, along, across);
      if (try_regroup<kBytes>(source, target, along, across)) return;
    }
  }
  if (along.count * kBytes < kLongRun && along.count < across.count) std::swap(along, across);
  for (int64_t outer = 0; outer < across.count; ++outer, source += across.source_step, target += across.target_step) {
#pragma GCC unroll 4
    for (int64_t inner = 0; inner < along.count; ++inner) {
      std::memcpy(target + inner * along.target_step, source + inner * along.source_step, kBytes);
    }
  }
}

// The first two spans make a plane.
template <int kBytes>
void copy_box(const char* source, char* target, const Span* spans, int rank) {
  if (rank == 2) return copy_plane<kBytes>(source, target, spans[0], spans[1]);
  const Span outer = spans[rank - 1];
  for (int64_t index = 0; index < outer.count; ++index) {
    copy_box<kBytes>(source + index * outer.source_step, target + index * outer.target_step, spans, rank - 1);
  }
}

template <int kBytes>
void copy_tile(const StridedCopy& copy, int64_t tile) {
  const int across = copy.source_order[0] != 0 ? copy.source_order[0] : 1;
  const char* source = copy.source;
  char* target = copy.target;
  Span spans[StridedCopy::kMaxAxes];
  int rank = 2;
  for (int index = 0; index < copy.rank; ++index) {
    const CopyAxis& axis = copy.axes[index];
    const int64_t first = tile % axis.tiles() * axis.tile_extent;
    tile /= axis.tiles();
    const Span span{std::min<int64_t>(axis.tile_extent, axis.extent - first), axis.source_step * kBytes,
                    axis.target_step * kBytes};
    source += first * span.source_step;
    target += first * span.target_step;
    if (index == 0 || index == across) {
      spans[index != 0] = span;
    } else if (span.count > 1) {
      spans[rank++] = span;
    }
  }
  copy_box<kBytes>(source, target, spans, rank);
}

void run(StridedCopy copy, const Launch& launch) {
  const int capacity = kTileBytes / copy.element_bytes;
  // Runs of whole cache lines need no blocking, and are better written in the target's order.
  if (CopyAxis* axes = copy.axes; copy.rank > 1 && axes[0].source_step == 1 && axes[0].extent <= capacity &&
                                  axes[0].extent * copy.element_bytes >= 2 * kLongRun) {
    axes[0].tile_extent = axes[0].extent;
    axes[1].tile_extent = std::min(axes[1].extent, capacity / axes[0].extent);
  }
  copy.choose_tile(capacity);
  const int64_t tiles = copy.tiles(), tasks = task_count(static_cast<double>(tiles) * kTileBytes, tiles);
  launch.parallel_for(tasks, [&](int64_t task) {
    const int64_t first = part_begin(tiles, tasks, task), end = part_begin(tiles, tasks, task + 1);
    with_constant<1, 2, 4, 8, 16>(copy.element_bytes, [&](auto bytes) {
      for (int64_t tile = first; tile < end; ++tile) copy_tile<bytes()>(copy, tile);
    });
  });
}

}  // namespace

void permute(const PermuteArgs& args, Launch& launch) {
  if (!launch.sizing() && args.y.elements() > 0) run(StridedCopy(args), launch);
}

void permute_backward(const PermuteBackwardArgs& args, Launch& launch) {
  if (!launch.sizing() && args.grad_x && args.grad_x.elements() > 0) run(StridedCopy(args), launch);
}

}  // namespace lightop::permute::LIGHTOP_ISA
