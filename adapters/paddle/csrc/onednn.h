// Runs a primitive of the oneDNN that Paddle has loaded, on plain float32 memory.
//
// A primitive is made for each call: oneDNN caches its compiled kernels itself, and finds one in 5 microseconds.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "pass_ops.h"

// The C API of oneDNN 3, whose headers the wheel lacks. Its handles are opaque. Weak, because some wheels have none.
#define LIGHTOP_ONEDNN extern "C" __attribute__((weak, visibility("default")))

namespace lightop::onednn {

using Handle = void*;
using Dims = const int64_t*;
struct Argument {
  int role;
  Handle memory;
};

enum { kCpu = 1, kInOrder = 1, kFloat32 = 3, kAnyLayout = 1, kInference = 96 };
enum { kDirectConvolution = 1, kDirectDeconvolution = 10 };
enum { kSource = 1, kResult = 17, kWeights = 33, kLayoutOfArgument = 255 };

LIGHTOP_ONEDNN int dnnl_engine_create(Handle*, int kind, size_t index);
LIGHTOP_ONEDNN int dnnl_stream_create(Handle*, Handle engine, unsigned flags);
LIGHTOP_ONEDNN int dnnl_stream_wait(Handle);
LIGHTOP_ONEDNN int dnnl_stream_destroy(Handle);
LIGHTOP_ONEDNN int dnnl_memory_desc_create_with_strides(Handle*, int rank, Dims shape, int dtype, Dims strides);
LIGHTOP_ONEDNN int dnnl_memory_desc_create_with_tag(Handle*, int rank, Dims shape, int dtype, int tag);
LIGHTOP_ONEDNN int dnnl_memory_desc_clone(Handle*, Handle);
LIGHTOP_ONEDNN int dnnl_memory_desc_equal(Handle, Handle);
LIGHTOP_ONEDNN size_t dnnl_memory_desc_get_size(Handle);
LIGHTOP_ONEDNN int dnnl_memory_desc_destroy(Handle);
LIGHTOP_ONEDNN int dnnl_memory_create(Handle*, Handle layout, Handle engine, void* data);
LIGHTOP_ONEDNN int dnnl_memory_destroy(Handle);
LIGHTOP_ONEDNN int dnnl_convolution_forward_primitive_desc_create(Handle*, Handle engine, int propagation,
                                                                  int algorithm, Handle x, Handle weight, Handle bias,
                                                                  Handle y, Dims strides, Dims gaps, Dims before,
                                                                  Dims after, Handle options);
LIGHTOP_ONEDNN decltype(dnnl_convolution_forward_primitive_desc_create)
    dnnl_deconvolution_forward_primitive_desc_create;
LIGHTOP_ONEDNN int dnnl_matmul_primitive_desc_create(Handle*, Handle engine, Handle a, Handle b, Handle bias, Handle y,
                                                     Handle options);
LIGHTOP_ONEDNN int dnnl_eltwise_forward_primitive_desc_create(Handle*, Handle engine, int propagation, int algorithm,
                                                              Handle x, Handle y, float alpha, float beta,
                                                              Handle options);
LIGHTOP_ONEDNN int dnnl_reorder_primitive_desc_create(Handle*, Handle from, Handle from_engine, Handle to,
                                                      Handle to_engine, Handle options);
LIGHTOP_ONEDNN Handle dnnl_primitive_desc_query_md(Handle plan, int what, int index);
LIGHTOP_ONEDNN int dnnl_primitive_desc_destroy(Handle);
LIGHTOP_ONEDNN int dnnl_primitive_create(Handle*, Handle plan);
LIGHTOP_ONEDNN int dnnl_primitive_execute(Handle, Handle stream, int count, const Argument*);
LIGHTOP_ONEDNN int dnnl_primitive_destroy(Handle);
LIGHTOP_ONEDNN int dnnl_sgemm(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k, float alpha,
                              const float* a, int64_t a_step, const float* b, int64_t b_step, float beta, float* y,
                              int64_t y_step);
#undef LIGHTOP_ONEDNN

using pass_ops::Ints;
using Owned = std::shared_ptr<void>;

inline void check(int status) {
  if (status != 0) PADDLE_THROW(common::errors::External("lightop: oneDNN failed with status %d", status));
}

template <class Create, class... Arguments>
Owned make(int (*destroy)(Handle), Create create, Arguments... arguments) {
  Handle handle;
  check(create(&handle, arguments...));
  return Owned(handle, destroy);
}

inline Handle engine() {
  static const Handle cpu = [] {
    pass_ops::require(dnnl_engine_create, "this model was optimised with oneDNN on, and this Paddle has no oneDNN");
    Handle made;
    check(dnnl_engine_create(&made, kCpu, 0));
    return made;
  }();
  return cpu;
}

// Plain memory, with the axes in oneDNN's order.
struct View {
  View(float* data, Ints extents) : data(data), shape(std::move(extents)), strides(shape.size(), 1) {
    for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  }

