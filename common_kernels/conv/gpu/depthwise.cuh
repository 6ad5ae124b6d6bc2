// Depthwise 3x3 and 5x5 convolution on the GPU, at strides 1 and 2.
//
// A thread keeps a few channels' weights in registers, and walks down a strip a few pixels wide. Each input row is
// read once and added to every output row that it reaches, so there are a few loads for dozens of multiply-adds.
// Rows arrive through a private ring of asynchronous copies, which also supplies the padding's zeros. Neighbouring
// threads take neighbouring channels, so all accesses coalesce, and the columns that strips share come from L1.
#pragma once

#include "conv/gpu/problem.cuh"
#include "gpu/launch.cuh"
#include "gpu/shared_memory.cuh"
#include "runtime/divisor.h"

namespace lightop::conv::gpu {

constexpr int kDepthwiseThreads = 128;
constexpr int kDepthwiseBlocks = 4;  // on a multiprocessor, at 128 registers
constexpr int kMostDepthwiseLanes = 32;

// What the registers allow: a thread's channels, and the width of its strip.
struct DepthwiseShare {
  int kernel, stride, channels;

  LIGHTOP_HOST_DEVICE constexpr int columns() const { return channels == 4 && stride == 2 ? 2 : 4; }
};

// A block takes a slab of `lanes` threads' channels, for `depth` strips. Strips are counted by sample, then by band
// of rows, then across.
struct DepthwisePlan {
  DepthwiseShare share;
  int lanes, depth, band_rows;
  Divisor slabs, strips_across, bands;
  int64_t strips;

  LIGHTOP_HOST_DEVICE int64_t tasks() const { return slabs * ceil_div(strips, depth); }
};

template <Dtype kDtype>
void enqueue_depthwise(const DenseConv& p, const Filter& filter, const DepthwisePlan& plan, const Launch& launch);

template <Dtype kDtype, int kKernel, int kStride, int kChannels>
struct Depthwise {
  static constexpr int kColumns = DepthwiseShare{kKernel, kStride, kChannels}.columns();
  static constexpr int kInputColumns = (kColumns - 1) * kStride + kKernel;
  static constexpr int kOpenRows = ceil_div(kKernel, kStride), kTaps = kKernel * kKernel, kRowsAhead = 4;
  static constexpr int kElementBytes = float_bytes(kDtype), kChunkBytes = kChannels * kElementBytes;
  static constexpr int kColumnPitch = kDepthwiseThreads * kChunkBytes, kSlotBytes = kInputColumns * kColumnPitch;
  static constexpr int kRingBytes = kRowsAhead * kSlotBytes;
  using Values = Chunk<kChannels>;
  // The slab's weights by tap, and then its biases. The padding spreads a channel's taps over the banks.
  using Table = float[kTaps + 1][kMostDepthwiseLanes * kChannels + 4];

  LIGHTOP_DEVICE static Values load(const char* address) {
    RawChunk<kChannels> raw;
    load_words<kChunkBytes / 4>(address, raw.words);
    return unpack(raw, kDtype);
  }

  class RowRing {
   public:
    // `first` is the pixel at which the strip's window begins, wherever that is.
    LIGHTOP_DEVICE RowRing(const DenseConv& p, const char* first, int top, int left, int rows)
        : p_(p),
          ring_(pinned_address(ptx::dynamic_shared_memory() + threadIdx.x * kChunkBytes)),
          source_(first),
          row_(top),
          end_row_(max(min(top + rows, p.height), 0)),
          columns_(elements_within<kInputColumns>(left, p.width)) {
#pragma unroll 1
      for (int i = 0; i < kRowsAhead; ++i) refill();
    }

    // Calls body(column, values) for each pixel of the next row.
    template <class Body>
    LIGHTOP_DEVICE void take_row(Body body) {
      ptx::await_copy_batches<kRowsAhead - 1>();
      unrolled<kInputColumns>([&](int i) { body(i, load(shared_at<char>(place(i)))); });
      refill();
    }

