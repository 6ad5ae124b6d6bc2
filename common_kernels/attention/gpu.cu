#include "attention/problem.h"
#include "runtime/error.h"
#include "runtime/launch.h"

namespace lightop::gpu {

void attention(const AttentionArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, "has no GPU kernel yet"); }
void attention_backward(const AttentionBackwardArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, "has no GPU kernel yet"); }

}  // namespace lightop::gpu