  void swap_axes(size_t a, size_t b) { std::swap(shape[a], shape[b]), std::swap(strides[a], strides[b]); }

  Owned layout() const {
    return make(dnnl_memory_desc_destroy, dnnl_memory_desc_create_with_strides, shape.size(), shape.data(), kFloat32,
                strides.data());
  }

  // Leaves the choice to the primitive.
  Owned any_layout() const {
    return make(dnnl_memory_desc_destroy, dnnl_memory_desc_create_with_tag, shape.size(), shape.data(), kFloat32,
                kAnyLayout);
  }

  float* data;
  Ints shape, strides;
  std::shared_ptr<phi::Allocation> constant_memory;  // set if the data never changes
};

// What oneDNN calls a primitive descriptor.
template <class Create, class... Arguments>
Owned plan(Create create, Arguments... arguments) {
  return make(dnnl_primitive_desc_destroy, create, arguments..., Handle());
}

struct Operand {
  int role;
  Handle layout;
  void* data;
};

inline void execute(const Owned& plan, const std::vector<Operand>& operands) {
  std::vector<Owned> memories;
  std::vector<Argument> arguments;
  for (const Operand& operand : operands) {
    memories.push_back(make(dnnl_memory_destroy, dnnl_memory_create, operand.layout, engine(), operand.data));
    arguments.push_back({operand.role, memories.back().get()});
  }
  const Owned primitive = make(dnnl_primitive_destroy, dnnl_primitive_create, plan.get());
  const Owned stream = make(dnnl_stream_destroy, dnnl_stream_create, engine(), kInOrder);
  check(dnnl_primitive_execute(primitive.get(), stream.get(), arguments.size(), arguments.data()));
  check(dnnl_stream_wait(stream.get()));
}

inline void reorder(const Operand& from, const Operand& to) {
  execute(plan(dnnl_reorder_primitive_desc_create, from.layout, engine(), to.layout, engine()),
          {{kSource, from.layout, from.data}, {kResult, to.layout, to.data}});
}

inline paddle::Tensor memory_for(Handle layout) {
  return RecycledMemory::empty({static_cast<int64_t>(dnnl_memory_desc_get_size(layout))}, DataType::UINT8);
}

inline paddle::Tensor reordered(const Operand& plain, Handle wanted) {
  paddle::Tensor copy = memory_for(wanted);
  reorder(plain, {plain.role, wanted, copy.data()});
  return copy;
}

// Reorders a constant once for each layout. The copies of constants that have been freed go when the next is made.
inline paddle::Tensor reordered_once(const View& view, const Operand& plain, Handle wanted) {
  struct Copy {
    std::weak_ptr<phi::Allocation> original;
    const float* data;
    Ints strides;
    Owned layout;
    paddle::Tensor tensor;
  };
  static auto* const copies = new std::list<Copy>;  // never destroyed, because oneDNN may go first
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (const Copy& copy : *copies) {
    const bool is_of_view = copy.data == view.data && copy.strides == view.strides && !copy.original.expired();
    if (is_of_view && dnnl_memory_desc_equal(copy.layout.get(), wanted)) return copy.tensor;
  }
  copies->remove_if([](const Copy& copy) { return copy.original.expired(); });
  const Owned layout = make(dnnl_memory_desc_destroy, dnnl_memory_desc_clone, wanted);
  copies->push_back({view.constant_memory, view.data, view.strides, layout, reordered(plain, wanted)});
  return copies->back().tensor;
}

// Where the plan wants a layout of its own, it gets a copy that the program never sees. The result comes last.
inline void run(const Owned& plan, const std::vector<std::pair<int, View>>& views) {
  std::vector<Owned> layouts;
  std::vector<paddle::Tensor> copies;
  std::vector<Operand> operands;
  Operand plain{};
  for (const auto& [role, view] : views) {
    plain = {role, layouts.emplace_back(view.layout()).get(), view.data};
    const Handle wanted = dnnl_primitive_desc_query_md(plan.get(), kLayoutOfArgument, role);
    Operand& operand = operands.emplace_back(Operand{role, wanted, view.data});
    if (dnnl_memory_desc_equal(wanted, plain.layout)) continue;
    copies.push_back(role == kResult        ? memory_for(wanted)
                     : view.constant_memory ? reordered_once(view, plain, wanted)
                                            : reordered(plain, wanted));
    operand.data = copies.back().data();
  }
  execute(plan, operands);
  if (operands.back().data != plain.data) reorder(operands.back(), plain);
}

}  // namespace lightop::onednn
