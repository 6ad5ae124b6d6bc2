// What the passes did, for `lightop explain`.
#pragma once

#include <string>
#include <vector>

namespace lightop::passes {

// A line for each finding on this thread's latest program, with tabs between its fields.
inline thread_local std::string report_text;

inline void report(const std::vector<std::string>& fields) {
  for (const std::string& field : fields) report_text += field + (&field == &fields.back() ? "\n" : "\t");
}

}  // namespace lightop::passes
