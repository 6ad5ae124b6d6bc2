// The op declarations as the adapters see them. The table is generated when an adapter is built.
// This folder is C++14, which is what OneFlow's headers need.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace lightop {

constexpr int kNone = -1;

// An op that has gained arguments has several forms, numbered from 1. Each has those of the form before, and then more.
struct ArgumentSpec {
  int since;     // the first form that has it
  int position;  // among all the op's arguments, which are each form's new inputs and then its new attributes
};

struct InputSpec {
  const char* name;
  ArgumentSpec argument;
  bool optional;
  bool differentiable;
  bool is_mutable;
  bool follows_precision;  // mixed precision may give it in 16 bits
};

struct OutputSpec {
  const char* name;
  bool conditional;  // some calls do not produce it
  bool differentiable;
  int gradient_switch;     // the boolean attribute without which its gradient is zero, or kNone
  int channels_last;       // the boolean attribute with which its axis 1 is innermost, or kNone
  bool follows_precision;  // it is then in 16 bits too
  int own_input;           // the input without which it is absent, or kNone
};

enum class AttrKind { kBool, kInt, kFloat, kDtype };

struct AttrSpec {
  const char* name;
  ArgumentSpec argument;
  AttrKind kind;
  bool training_only;  // zero in a program that has been switched to evaluation
  int64_t default_integer;
  double default_real;
};

// How many of an op's inputs, or of its attributes, a form has.
template <class Spec>
size_t count_in_form(const std::vector<Spec>& specs, int form) {
  size_t count = specs.size();
  while (count > 0 && specs[count - 1].argument.since > form) --count;
  return count;
}

// Where in the forward call an input of the gradient op comes from.
struct Source {
  enum Kind { kInput, kOutput, kOutputGrad } kind;
  int index;
};

// An attribute of the forward op that the gradient op has too.
struct SharedAttr {
  int in_forward, in_gradient;
};

// An output of the gradient op.
struct Target {
  int input;       // the forward input that it is the gradient of
  int dtype_attr;  // the gradient op's attribute that asks for it
};

// A forward input that affects no other output.
struct SolePath {
  int input, output;
};

struct GradientSpec {
  int op;  // a row of the table, or kNone
  std::vector<Source> sources;
  std::vector<SharedAttr> attrs;
  std::vector<Target> targets;
  int addend;  // the forward input whose gradient equals the gradient op's first input, or kNone
  std::vector<SolePath> sole_paths;
};

// Where a tensor has some axes.
struct Place {
  // A tensor that broadcasts may lack any of them. Its place is in its target, from the end unless that has the
  // reference's rank. One with groups has a shorter axis there, each of whose positions serves an equal run of the
  // reference's. One that is reordered has them in the order that an attribute holds, and one that is restored undoes
  // that.
  enum Kind { kNowhere, kAt, kBroadcasts, kGroups, kReordered, kRestored } kind;
  union {
    int first_axis;  // from the end, if negative
    int order_attr;
  };
};

// An axis, or a run of axes, that may be split across devices. An input that lacks the split axis is
// replicated, and such an output is a partial sum.
struct ShardSpec {
  int reference;   // an input that has them, and a required one if there is any
  int other_axes;  // how many of that input's axes are outside the run, or kNone for a single axis
  std::vector<Place> inputs, outputs;
};

struct OpSpec {
  const char* name;
  const char* torch_schema;
  std::vector<InputSpec> inputs;
  std::vector<OutputSpec> outputs;
  std::vector<AttrSpec> attrs;
  size_t required_arguments;  // those after them have defaults
  int for_backward;           // the attribute that autograd must set, or kNone
  bool is_gradient;
  GradientSpec gradient;
  std::vector<ShardSpec> shards;
  int whole_axis;  // an attribute that names an axis of the reference which must not be split, or kNone
  int evaluation;  // the row that runs instead in a program that has been switched to evaluation, or kNone

  std::string qualified_name() const { return std::string("lightop.") + name; }

  bool updates_inputs() const {
    return std::any_of(inputs.begin(), inputs.end(), [](const InputSpec& input) { return input.is_mutable; });
  }

  // Python's `call` takes every argument but for_backward, and those with defaults may be left off the end.
  bool takes_in_python(size_t count) const {
    return count >= required_arguments && count <= inputs.size() + attrs.size() - (for_backward != kNone);
  }
  size_t place_in_python(const ArgumentSpec& argument) const {
    if (for_backward == kNone || argument.position < attrs[for_backward].argument.position) return argument.position;
    return argument.position == attrs[for_backward].argument.position ? SIZE_MAX : argument.position - 1;
  }
};

struct Form {
  int op;  // a row of the table
  int number;
};

}  // namespace lightop

// Defines op_specs() and kOpCount, kForms of the forward ops, and kMaxArguments: the most inputs, outputs or attributes
// that any op has.
#include "generated/op_table.h"
