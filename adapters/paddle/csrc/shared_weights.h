// Lets predictors share the parameters that the passes make. A clone runs the passes again, and makes equal ones.
#pragma once

#include <cstring>
#include <map>
#include <mutex>
#include <string_view>

#include "paddle/phi/core/dense_tensor.h"

namespace lightop::passes {

// Gives a dense tensor on the CPU the memory of an earlier one with the same bytes, if that is still alive. Neither may
// ever be written.
inline void share_memory_with_equal(phi::DenseTensor& tensor) {
  constexpr size_t kFewBytes = 4096;
  const size_t bytes = tensor.numel() * phi::SizeOf(tensor.dtype());
  if (bytes < kFewBytes) return;
  const std::pair key(bytes, std::hash<std::string_view>()({static_cast<const char*>(tensor.data()), bytes}));

  static std::map<std::pair<size_t, size_t>, std::weak_ptr<phi::Allocation>> known;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (auto entry = known.begin(); entry != known.end();)
    entry = entry->second.expired() ? known.erase(entry) : std::next(entry);
  const std::shared_ptr<phi::Allocation> earlier = known[key].lock();
  if (earlier && std::memcmp(earlier->ptr(), tensor.data(), bytes) == 0) {
    tensor.ResetHolder(earlier);
  } else {
    known[key] = tensor.Holder();
  }
}

}  // namespace lightop::passes
