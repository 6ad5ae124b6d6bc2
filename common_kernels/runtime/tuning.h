// The core's side of `lightop tune`. Ops only read its choices, from a file that is loaded once.
//
// The file's first line is kTuningHeader. Each other line is a problem's key and then a tactic's name. Whatever is
// missing or not understood leaves the choice to the op's rule. `lightop tune` writes it.
#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

#include "runtime/portable.h"

namespace lightop::tuning {

constexpr const char* kTuningHeader = "lightop tuning 1";
constexpr size_t kMostFileBytes = 4 << 20;

using Fields = std::initializer_list<std::pair<const char*, int64_t>>;

// False unless there are choices, or a tuner is at work. Ops then need not describe their problems.
bool has_a_say();

// An index into `tactics`, which is 0 for a problem that was never tuned.
size_t choose(const char* kernel, Dtype dtype, Fields problem, const lightop_context& context,
              const std::vector<const char*>& tactics);

}  // namespace lightop::tuning

// For the tuner alone, and not part of the C ABI. This thread's calls run the named tactic, or fail if it cannot run.
// "" leaves the choice to the rule, and NULL ends the trial. Returns the key of the thread's last call in a trial,
// and then its tactics, a line each.
extern "C" LIGHTOP_API const char* lightop_private_trial(const char* tactic);
