// The teller: does a fast kernel cover a call, and is it expected to beat the framework's own operators?
//
// A family that has anything to say defines a Rule or a BreakEven in its teller.cpp. They enrol themselves as the
// library loads, so no list names them.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/portable.h"

namespace lightop {

struct Verdict {
  bool supported, profitable;
  const char* reason;
};

constexpr Verdict kCovered{true, true, "a fused kernel covers it"};
constexpr Verdict unprofitable(const char* reason) { return {true, false, reason}; }
constexpr Verdict unsupported(const char* reason) { return {false, false, reason}; }

// Judges the calls of the kernel that takes Args. It is asked only about valid calls, on a back end that was built. Any
// rank, extent or dtype may be LIGHTOP_UNKNOWN, and there are no outputs, strides or data.
template <class Args>
struct Rule {
  using Judge = Verdict (*)(const Args&, int32_t device);
  explicit Rule(Judge judge) { enrolled = judge; }

  static inline Judge enrolled = nullptr;
};

template <class Args>
Verdict judge(const Args& args, int32_t device) {
  return Rule<Args>::enrolled ? Rule<Args>::enrolled(args, device) : kCovered;
}

// All that a rewrite's break-even may depend on.
struct Setting {
  // Starting a custom op costs Paddle as much as a small tensor's arithmetic, which on the CPU is fast in float32
  // alone.
  bool has_costly_calls() const { return framework == "paddle" && device == LIGHTOP_CPU && dtype == LIGHTOP_FLOAT32; }

  std::string_view framework;  // "torch", "paddle" or "oneflow"
  int32_t device;
  Dtype dtype;
  bool training;
  bool recorded;  // into a program, instead of being run eagerly
};

constexpr int64_t kAlways = 0, kNever = INT64_MAX;

// The smallest size at which a rewrite of a model pays. Layers decide on every call, where asking for a verdict would
// cost more than a rewrite saves, so they ask for this once and then compare.
class BreakEven {
 public:
  using Size = int64_t (*)(const Setting&);
  BreakEven(std::string_view name, Size size) : name_(name), size_(size), next_(first_) { first_ = this; }

  // Negative if nothing has that name.
  static int64_t of(std::string_view name, const Setting& setting);

 private:
  static inline const BreakEven* first_ = nullptr;

  std::string_view name_;
  Size size_;
  const BreakEven* next_;
};

}  // namespace lightop

// BreakEven::of for lightop's own Python, and not part of the C ABI.
extern "C" LIGHTOP_API int64_t lightop_private_break_even(const char* name, const char* framework, int32_t device,
                                                          int32_t dtype, int32_t training, int32_t recorded);