   private:
    LIGHTOP_DEVICE uint32_t place(int column) const { return ring_ + slot_ + column * kColumnPitch; }

    LIGHTOP_DEVICE void refill() {
      const ElementSet present = static_cast<unsigned>(row_) < static_cast<unsigned>(end_row_) ? columns_ : 0;
      const uint32_t pixel_bytes = static_cast<uint32_t>(p_.in_channels) * kElementBytes;
      unrolled<kInputColumns>([&](int i) {
        ptx::copy_async<kChunkBytes>(place(i), source_ + wide_product(i, pixel_bytes),
                                     present >> i & 1 ? kChunkBytes : 0);
      });
      ptx::end_copy_batch();
      source_ += wide_product(p_.width, pixel_bytes), ++row_;
      slot_ = slot_ + kSlotBytes == kRingBytes ? 0 : slot_ + kSlotBytes;
    }

    const DenseConv& p_;
    uint32_t ring_, slot_ = 0;
    const char* source_;
    int row_, end_row_;
    ElementSet columns_;
  };

  // The whole block must call it.
  LIGHTOP_DEVICE static void fill_table(const DenseConv& p, const Filter& filter, int first_channel, int channels,
                                        Table& table) {
    constexpr int kInFlight = 5;
    const int count = min(channels, p.out_channels - first_channel) * kTaps;
    const bool has_channel = static_cast<int>(threadIdx.x) * kTaps < count;
    const RawChunk<1> bias = has_channel ? p.bias.load_one(first_channel + threadIdx.x) : RawChunk<1>{};
    __syncthreads();  // for the readers of the last table
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * kDepthwiseThreads) {
      RawChunk<1> raws[kInFlight];
      unrolled<kInFlight>([&](int i) {
        const unsigned at = min(first + i * kDepthwiseThreads, count - 1), tap = at % kTaps;
        const int64_t offset = (first_channel + at / kTaps) * filter.panel_stride + tap / kKernel * filter.row_stride +
                               tap % kKernel * filter.column_stride;
        raws[i] = load_whole<1>(filter.data + offset * float_bytes(filter.dtype), filter.dtype);
      });
      unrolled<kInFlight>([&](int i) {
        const unsigned at = first + i * kDepthwiseThreads;
        if (static_cast<int>(at) < count) table[at % kTaps][at / kTaps] = unpack(raws[i], filter.dtype)[0];
      });
    }
    if (has_channel) table[kTaps][threadIdx.x] = p.bias.value(bias);
    __syncthreads();
  }

  // `offset` is that of the row's first element, and `columns` of its pixels exist.
  LIGHTOP_DEVICE static void finish_row(const DenseConv& p, const Values (&sums)[kColumns], int64_t offset,
                                        int columns) {
    Chunk<kColumns * kChannels> z;
    unrolled<kColumns * kChannels>([&](int i) { z[i] = sums[i / kChannels][i % kChannels]; });
    auto byte_offset = [&](int column) { return (offset + int64_t{column} * p.out_channels) * kElementBytes; };
    if (p.residual) {
      unrolled<kColumns>([&](int column) {
        const Values residual = load(p.residual + byte_offset(min(column, columns - 1)));
        unrolled<kChannels>([&](int c) { z[column * kChannels + c] += residual[c]; });
      });
    }
    z = p.activate(z);
    unrolled<kColumns>([&](int column) {
      Values y;
      unrolled<kChannels>([&](int c) { y[c] = z[column * kChannels + c]; });
      if (column < columns) store_words<kChunkBytes / 4>(p.y + byte_offset(column), pack(y, kDtype).words);
    });
  }

