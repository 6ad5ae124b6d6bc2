// What a kernel's host code gets besides its arguments: the workspace, the threads and the stream.
#pragma once

#include <cstddef>

#include "runtime/portable.h"

namespace lightop {

struct WorkspaceTooSmall {};
struct WorkspaceImpossible {};

// Each kernel is entered first to measure its workspace and then to run, so that one piece of code
// decides both. It takes all its scratch memory, returns if sizing(), and only then starts work.
class Launch {
 public:
  enum Mode { kSizing, kRunning };

  Launch(const lightop_context& context, Mode mode) : context_(context), mode_(mode) {}

  const lightop_context& context() const { return context_; }
  bool sizing() const { return mode_ == kSizing; }
  // Includes the slack that lets the caller's workspace have any alignment.
  size_t workspace_needed() const { return taken_ == 0 ? 0 : taken_ + kAlignment; }

  size_t workspace_given() const { return context_.workspace ? context_.workspace_size : 0; }

  // Room for the product of the extents. Give apart those of different tensors, whose product may overflow.
  template <class T, class... Extents>
  T* take(Extents... extents) {
    size_t bytes = ((extents == 0) || ...) ? 0 : sizeof(T);
    if ((__builtin_mul_overflow(bytes, static_cast<size_t>(extents), &bytes) || ...) || bytes > kMostBytes - taken_) {
      throw WorkspaceImpossible{};
    }
    const uintptr_t start = round_up(reinterpret_cast<uintptr_t>(context_.workspace), kAlignment) + taken_;
    taken_ += round_up(bytes, kAlignment);
    if (!sizing() && workspace_needed() > workspace_given()) throw WorkspaceTooSmall{};
    return reinterpret_cast<T*>(start);
  }

  // `task` must not throw: it runs on the framework's threads.
  template <class Task>
  void parallel_for(int64_t count, Task task) const {
    if (count > 1 && context_.parallel_for) {
      const lightop_task call = [](void* closure, int64_t index) { (*static_cast<Task*>(closure))(index); };
      context_.parallel_for(context_.pool, count, call, &task);
    } else {
      for (int64_t index = 0; index < count; ++index) task(index);
    }
  }

 private:
  static constexpr size_t kAlignment = 128, kMostBytes = size_t{1} << 62;

  const lightop_context& context_;
  Mode mode_;
  size_t taken_ = 0;
};

}  // namespace lightop
