// The op declarations as the adapters see them. The table is generated when an adapter is built.
// This folder is C++14, which is what OneFlow's headers need.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace lightop {

constexpr int kMaxArguments = 16;  // of each kind: inputs, outputs, attributes
constexpr int kNone = -1;

struct InputSpec {
  const char* name;
  bool optional;
  bool differentiable;
  bool is_mutable;
};

struct OutputSpec {
  const char* name;
  bool conditional;  // some calls do not produce it
  bool differentiable;
  int gradient_switch;  // the boolean attribute without which its gradient is zero, or kNone
  int channels_last;    // the boolean attribute with which its axis 1 is innermost, or kNone
};

enum class AttrKind { kBool, kInt, kFloat, kDtype };

struct AttrSpec {
  const char* name;
  AttrKind kind;
  bool training_only;  // zero in a program that has been switched to evaluation
};

// Where in the forward call an input of the gradient op comes from.
struct Source {
  enum Kind { kInput, kOutput, kOutputGrad } kind;
  int index;
};

// The gradient op's attributes are the forward's `attrs`, then the dtype wanted for each of `targets`.
struct GradientSpec {
  int op;  // a row of the table, or kNone
  std::vector<Source> sources;
  std::vector<int> attrs;
  std::vector<int> targets;  // the forward input that each output is the gradient of
  int addend;                // the forward input whose gradient equals the gradient op's first input, or kNone
};

// Where a tensor has some axes.
struct Place {
  // A tensor that broadcasts may lack any of them. Its place is in its target, which has the reference's rank.
  // One with groups has a shorter axis there, each of whose positions serves an equal run of the reference's.
  // One that is reordered has them in the order that an attribute holds, and one that is restored undoes that.
  enum Kind { kNowhere, kAt, kBroadcasts, kGroups, kReordered, kRestored } kind;
  union {
    int first_axis;  // from the end, if negative
    int order_attr;
  };
};

// An axis, or a run of axes, that may be split across devices. An input that lacks the split axis is
// replicated, and such an output is a partial sum.
struct ShardSpec {
  int reference;   // a required input that has them
  int other_axes;  // how many of that input's axes are outside the run, or kNone for a single axis
  std::vector<Place> inputs, outputs;
};

struct OpSpec {
  const char* name;
  const char* torch_schema;
  std::vector<InputSpec> inputs;
  std::vector<OutputSpec> outputs;
  std::vector<AttrSpec> attrs;
  int for_backward;  // the attribute that autograd must set, or kNone
  bool is_gradient;
  GradientSpec gradient;
  std::vector<ShardSpec> shards;
  int whole_axis;  // an attribute that names an axis of the reference which must not be split, or kNone
  int evaluation;  // the row that runs instead in a program that has been switched to evaluation, or kNone

  std::string qualified_name() const { return std::string("lightop.") + name; }
};

}  // namespace lightop

// Defines kOpCount and op_specs().
#include "generated/op_table.h"
