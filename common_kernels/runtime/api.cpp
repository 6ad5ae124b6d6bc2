// The functions of lightop.h. No exception passes this file.
#include <cstdio>
#include <exception>

#include "runtime/dispatch.h"
#include "runtime/inference.h"
#include "runtime/teller.h"

#ifdef LIGHTOP_WITH_CUDA
#include "gpu/device.h"
#endif

namespace lightop {
namespace {

thread_local char last_error[1024];

template <class Body>
lightop_status guarded(const lightop_call* call, Body body) noexcept {
  auto report = [&](lightop_status status, const char* message) {
    const bool named = call && call->struct_size >= sizeof *call && call->op;
    std::snprintf(last_error, sizeof last_error, "lightop%s%s: %s", named ? "." : "", named ? call->op : "", message);
    return status;
  };
  try {
    body();
    return LIGHTOP_OK;
  } catch (const Error& error) {
    return report(error.status, error.message.c_str());
  } catch (const WorkspaceImpossible&) {
    return report(LIGHTOP_INVALID_VALUE, "these shapes would need a workspace of over 2^62 bytes");
  } catch (const std::exception& error) {
    return report(LIGHTOP_FAILED, error.what());
  }
}

void infer(const Call& call, Inference::Mode mode) {
  Inference inference(call, mode);
  call.op().infer(call, inference);
}

const lightop_context& checked_context(const lightop_context* context) {
  static const lightop_context calling_thread{};
  if (!context) return calling_thread;
  require_struct(context, sizeof *context, "lightop_context");
  require_back_end(context->device);
  return *context;
}

void verify(Call& call) {
  call.require_known_inputs();
  infer(call, Inference::kVerifyOutputs);
  call.bound_strides();
}

// An empty tensor's other extents may be huge, and a kernel would step through them or take room for them.
bool has_nothing_to_write(const Call& call, const lightop_context& context) {
  if (call.writes_anything()) return false;
  if (context.device == LIGHTOP_CPU) chosen_cpu_isa(context);  // a wrong one is refused all the same
  return true;
}

size_t workspace_needed(const Call& call, const lightop_context& context) {
  if (has_nothing_to_write(call, context)) return 0;
  Launch sizing(context, Launch::kSizing);
  call.op().launch(call, sizing);
  return sizing.workspace_needed();
}

void run(Call& call, const lightop_context& context) {
  verify(call);
  call.require_data();
  if (has_nothing_to_write(call, context)) return;
#ifdef LIGHTOP_WITH_CUDA
  const gpu::DeviceGuard guard(context);
#endif
  Launch launch(context, Launch::kRunning);
  try {
    call.op().launch(call, launch);
  } catch (const WorkspaceTooSmall&) {
    fail(LIGHTOP_INVALID_VALUE, "the workspace must have ", workspace_needed(call, context), " bytes, got ",
         launch.workspace_given());
  }
}

}  // namespace
}  // namespace lightop

using namespace lightop;

lightop_status lightop_infer(const lightop_call* call) {
  return guarded(call, [&] { infer(Call(call), Inference::kDescribeOutputs); });
}

lightop_status lightop_workspace_size(const lightop_call* call, const lightop_context* context, size_t* bytes) {
  return guarded(call, [&] {
    if (!bytes) fail(LIGHTOP_INVALID_VALUE, "bytes is NULL");
    const lightop_context& where = checked_context(context);
    Call checked(call);
    verify(checked);
    *bytes = workspace_needed(checked, where);
  });
}

lightop_status lightop_run(const lightop_call* call, const lightop_context* context) {
  return guarded(call, [&] {
    const lightop_context& where = checked_context(context);
    Call checked(call);
    run(checked, where);
  });
}

lightop_status lightop_tell(const lightop_call* call, int32_t device, lightop_verdict* verdict) {
  return guarded(call, [&] {
    require_struct(verdict, sizeof *verdict, "lightop_verdict");
    Verdict found{};
    const lightop_status status = guarded(call, [&] {
      const Call checked(call);
      infer(checked, Inference::kInputsOnly);
      require_back_end(device);
      found = checked.op().tell(checked, device);
    });
    verdict->supported = found.supported;
    verdict->profitable = found.profitable;
    std::snprintf(verdict->reason, sizeof verdict->reason, "%.511s", status == LIGHTOP_OK ? found.reason : last_error);
  });
}

const char* lightop_last_error(void) { return last_error; }

const char* lightop_version(void) { return LIGHTOP_VERSION; }

const char* lightop_cuda_archs(void) { return LIGHTOP_CUDA_ARCHS; }

lightop_status lightop_check_cuda_device([[maybe_unused]] int32_t device_index) {
  return guarded(nullptr, [&] {
    require_back_end(LIGHTOP_CUDA);
#ifdef LIGHTOP_WITH_CUDA
    gpu::device_info(device_index);
#endif
  });
}

int32_t lightop_cpu_isa(void) { return widest_cpu_isa(); }
