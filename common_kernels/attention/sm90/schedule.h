// Chooses the kernel for a pass, and orders its tasks.
#pragma once

#include "attention/sm90/job.h"

namespace lightop::attention::hopper {

Form form_of(Pass pass, const AttentionPlan& plan, const Launch& launch);

// A schedule that is fixed gives each team the same tasks every time, in runs that keep to few heads.
Schedule schedule_of(const Form& form, const AttentionPlan& plan, bool is_fixed, Launch& launch);

}  // namespace lightop::attention::hopper
