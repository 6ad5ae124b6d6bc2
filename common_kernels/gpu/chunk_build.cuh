// The builds of a kernel that moves whole chunks only. Narrower chunks suit more shapes and addresses.
#pragma once

#include <initializer_list>

#include "gpu/matrix.cuh"

namespace lightop::gpu {

// The dtype of a build that reads each tensor's dtype at run time.
constexpr Dtype kMixedDtypes = LIGHTOP_NONE;

// Eight 16-bit or four float32 elements make a 16-byte access.
constexpr int kChunkSizes[] = {8, 4, 1};

using Matrices = std::initializer_list<Matrix>;

// The 16-bit dtype that all the present matrices have, if there is one.
inline Dtype uniform_dtype(Matrices matrices) {
  const Dtype first = matrices.begin()->dtype;
  for (const Matrix& matrix : matrices) {
    if (matrix && matrix.dtype != first) return kMixedDtypes;
  }
  return first == LIGHTOP_FLOAT32 ? kMixedDtypes : first;
}

// Calls body(std::integral_constant) with the dtype of the build that suits the matrices.
template <class Body>
void with_uniform_dtype(Matrices matrices, Body body) {
  with_constant<Dtype{LIGHTOP_FLOAT16}, Dtype{LIGHTOP_BFLOAT16}, kMixedDtypes>(uniform_dtype(matrices), body);
}

// The widest chunks that divide `run` and are aligned in every row of every matrix.
inline int widest_chunk(int64_t run, Matrices matrices) {
  for (const int size : kChunkSizes) {
    bool fits = run % size == 0 && (size < 8 || uniform_dtype(matrices) != kMixedDtypes);
    for (const Matrix& matrix : matrices) {
      const int alignment = chunk_alignment(size, matrix.dtype);
      fits &= !matrix || (is_aligned(matrix.data, alignment) && matrix.row_bytes % alignment == 0);
    }
    if (fits) return size;
  }
  return 1;
}

template <Dtype kDtype>
struct DtypeBuild {
  LIGHTOP_DEVICE static Dtype dtype(const Matrix& matrix) { return kDtype == kMixedDtypes ? matrix.dtype : kDtype; }
};

template <Dtype kDtype, int kChunkSize>
struct ChunkBuild : DtypeBuild<kDtype> {
  using DtypeBuild<kDtype>::dtype;
  static constexpr int kSize = kChunkSize;
  using Values = Chunk<kSize>;
  using Raw = RawChunk<kSize>;
  using Single = ChunkBuild<kDtype, 1>;

  // Offsets are in elements. Loading and unpacking are apart so that several loads can be in flight at once.
  LIGHTOP_DEVICE static Raw load(const Matrix& matrix, int64_t offset) {
    return load_whole<kSize>(address(matrix, offset), dtype(matrix));
  }
  LIGHTOP_DEVICE static Values unpack(const Matrix& matrix, const Raw& raw) { return gpu::unpack(raw, dtype(matrix)); }
  // Does nothing for an absent matrix.
  LIGHTOP_DEVICE static void store(const Matrix& matrix, int64_t offset, const Values& values) {
    if (matrix) store_whole(address(matrix, offset), dtype(matrix), pack(values, dtype(matrix)));
  }
  LIGHTOP_DEVICE static int64_t spacing(const Matrix& matrix) {
    return matrix.row_bytes >> (dtype(matrix) == LIGHTOP_FLOAT32 ? 2 : 1);
  }
  LIGHTOP_DEVICE static char* address(const Matrix& matrix, int64_t offset) {
    return matrix.data + offset * float_bytes(dtype(matrix));
  }
};

// Calls body(ChunkBuild{}). `dtype` counts only for the widest chunks.
template <class Body>
void with_chunk_build(int chunk_size, Dtype dtype, Body body) {
  if (chunk_size == 1) return body(ChunkBuild<kMixedDtypes, 1>{});
  if (chunk_size == 4) return body(ChunkBuild<kMixedDtypes, 4>{});
  dtype == LIGHTOP_FLOAT16 ? body(ChunkBuild<LIGHTOP_FLOAT16, 8>{}) : body(ChunkBuild<LIGHTOP_BFLOAT16, 8>{});
}

// The most that `need(chunk_size)` can be. A workspace must serve any build, since it is sized before the
// addresses are known.
template <class Need>
int64_t most_over_chunk_sizes(int64_t run, Need need) {
  int64_t most = 0;
  for (const int size : kChunkSizes) {
    if (run % size == 0) most = std::max<int64_t>(most, need(size));
  }
  return most;
}

}  // namespace lightop::gpu
