#include "replay.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/randint.h>
#include <c10/util/hash.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/object_ptr.h>

#include <bit>
#include <span>

namespace lightop {
namespace {

using Arguments = std::span<PyObject* const>;  // the layer, and then the step's

// All that a step may depend on.
class Facts {
 public:
  // Returns false if they do not describe the call.
  bool read(Arguments arguments) {
    static PyObject* const kTraining = PyUnicode_InternFromString("training");
    // Under hooks on saved tensors, only the attempt can notice a write to one.
    if (at::impl::torch_function_mode_enabled() || at::SavedTensorDefaultHooks::get_hooks()) return false;
    const THPObjectPtr training(PyObject_GetAttr(arguments[0], kTraining));
    if (!training) throw python_error();
    add(training.get() == Py_True, at::GradMode::is_enabled());
    for (const c10::DeviceType device : {at::kCPU, at::kCUDA})
      add(at::autocast::is_autocast_enabled(device), at::autocast::get_autocast_dtype(device));
    return std::all_of(arguments.begin() + 1, arguments.end(), [this](PyObject* each) { return read_value(each); });
  }

  size_t hash() const { return hash_; }
  bool operator==(const Facts& other) const { return words_ == other.words_; }

 private:
  template <class... Words>
  void add(Words... words) {
    (words_.push_back(static_cast<int64_t>(words)), ...);
    ((hash_ = c10::hash_combine(hash_, static_cast<size_t>(words))), ...);
  }

  bool read_value(PyObject* value) {
    add(reinterpret_cast<intptr_t>(Py_TYPE(value)));
    if (THPVariable_CheckExact(value)) return read_tensor(THPVariable_Unpack(value));
    if (value == Py_None || PyBool_Check(value) || THPDtype_Check(value)) {
      add(reinterpret_cast<intptr_t>(value));
    } else if (PyFloat_CheckExact(value)) {
      add(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      add(PyLong_AsLongLongAndOverflow(value, &overflow));
      return overflow == 0;
    } else if (PyUnicode_CheckExact(value)) {
      add(PyObject_Hash(value));
    } else if (PyTuple_Check(value)) {
      add(PyTuple_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
        if (!read_value(PyTuple_GET_ITEM(value, i))) return false;
      }
    } else {
      return false;
    }
    return true;
  }

  bool read_tensor(const at::Tensor& tensor) {
    if (tensor.is_nested() || tensor.layout() != at::kStrided ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
      return false;
    add(tensor.key_set().raw_repr(), tensor.scalar_type(), tensor.get_device(), tensor.requires_grad(), tensor.dim());
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) add(tensor.sizes()[axis], tensor.strides()[axis]);
    return true;
  }

  c10::SmallVector<int64_t, 80> words_;
  size_t hash_ = 0;
};

// What a step did while it ran.
struct Notes {
  std::optional<Operator> target;
  int calls = 0, seeds = 0;
  c10::Stack arguments;
  at::Tensor seed;
  THPObjectPtr outputs;
};
thread_local Notes* current_notes = nullptr;

// The same for any call with these facts.
struct Plan {
  struct Input {
    size_t place, argument;
  };

  // Returns false if the step did something that cannot be repeated so.
  bool learn(Notes& notes, Arguments arguments, PyObject* result) {
    if (result == Py_None) return notes.calls == 0 && notes.seeds == 0;
    if (notes.calls != 1 || notes.seeds > 1 || !notes.outputs) return false;
    target = notes.target, stack = std::move(notes.arguments);
    for (size_t place = 0; place < stack.size(); ++place) {
      if (stack[place].isTensor() && !learn_input(place, std::move(stack[place]).toTensor(), notes, arguments))
        return false;
    }
    gives_tuple = PyTuple_CheckExact(result);
    const Arguments all(PySequence_Fast_ITEMS(notes.outputs.get()), PyTuple_GET_SIZE(notes.outputs.get()));
    for (PyObject* each :
         gives_tuple ? Arguments(PySequence_Fast_ITEMS(result), PyTuple_GET_SIZE(result)) : Arguments(&result, 1)) {
      outputs.push_back(std::find(all.begin(), all.end(), each) - all.begin());
      if (each == Py_None || outputs.back() == all.size()) return false;
    }
    return !inputs.empty() && seed_place.has_value() == (notes.seeds == 1);
  }

  bool learn_input(size_t place, const at::Tensor& tensor, const Notes& notes, Arguments arguments) {
    if (tensor.is_same(notes.seed)) return seed_place = place, true;
    int found = 0;
    for (size_t i = 1; i < arguments.size(); ++i) {
      if (THPVariable_CheckExact(arguments[i]) && THPVariable_Unpack(arguments[i]).is_same(tensor))
        inputs.push_back({place, i}), ++found;
    }
    return found == 1;  // a tensor that is given twice now may not be next time
  }

