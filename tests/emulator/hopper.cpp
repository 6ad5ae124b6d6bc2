#include "hopper.h"

#include <deque>

#include "cuda_fp16.h"

namespace emulator {
namespace {

constexpr int kRowBytes = 128, kSlice = 16;

uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

float widened(uint32_t bits, bool is_bfloat16) {
  return is_bfloat16 ? __uint_as_float(bits << 16) : __builtin_bit_cast(__half, static_cast<uint16_t>(bits));
}

// An operand in shared memory, as its descriptor names it.
struct Tile {
  Tile(uint64_t descriptor, bool is_transposed, int rows)
      : start((descriptor & 0x3FFF) * 16),
        panel_bytes((descriptor >> 16 & 0x3FFF) * 16),
        group_bytes((descriptor >> 32 & 0x3FFF) * 16),
        is_transposed(is_transposed),
        origin(shared_pointer(start) - start) {
    if (descriptor >> 62 != 1) crash("a descriptor lacks the 128-byte swizzle");
    shared_pointer(address(rows - 1, kSlice - 1));  // which checks the bounds
  }

  uint32_t address(int row, int k) const {
    return swizzled(start + (is_transposed
                                 ? row / 64 * panel_bytes + k / 8 * group_bytes + k % 8 * kRowBytes + row % 64 * 2
                                 : row / 8 * group_bytes + row % 8 * kRowBytes + k * 2));
  }
  uint16_t operator()(int row, int k) const { return *reinterpret_cast<const uint16_t*>(origin + address(row, k)); }

  uint32_t start, panel_bytes, group_bytes;
  bool is_transposed;
  const char* origin;
};

void multiply(const WarpgroupProduct& product) {
  const int lane = own_lane(), first_row = threadIdx.x / kLanes % 4 * 16 + lane / 4;
  float a[2][kSlice];
  if (product.a) {
    const Tile tile(product.a, false, 64);
    for (int i = 0; i < 2 * kSlice; ++i)
      a[i % 2][i / 2] = widened(tile(first_row + i % 2 * 8, i / 2), product.is_bfloat16);
  } else {
    const uint32_t* own = product.fragment;
    const LaneWords* quad = share({own[0], own[1], own[2], own[3]}) + lane / 4 * 4;
    for (int i = 0; i < 2 * kSlice; ++i) {
      const int half = i % 2, k = i / 2;
      a[half][k] = widened(quad[k % 8 / 2][k / 8 * 2 + half] >> k % 2 * 16, product.is_bfloat16);
    }
  }
  const Tile b(product.b, product.is_b_transposed, product.columns);
  for (int j = 0; j < product.columns / 4; ++j) {
    double dots[2] = {};
    for (int k = 0; k < kSlice; ++k) {
      const double element = widened(b(j / 2 * 8 + lane % 4 * 2 + j % 2, k), product.is_bfloat16);
      dots[0] += a[0][k] * element, dots[1] += a[1][k] * element;
    }
    for (int half = 0; half < 2; ++half) {
      float& sum = product.sums[j / 2 * 4 + half * 2 + j % 2];
      sum = dots[half] + (product.adds ? sum : 0);
    }
  }
}

// Of each thread, in the one block that runs at a time. The last batch is still open.
std::deque<std::vector<WarpgroupProduct>>& batches_in_flight() {
  static std::deque<std::vector<WarpgroupProduct>> all[1024];
  auto& own = all[threadIdx.x];
  if (own.empty()) own.emplace_back();
  return own;
}

}  // namespace

void start_product(const WarpgroupProduct& product) { batches_in_flight().back().push_back(product); }
void end_product_batch() { batches_in_flight().emplace_back(); }

void finish_products(int batches_left) {
  for (auto& batches = batches_in_flight(); static_cast<int>(batches.size()) > batches_left + 1; batches.pop_front()) {
    for (const WarpgroupProduct& product : batches.front()) multiply(product);
  }
}

void copy_box(const CUtensorMap& map, TransactionBarrier& barrier, char* target, std::array<int, 5> corner) {
  const uint32_t start = shared_address(target);
  if (start % (map.is_swizzled ? 8 * kRowBytes : kRowBytes) != 0) crash("a box is misaligned in shared memory");
  const int rows = map.box[1] * map.box[2] * map.box[3] * map.box[4], row_bytes = map.box[0] * map.strides[0];
  for (int row = 0; row < rows; ++row) {
    uintptr_t source = reinterpret_cast<uintptr_t>(map.data);  // which may wrap round
    bool is_inside = true;
    for (int axis = 1, rest = row; axis < 5; rest /= map.box[axis++]) {
      const int64_t index = corner[axis] + int64_t{rest % map.box[axis]};
      is_inside &= index >= 0 && index < map.extents[axis], source += static_cast<uint64_t>(index) * map.strides[axis];
    }
    for (int byte = 0; byte < row_bytes; byte += 2) {
      const int64_t in_row = corner[0] * map.strides[0] + byte;
      const uint32_t address = start + row * row_bytes + byte;
      const bool exists = is_inside && in_row >= 0 && in_row < map.extents[0] * map.strides[0];
      *reinterpret_cast<uint16_t*>(target + (map.is_swizzled ? swizzled(address) : address) - start) =
          exists ? *reinterpret_cast<const uint16_t*>(source + in_row) : 0;
    }
  }
  shared_pointer(start + rows * row_bytes - 1);  // which checks the bounds
  barrier.count_landed(rows * row_bytes);
}

}  // namespace emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, int, CUtensorMapSwizzle swizzle, int, int) {
  *map = {
      static_cast<const char*>(data), {1, 1, 1, 1, 1}, {type}, {1, 1, 1, 1, 1}, swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
  bool is_valid = reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[0] * type % 16 == 0 &&
                  (!map->is_swizzled || box[0] * type == emulator::kRowBytes);
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    map->extents[axis] = extents[axis], map->box[axis] = box[axis];
    is_valid &= extents[axis] >= 1 && extents[axis] <= uint64_t{1} << 32 && box[axis] >= 1 && box[axis] <= 256;
    if (axis == 0) continue;
    map->strides[axis] = strides[axis - 1];
    is_valid &= strides[axis - 1] % 16 == 0 && strides[axis - 1] < uint64_t{1} << 40;
  }
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