  LIGHTOP_DEVICE static void run(const DenseConv& p, const Filter& filter, const DepthwisePlan& plan, int64_t task,
                                 Table& table) {
    const Divisor::Result slab = plan.slabs.divide(task);
    const int level = threadIdx.x / plan.lanes, lane = threadIdx.x - level * plan.lanes;
    const int first_channel = slab.remainder * plan.lanes * kChannels, channel = first_channel + lane * kChannels;
    const int64_t strip = slab.quotient * plan.depth + level;
    const Divisor::Result across = plan.strips_across.divide(strip), band = plan.bands.divide(across.quotient);
    const int64_t sample = band.quotient;
    const int first_row = band.remainder * plan.band_rows, first_column = across.remainder * kColumns;
    const bool works = level < plan.depth && strip < plan.strips && channel < p.out_channels;
    const int rows = min(plan.band_rows, p.out_height - first_row);

    const int top = first_row * kStride - p.pad_top, left = first_column * kStride - p.pad_left;
    const int64_t first_input = ((sample * p.height + top) * p.width + left) * p.in_channels + channel;
    RowRing ring(p, p.x + first_input * kElementBytes, top, left, works ? (rows - 1) * kStride + kKernel : 0);
    fill_table(p, filter, first_channel, plan.lanes * kChannels, table);
    auto entry = [&](int tap) { return load_floats<kChannels>(&table[tap][lane * kChannels]); };
    Values weights[kTaps];
    unrolled<kTaps>([&](int tap) { weights[tap] = entry(tap); });

    // The sums of the output rows that are open, newest first.
    Values sums[kOpenRows][kColumns] = {};
    auto add_input_row = [&](int phase) {
      ring.take_row([&](int input_column, const Values& x) {
        unrolled<kOpenRows>([&](int age) {
          unrolled<kColumns>([&](int column) {
            const int ky = age * kStride + phase, kx = input_column - column * kStride;
            if (ky >= kKernel || kx < 0 || kx >= kKernel) return;
            unrolled<kChannels>([&](int c) { sums[age][column][c] += x[c] * weights[ky * kKernel + kx][c]; });
          });
        });
      });
    };
    int64_t offset = ((sample * p.out_height + first_row) * p.out_width + first_column) * p.out_channels + channel;
#pragma unroll 1
    for (int oldest = works ? 1 - kOpenRows : rows; oldest < rows; ++oldest) {
      const Values bias = entry(kTaps);
      unrolled<kColumns>([&](int column) {
        unrolled<kOpenRows - 1>([&](int i) { sums[kOpenRows - 1 - i][column] = sums[kOpenRows - 2 - i][column]; });
        sums[0][column] = bias;
      });
      add_input_row(0);
      if (oldest >= 0) {
        finish_row(p, sums[kOpenRows - 1], offset, p.out_width - first_column);
        offset += int64_t{p.out_width} * p.out_channels;
      }
      if (kStride == 2) add_input_row(1);
    }
    ptx::await_copy_batches<0>();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kDepthwiseThreads, kDepthwiseBlocks)
    convolve_depthwise(const __grid_constant__ DenseConv p, const __grid_constant__ Filter filter,
                       const __grid_constant__ DepthwisePlan plan) {
  __shared__ __align__(16) typename Kernel::Table table;
  Kernel::run(p, filter, plan, blockIdx.x, table);
}

template <Dtype kDtype>
void enqueue_depthwise(const DenseConv& p, const Filter& filter, const DepthwisePlan& plan, const Launch& launch) {
  auto enqueue_kernel = [&](auto kernel) {
    using Kernel = decltype(kernel);
    static_assert(!kIsHip || Kernel::kRingBytes + sizeof(typename Kernel::Table) <= 64 << 10);
    enqueue<convolve_depthwise<Kernel>>({dim3(plan.tasks()), dim3(kDepthwiseThreads), Kernel::kRingBytes}, launch, p,
                                        filter, plan);
  };
  with_constant<1, 2>(plan.share.stride, [&](auto stride) {
    constexpr int kStride = decltype(stride)::value;
    if (plan.share.kernel == 5) return enqueue_kernel(Depthwise<kDtype, 5, kStride, 2>{});
    plan.share.channels == 4 ? enqueue_kernel(Depthwise<kDtype, 3, kStride, 4>{})
                             : enqueue_kernel(Depthwise<kDtype, 3, kStride, 2>{});
  });
}

}  // namespace lightop::conv::gpu