  PyObject* run(Arguments arguments) const {
    if (!target) Py_RETURN_NONE;
    c10::Stack values = stack;
    for (const auto [place, argument] : inputs) values[place] = THPVariable_Unpack(arguments[argument]);
    {
      const pybind11::gil_scoped_release unlocked;
      if (seed_place) values[*seed_place] = draw_seed(values[inputs[0].place].toTensor().device());
      target->handle().callBoxed(&values);
    }
    if (!gives_tuple) return THPVariable_Wrap(std::move(values[outputs[0]]).toTensor());
    THPObjectPtr results(PyTuple_New(outputs.size()));
    for (size_t i = 0; results && i < outputs.size(); ++i) {
      PyObject* output = THPVariable_Wrap(values[outputs[i]].toTensor());
      if (!output) return nullptr;
      PyTuple_SET_ITEM(results.get(), i, output);
    }
    return results.release();
  }

  Facts facts;
  long needed_bits = 0;
  std::optional<Operator> target;  // none if the step declines
  c10::Stack stack;                // without the tensors
  std::vector<Input> inputs;
  std::optional<size_t> seed_place;
  std::vector<size_t> outputs;
  bool gives_tuple = false;
};

class Replay {
 public:
  Replay(PyObject* attempt, PyObject* history, long run_bits, long decline_bits)
      : attempt_(Py_NewRef(attempt)), history_(Py_NewRef(history)), run_bits_(run_bits), decline_bits_(decline_bits) {}

  PyObject* call(Arguments arguments) {
    Facts facts;
    if (!facts.read(arguments)) return attempt(arguments, nullptr);
    if (const auto found = plans_.find(facts.hash()); found != plans_.end()) {
      // Another thread may drop it while the op runs.
      const std::shared_ptr<const Plan> plan = found->second;
      if (plan->facts == facts && (plan->needed_bits & ~bits_of(arguments[0])) == 0) return plan->run(arguments);
    }
    Notes notes;
    THPObjectPtr result(attempt(arguments, &notes));
    const auto plan = std::make_shared<Plan>();
    if (result && plan->learn(notes, arguments, result.get())) {
      plan->facts = facts, plan->needed_bits = bits_of(arguments[0]) & (plan->target ? run_bits_ : decline_bits_);
      if (plans_.size() >= kMostPlans) plans_.clear();
      plans_[facts.hash()] = plan;
    }
    return result.release();
  }

 private:
  // Enough for a model's stages at several hundred lengths of input.
  static constexpr size_t kMostPlans = 1024;

  PyObject* attempt(Arguments arguments, Notes* notes) const {
    Notes* const outer = std::exchange(current_notes, notes);
    PyObject* result = PyObject_Vectorcall(attempt_.get(), arguments.data(), arguments.size(), nullptr);
    current_notes = outer;
    return result;
  }

  long bits_of(PyObject* layer) const {
    THPObjectPtr id(PyLong_FromVoidPtr(layer));
    if (!id) throw python_error();
    PyObject* bits = PyDict_GetItem(history_.get(), id.get());
    return bits ? PyLong_AsLong(bits) : 0;
  }

  mutable THPObjectPtr attempt_, history_;
  long run_bits_, decline_bits_;
  std::unordered_map<size_t, std::shared_ptr<const Plan>> plans_;  // by their facts' hash
};

Replay* replay_in(PyObject* capsule) { return static_cast<Replay*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* call_replay(PyObject* capsule, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count > 0, "a step takes its layer first");
  return replay_in(capsule)->call({args, static_cast<size_t>(count)});
  END_HANDLE_TH_ERRORS
}

}  // namespace

PyObject* replaying(PyObject*, PyObject* args) {
  static PyMethodDef method{"step", reinterpret_cast<PyCFunction>(call_replay), METH_FASTCALL, nullptr};
  PyObject *attempt, *history;
  long run_bits, decline_bits;
  if (!PyArg_ParseTuple(args, "OO!ll", &attempt, &PyDict_Type, &history, &run_bits, &decline_bits)) return nullptr;
  THPObjectPtr capsule(PyCapsule_New(new Replay(attempt, history, run_bits, decline_bits), nullptr,
                                     [](PyObject* dying) { delete replay_in(dying); }));
  return capsule ? PyCFunction_New(&method, capsule.get()) : nullptr;
}

void note_call(Operator target, const c10::Stack& arguments) {
  if (current_notes && ++current_notes->calls == 1)
    current_notes->target = target, current_notes->arguments = arguments;
}

void note_outputs(PyObject* outputs) {
  if (current_notes && outputs) current_notes->outputs = Py_NewRef(outputs);
}

void note_seed(const at::Tensor& seed) {
  if (current_notes) current_notes->seed = seed, ++current_notes->seeds;
}

at::Tensor draw_seed(c10::Device device) {
  return at::randint(int64_t{1} << 31, {2}, at::TensorOptions(device).dtype(at::kLong));
}

}  // namespace lightop
