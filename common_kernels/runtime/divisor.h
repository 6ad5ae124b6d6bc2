// Division by a number that is known before a kernel starts. A GPU has no instruction for it.
#pragma once

#include "runtime/portable.h"

namespace lightop {

class Divisor {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  Divisor() = default;
  explicit Divisor(int64_t positive) : value_(positive), inverse_(UINT64_MAX / positive) {}

  LIGHTOP_HOST_DEVICE operator int64_t() const { return value_; }

  // `dividend` must not be negative. The estimate is at most one too low.
  LIGHTOP_HOST_DEVICE Result divide(int64_t dividend) const {
    const int64_t estimate = static_cast<unsigned __int128>(static_cast<uint64_t>(dividend)) * inverse_ >> 64;
    const int64_t rest = dividend - estimate * value_;
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  int64_t value_;
  uint64_t inverse_;
};

}  // namespace lightop
