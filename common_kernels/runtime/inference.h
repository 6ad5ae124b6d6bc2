// The steps that generated shape rules are made of. A rule matches each input against a pattern of
// named dimensions, checks conditions on them, and describes the outputs in their terms. Whatever is
// unknown propagates, and checks on it wait for a later call that knows it.
#pragma once

#include <initializer_list>

#include "runtime/call.h"
#include "runtime/error.h"

namespace lightop {

// A name for one axis, or for a run of any number of axes. The first input to use it binds it.
struct Axes {
  static Axes one(const char* name) { return {name, false, 1, LIGHTOP_UNKNOWN}; }
  static Axes many(const char* name) { return {name, true, LIGHTOP_UNKNOWN, LIGHTOP_UNKNOWN}; }
  static Axes fixed(int64_t extent) { return {nullptr, false, 1, extent}; }

  // Only `count` extents are ever read. Clearing the rest would take most of a rule's time.
  Axes(const char* name, bool variadic, int count, int64_t first) : name(name), variadic(variadic), count(count) {
    extents[0] = first;
  }

  const char* name;
  bool variadic;
  int count;
  int64_t extents[LIGHTOP_MAX_RANK];
};

using Pattern = std::initializer_list<Axes*>;
using DtypeSet = std::initializer_list<Dtype>;

struct Enumerator {
  const char* name;
  int64_t value;
};

int64_t extent_if_known(const Tensor& tensor, int axis);
int64_t elements_if_known(const Tensor& tensor);
// A matrix with its axes swapped, which `view` then describes.
Tensor transposed(const Tensor& matrix, lightop_tensor& view);

class Inference {
 public:
  enum Mode {
    kInputsOnly,
    kDescribeOutputs,  // write the caller's output views
    kVerifyOutputs,    // compare the caller's output views with the rule's
  };

  Inference(const Call& call, Mode mode) : call_(call), mode_(mode) {}

  void match(size_t input, DtypeSet dtypes, Pattern pattern) const;
  void same_dtype(size_t input, size_t model) const;
  void broadcast(size_t input, Pattern target) const;
  // For an input that the op writes to.
  void update(size_t input) const;
  // Returns `value` if it is one of `choices`.
  int64_t enum_attr(const char* name, int64_t value, std::initializer_list<Enumerator> choices) const;
  // Returns `value` if it is one of `dtypes` or LIGHTOP_NONE.
  Dtype dtype_attr(const char* name, int64_t value, DtypeSet dtypes) const;
  // The same for an op that converts nothing, whose input has `dtype`.
  Dtype kept_dtype_attr(const char* name, int64_t value, Dtype dtype) const;
  // Binds either run of axes from the other. `result` is `source` in `order`, as runtime/axis_order.h packs it.
  void reorder(int64_t order, Axes& source, Axes& result) const;
  // An output of dtype LIGHTOP_NONE is not produced.
  void output(size_t index, Dtype dtype, Pattern pattern, bool channels_last) const;

  template <class... Parts>
  [[noreturn]] void refuse(Parts... message) const {
    fail(LIGHTOP_INVALID_VALUE, message...);
  }

 private:
  const Call& call_;
  Mode mode_;
};

}  // namespace lightop
