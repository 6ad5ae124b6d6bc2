// Two ways for a block to move a few dense 16-bit rows, each of which a few lanes of one warp share.
//
// threadIdx.x runs along a row, and threadIdx.y over the block's rows. A row's lanes take its chunks in turn, kChunks
// each, so only a lane's last can be partial or absent. Past the last row there are idle ones, which store nothing.
#pragma once

#include "gpu/dropout.cuh"
#include "gpu/launch.cuh"
#include "gpu/matrix.cuh"
#include "gpu/shared_memory.cuh"

namespace lightop::softmax::gpu {

using namespace lightop::gpu;

// With at most 32 lanes to a row, a block has a multiple of 8 rows, and so begins on a 16-byte boundary.
constexpr int kShortRowThreads = 256, kMostShortRowLanes = 32;
constexpr int kAlignedChunkSize = 8, kStagedChunkSize = 4;

template <Dtype kRowDtype, int kChunkSize, int kChunkCount>
class ShortRows {
 public:
  static constexpr Dtype kDtype = kRowDtype;
  static constexpr int kSize = kChunkSize, kChunks = kChunkCount;
  using Values = Chunk<kSize>[kChunks];

  LIGHTOP_DEVICE ShortRows(int rows, int width, Order order)
      : first_row_((order == Order::kAscending ? blockIdx.x : gridDim.x - 1 - blockIdx.x) * blockDim.y),
        rows_(min(rows - first_row_, static_cast<int>(blockDim.y))),
        width_(width) {}

  LIGHTOP_DEVICE bool has_row() const { return static_cast<int>(threadIdx.y) < rows_; }
  // An idle row has the last one's number.
  LIGHTOP_DEVICE int row() const { return first_row_ + min(static_cast<int>(threadIdx.y), rows_ - 1); }
  LIGHTOP_DEVICE int column(int chunk) const { return (chunk * blockDim.x + threadIdx.x) * kSize; }

 protected:
  // Dropout's rescaling is left to the caller, who has a factor to fold it into.
  template <int kCount>
  LIGHTOP_DEVICE static void drop(const Dropout& dropout, int64_t position, uint64_t seed, Chunk<kCount>& values) {
    const auto mask = aligned_mask<kCount>(position, seed);
    unrolled<kCount>([&](int i) {
      if (!mask.keeps(i, dropout)) values[i] *= 0;  // a NaN stays one
    });
  }

  int first_row_, rows_, width_;
};

// For widths that are a multiple of 8. Chunks go straight between memory and registers.
template <Dtype kDtype, int kChunks, int kInputs>
class AlignedRows : public ShortRows<kDtype, kAlignedChunkSize, kChunks> {
  using Base = ShortRows<kDtype, kAlignedChunkSize, kChunks>;

 public:
  using Base::column, Base::has_row, Base::kSize, Base::row;
  using typename Base::Values;
  static constexpr bool kAligned = true;

  // It starts to load the inputs.
  LIGHTOP_DEVICE AlignedRows(const Base& rows, const Matrix* const (&inputs)[kInputs]) : Base(rows) {
    unrolled<kChunks>([&](int c) {
      unrolled<kInputs>([&](int i) {
        raws_[i][c] = owned(c) ? load_whole<kSize>(address(*inputs[i], c), kDtype) : RawChunk<kSize>{};
      });
    });
  }

  LIGHTOP_DEVICE ElementSet owned(int chunk) const {
    return chunk < kChunks - 1 || column(chunk) < this->width_ ? kAllElements<kSize> : 0;
  }

  // Past the row's end it gives zeros. The second input passes through the dropout.
  LIGHTOP_DEVICE void read(const Dropout& dropout, uint64_t seed, Values (&values)[kInputs]) const {
    unrolled<kInputs>([&](int i) { unrolled<kChunks>([&](int c) { values[i][c] = unpack(raws_[i][c], kDtype); }); });
    if constexpr (kInputs == 2) drop_all(dropout, seed, values[1]);
  }

  LIGHTOP_DEVICE void write(const Matrix& output, const Dropout& dropout, uint64_t seed, Values& values) const {
    drop_all(dropout, seed, values);
    unrolled<kChunks>([&](int c) {
      if (has_row() && owned(c)) store_whole(address(output, c), kDtype, pack(values[c], kDtype));
    });
  }

 private:
  LIGHTOP_DEVICE int64_t position(int chunk) const {
    return wide_product(row(), this->width_ / unsigned{kSize}) + (chunk * blockDim.x + threadIdx.x);
  }
  LIGHTOP_DEVICE char* address(const Matrix& matrix, int chunk) const {
    return matrix.data + position(chunk) * (2 * kSize);
  }
  LIGHTOP_DEVICE void drop_all(const Dropout& dropout, uint64_t seed, Values& values) const {
    if (dropout.active) unrolled<kChunks>([&](int c) { Base::drop(dropout, position(c), seed, values[c]); });
  }

