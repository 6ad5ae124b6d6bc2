// Casts on the CPU. The tiles of all the tensors are shared out together, so small ones cost no round of the threads.
#include "cast/problem.h"
#include "simd/row_bands.h"

namespace lightop::cast::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

// A dense tensor is one long row.
struct Rows {
  explicit Rows(const Cast& cast) {
    if (!cast.target || cast.target.elements() == 0) return;
    const bool is_flat = cast.source.is_dense();
    width = is_flat ? cast.source.elements() : cast.source.width();
    row_tiles = ceil_div(width, kTileWidth), tiles = cast.source.elements() / width * row_tiles;
    source = is_flat ? StridedRows(cast.source.data(), cast.source.dtype()) : StridedRows(cast.source);
    target = StridedRows(cast.target.data(), cast.target.dtype());
  }

  void convert(int64_t index) const {
    TileBuffer buffer;
    const int64_t row = index / row_tiles, column = index % row_tiles * kTileWidth;
    const Tile from{row, column, std::min(kTileWidth, width - column)}, to{0, row * width + column, from.count};
    write(target, to, read(source, from, destination(target, to, buffer.values)));
  }

  StridedRows source{Tensor{}}, target{Tensor{}};
  int64_t width = 0, row_tiles = 0, tiles = 0;
};

template <size_t... kEach>
void convert_all(const Casts& casts, const Launch& launch, std::index_sequence<kEach...>) {
  if (launch.sizing()) return;
  const Rows all[] = {Rows(casts[kEach])...};
  const int64_t tiles = (all[kEach].tiles + ...);
  const int64_t elements = ((all[kEach].tiles * std::min(all[kEach].width, kTileWidth)) + ...);
  for_each_in_parallel(tiles, elements / std::max<int64_t>(tiles, 1), launch, [&](int64_t index) {
    const Rows* own = all;
    for (; index >= own->tiles; ++own) index -= own->tiles;
    own->convert(index);
  });
}

constexpr std::make_index_sequence<kMostTensors> kEachTensor;

}  // namespace

void cast(const CastArgs& args, Launch& launch) { convert_all(casts_of(args), launch, kEachTensor); }

void cast_backward(const CastBackwardArgs& args, Launch& launch) { convert_all(casts_of(args), launch, kEachTensor); }

}  // namespace lightop::cast::LIGHTOP_ISA
