// Autocast casts each weight when it is first used, at the cost of a launch and of a node each way, and keeps the
// result in a cache. That cache has no way in but its own call of `to`. So each weight is looked up with a dispatch key
// on whose one kernel answers that call, from a cast of all the weights together. Stock operators then find them there.
#include "weight_casts.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/library.h>

#include "adapter.h"

namespace lightop {
namespace {

// PyTorch keeps this key free of kernels, and it comes before autograd's.
constexpr c10::DispatchKey kAnsweringKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

at::Tensor look_up(const at::Tensor& weight) {
  const c10::impl::IncludeDispatchKeyGuard answering(kAnsweringKey);
  const c10::DeviceType device = weight.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), weight, device);
}

// A channels-last weight that is pointwise or depthwise lies as a contiguous one does. Only its strides along axes of
// extent 1 differ, but convolutions choose their layout by those, and DDP compares a gradient's with its weight's.
using Layouts = std::vector<std::pair<size_t, c10::DimVector>>;  // by the weight's place

void restride(const at::Tensor& fresh, at::IntArrayRef strides) {
  fresh.unsafeGetTensorImpl()->set_sizes_and_strides(c10::DimVector(fresh.sizes()), strides);
}

void restride_gradients(torch::autograd::Node& node, Layouts layouts) {
  using torch::autograd::variable_list;
  const auto hook = [layouts = std::move(layouts)](const variable_list& gradients, const variable_list&) {
    variable_list results = gradients;
    for (const auto& [place, strides] : layouts) {
      at::Tensor& each = results[place];
      if (each.defined() && !at::isTensorSubclassLike(each) && each.is_contiguous())
        each = each.as_strided(each.sizes(), strides);
    }
    return results;
  };
  // Compiled autograd lays gradients out by itself.
  node.add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(hook, [](auto&) {}));
}

class Batch {
 public:
  explicit Batch(std::vector<at::Tensor> weights) : weights_(std::move(weights)), casts_(weights_.size()) {}

  ~Batch() { current = nullptr; }

  void put_in_cache() {
    current = this;
    for (asked_ = 0; asked_ < weights_.size(); ++asked_) look_up(weights_[asked_]);
  }

  // The first weight that the cache lacks is cast with those after it.
  at::Tensor answer(at::ScalarType dtype) {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("lightop::cast_together", "");
    if (casts_[asked_].defined()) return casts_[asked_];
    const c10::impl::ExcludeDispatchKeyGuard as_usual(kAnsweringKey);
    const size_t places = op.schema().returns().size(), count = std::min(places, weights_.size() - asked_);
    c10::Stack stack(weights_.begin() + asked_, weights_.begin() + asked_ + count);
    stack.resize(places);
    stack.emplace_back(dtype);
    op.callBoxed(&stack);
    Layouts layouts;
    for (size_t i = 0; i < count; ++i) {
      const at::Tensor &weight = weights_[asked_ + i], &cast = casts_[asked_ + i] = std::move(stack[i]).toTensor();
      if (cast.strides() != weight.strides()) restride(cast, layouts.emplace_back(i, weight.strides()).second);
    }
    if (!layouts.empty() && casts_[asked_].grad_fn()) restride_gradients(*casts_[asked_].grad_fn(), std::move(layouts));
    return casts_[asked_];
  }

  static inline thread_local Batch* current = nullptr;

 private:
  std::vector<at::Tensor> weights_, casts_;
  size_t asked_ = 0;
};

struct NotInCache {};

at::Tensor answer_to(const at::Tensor&, at::ScalarType dtype, bool, bool, std::optional<at::MemoryFormat>) {
  if (!Batch::current) throw NotInCache();
  return Batch::current->answer(dtype);
}

// A cast is contiguous, so the weight must be. A hook on one that goes unused would be given None.
bool can_join(PyObject* item) {
  if (!THPVariable_CheckExact(item)) return false;
  const at::Tensor& weight = THPVariable_Unpack(item);
  if (weight.scalar_type() != at::kFloat || !weight.requires_grad() || !weight.is_leaf() || weight.is_view())
    return false;
  if (weight.layout() != at::kStrided || weight.is_nested() || !(weight.is_cpu() || weight.is_cuda())) return false;
  return at::autocast::is_autocast_enabled(weight.device().type()) && torch::autograd::impl::hooks(weight).empty() &&
         weight.is_contiguous();
}

bool is_cache_in_use() {
  return at::autocast::is_autocast_cache_enabled() && !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericMode, library) { library.impl("to.dtype", answer_to); }

PyObject* lower_weights(PyObject*, PyObject* tensors) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyList_Check(tensors), "lower_weights takes a list");
  std::vector<at::Tensor> weights;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors); ++i) {
    PyObject* item = PyList_GET_ITEM(tensors, i);
    if (can_join(item) && (weights.empty() || THPVariable_Unpack(item).device() == weights[0].device()))
      weights.push_back(THPVariable_Unpack(item));
  }
  if (weights.size() > 1 && is_cache_in_use()) {
    const pybind11::gil_scoped_release unlocked;
    Batch(std::move(weights)).put_in_cache();
  }
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyObject* is_lowered(PyObject*, PyObject* item) {
  HANDLE_TH_ERRORS
  if (!can_join(item) || !is_cache_in_use()) Py_RETURN_FALSE;
  const at::Tensor& weight = THPVariable_Unpack(item);
  bool is_there = false;
  try {
    const pybind11::gil_scoped_release unlocked;
    is_there = look_up(weight).scalar_type() == at::autocast::get_autocast_dtype(weight.device().type());
  } catch (const NotInCache&) {
  }
  return PyBool_FromLong(is_there);
  END_HANDLE_TH_ERRORS
}

}  // namespace lightop
