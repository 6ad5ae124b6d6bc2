// Failures travel as exceptions inside the library; api.cpp turns them into a status and a message.
#pragma once

#include <sstream>
#include <string>

#include "lightop.h"

namespace lightop {

struct Error {
  lightop_status status;
  std::string message;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(lightop_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error{status, message.str()};
}

}  // namespace lightop