  RawChunk<kSize> raws_[kInputs][kChunks];
};

// For other widths. The block's rows pass through shared memory, and are seen in two ways. As one flat run of aligned
// 16-byte pieces they are fetched, dropped and stored, with no ragged edges and one Philox block to a piece. As rows
// they are computed in place, in chunks so short that few lanes are idle. The whole block must make each call.
template <Dtype kDtype, int kChunks, int kInputs>
class StagedRows : public ShortRows<kDtype, kStagedChunkSize, kChunks> {
  using Base = ShortRows<kDtype, kStagedChunkSize, kChunks>;

 public:
  using Base::column, Base::kSize;
  using typename Base::Values;
  static constexpr bool kAligned = false;

  LIGHTOP_DEVICE StagedRows(const Base& rows, const Matrix* const (&inputs)[kInputs])
      : Base(rows), memory_(pinned_address(ptx::dynamic_shared_memory())) {
    for_each_piece([&](int offset, int64_t position, int bytes) {
      unrolled<kInputs>([&](int i) {
        const char* const source = inputs[i]->data + position * kPieceBytes;
        if (bytes >= kPieceBytes) return copy_chunk_async<kPieceSize>(stage(i) + offset, source, kDtype);
        // An asynchronous copy could read past the matrix's end.
        copy_elements(shared_at<char>(stage(i) + offset), source, bytes);
      });
    });
    ptx::end_copy_batch();
  }

  LIGHTOP_DEVICE ElementSet owned(int chunk) const {
    return chunk < kChunks - 1 ? kAllElements<kSize> : elements_within<kSize>(column(chunk), this->width_);
  }

  LIGHTOP_DEVICE void read(const Dropout& dropout, uint64_t seed, Values (&values)[kInputs]) const {
    ptx::await_copy_batches<0>();
    if (kInputs == 2 && dropout.active) {
      for_each_piece([&](int offset, int64_t position, int) {
        char* const piece = shared_at<char>(stage(1) + offset);
        store_whole(piece, kDtype, dropped(dropout, position, seed, load_whole<kPieceSize>(piece, kDtype)));
      });
    }
    __syncthreads();
    unrolled<kInputs>([&](int i) {
      unrolled<kChunks>([&](int c) {
        unrolled<kSize>([&](int j) {
          values[i][c][j] = unpack(RawChunk<1>{{owned(c) >> j & 1 ? elements(i, c)[j] : 0u}}, kDtype)[0];
        });
      });
    });
  }

  LIGHTOP_DEVICE void write(const Matrix& output, const Dropout& dropout, uint64_t seed, const Values& values) const {
    unrolled<kChunks>(
        [&](int c) { store_each(reinterpret_cast<char*>(elements(0, c)), kDtype, owned(c), pack(values[c], kDtype)); });
    __syncthreads();
    for_each_piece([&](int offset, int64_t position, int bytes) {
      char *const piece = shared_at<char>(stage(0) + offset), *const target = output.data + position * kPieceBytes;
      RawChunk<kPieceSize> raw = load_whole<kPieceSize>(piece, kDtype);
      if (dropout.active) raw = dropped(dropout, position, seed, raw);
      if (bytes >= kPieceBytes) return store_whole(target, kDtype, raw);
      store_whole(piece, kDtype, raw);
      copy_elements(target, piece, bytes);
    });
  }

 private:
  static constexpr int kPieceSize = philox::kFields, kPieceBytes = 2 * kPieceSize;

  LIGHTOP_DEVICE static void copy_elements(char* target, const char* source, int bytes) {
#pragma unroll 1
    for (int at = 0; at < bytes; at += 2) store_whole(target + at, kDtype, load_whole<1>(source + at, kDtype));
  }

  LIGHTOP_DEVICE static RawChunk<kPieceSize> dropped(const Dropout& dropout, int64_t position, uint64_t seed,
                                                     const RawChunk<kPieceSize>& raw) {
    Chunk<kPieceSize> values = unpack(raw, kDtype);
    Base::drop(dropout, position, seed, values);
    return pack(values, kDtype);
  }

  LIGHTOP_DEVICE uint32_t stage(int input) const { return memory_ + input * 2 * blockDim.y * this->width_; }
  LIGHTOP_DEVICE uint16_t* elements(int input, int chunk) const {
    return shared_at<uint16_t>(stage(input) + 2 * threadIdx.y * this->width_) + column(chunk);
  }

  // Calls body(offset in a stage, the piece's number in the matrix, the bytes from there to the last row's end).
  template <class Body>
  LIGHTOP_DEVICE void for_each_piece(Body body) const {
    const int bytes = 2 * this->width_ * this->rows_;
    int64_t position = wide_product(this->first_row_ / unsigned{kPieceSize}, this->width_) + thread_in_block();
#pragma unroll 1
    for (int offset = thread_in_block() * kPieceBytes; offset < bytes; offset += kShortRowThreads * kPieceBytes) {
      body(offset, position, bytes - offset);
      position += kShortRowThreads;
    }
  }

  uint32_t memory_;
};

}  // namespace lightop::softmax::gpu
