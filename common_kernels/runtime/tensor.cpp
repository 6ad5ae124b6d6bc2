#include "runtime/tensor.h"

#include <iterator>

namespace lightop {
namespace {

struct DtypeInfo {
  const char* name;
  int bytes;
};

constexpr DtypeInfo kDtypes[] = {{"none", 1},          {"float32", 4},
                                 {"float16", 2},       {"bfloat16", 2},
                                 {"float64", 8},       {"int8", 1},
                                 {"uint8", 1},         {"int16", 2},
                                 {"int32", 4},         {"int64", 8},
                                 {"bool", 1},          {"complex64", 8},
                                 {"complex128", 16},   {"an unsupported dtype", 1},
                                 {"float8_e4m3fn", 1}, {"float8_e5m2", 1}};
static_assert(std::size(kDtypes) == LIGHTOP_FLOAT8_E5M2 + 1);

const DtypeInfo& info(int64_t dtype) { return kDtypes[is_named_dtype(dtype) ? dtype : int64_t{LIGHTOP_OTHER_DTYPE}]; }

}  // namespace

bool Tensor::is_dense() const {
  int64_t dense_stride = 1;
  for (int axis = rank() - 1; axis >= 0; dense_stride *= size(axis--)) {
    if (size(axis) > 1 && stride(axis) != dense_stride) return elements() == 0;
  }
  return true;
}

bool is_named_dtype(int64_t dtype) {
  return static_cast<uint64_t>(dtype) < std::size(kDtypes) && dtype != LIGHTOP_OTHER_DTYPE;
}

const char* dtype_name(int64_t dtype) { return info(dtype).name; }

int dtype_bytes(Dtype dtype) { return info(dtype).bytes; }

std::string shape_text(const int64_t* shape, int rank) {
  std::string text = "[";
  for (int axis = 0; axis < rank; ++axis) {
    if (axis > 0) text += ", ";
    text += shape[axis] == LIGHTOP_UNKNOWN ? "?" : std::to_string(shape[axis]);
  }
  return text + "]";
}

}  // namespace lightop
