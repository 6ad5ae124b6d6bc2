// Casts of several tensors in one launch. Each is cut into tiles, and a block finds its tile's tensor in a short table.
#include "cast/problem.h"
#include "gpu/launch.cuh"
#include "gpu/matrix.cuh"

namespace lightop::cast::gpu {

using namespace lightop::gpu;

namespace {

constexpr int kThreads = 256, kChunk = 4, kChunksInFlight = 4, kTile = kThreads * kChunk * kChunksInFlight;

struct Span {
  const char* source;
  char* target;
  int64_t elements, end_tile;
  Dtype source_dtype, target_dtype;
};

struct Spans {
  Span each[kMostTensors];
  int64_t tiles;
};

__global__ void __launch_bounds__(kThreads) cast_tiles(const __grid_constant__ Spans spans) {
  for_each_block_task(spans.tiles, [&](int64_t tile) {
    int index = 0;
    while (tile >= spans.each[index].end_tile) ++index;
    const Span& span = spans.each[index];
    const Dtype from = span.source_dtype, to = span.target_dtype;
    const int64_t start = (tile - (index > 0 ? spans.each[index - 1].end_tile : 0)) * kTile;
    const int count = min(span.elements - start, int64_t{kTile});
    const char* source = span.source + start * float_bytes(from);
    char* target = span.target + start * float_bytes(to);

    if (count == kTile && is_aligned(source, 16) && is_aligned(target, 16)) {
      RawChunk<kChunk> chunks[kChunksInFlight];
      auto at = [](int i, Dtype dtype) { return (i * kThreads + threadIdx.x) * kChunk * float_bytes(dtype); };
      unrolled<kChunksInFlight>([&](int i) { chunks[i] = load_whole<kChunk>(source + at(i, from), from); });
      unrolled<kChunksInFlight>([&](int i) { store_whole(target + at(i, to), to, pack(unpack(chunks[i], from), to)); });
      return;
    }
#pragma unroll 1
    for (int first = threadIdx.x * kChunk; first < count; first += kThreads * kChunk) {
      const ElementSet elements = elements_within<kChunk>(first, count);
      const RawChunk<kChunk> chunk = load_some<kChunk>(source + first * float_bytes(from), from, elements);
      store_some(target + first * float_bytes(to), to, elements, pack(unpack(chunk, from), to));
    }
  });
}

void convert_all(const Casts& casts, Launch& launch) {
  Spans spans{};
  int count = 0;
  for (const Cast& cast : casts) {
    if (!cast.target || cast.target.elements() == 0) continue;
    const AsMatrix dense(cast.source, launch, AsMatrix::kDense);
    if (launch.sizing()) continue;
    dense.prepare(launch);
    const int64_t elements = cast.target.elements();
    spans.tiles += ceil_div(elements, kTile);
    spans.each[count++] = {dense.matrix().data, cast.target.data(),  elements,
                           spans.tiles,         cast.source.dtype(), cast.target.dtype()};
  }
  if (count > 0) enqueue<cast_tiles>(task_grid(spans.tiles, kThreads), launch, spans);
}

}  // namespace

void cast(const CastArgs& args, Launch& launch) { convert_all(casts_of(args), launch); }

void cast_backward(const CastBackwardArgs& args, Launch& launch) { convert_all(casts_of(args), launch); }

}  // namespace lightop::cast::gpu
