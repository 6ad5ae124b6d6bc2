// The core's table of operators. Its rows are generated from the declarations in python/lightop/_ops.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "generated/max_arguments.h"

namespace lightop {

class Call;
class Inference;
class Launch;
struct Verdict;

struct InputSpec {
  const char* name;
  bool optional;
  bool is_mutable;
};

struct AttrSpec {
  const char* name;
  bool required;
  int64_t default_integer;
  float default_real;
};

struct Op {
  const char* name;
  std::initializer_list<InputSpec> inputs;
  std::initializer_list<const char*> outputs;
  std::initializer_list<AttrSpec> attrs;
  void (*infer)(const Call&, Inference&);
  void (*launch)(const Call&, Launch&);
  Verdict (*tell)(const Call&, int32_t device);
};

// Sorted by name.
extern const std::initializer_list<Op> kOps;

}  // namespace lightop
