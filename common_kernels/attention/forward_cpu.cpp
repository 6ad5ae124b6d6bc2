#include "attention/problem.h"
#include "runtime/error.h"
#include "runtime/launch.h"

namespace lightop::LIGHTOP_ISA {

void attention(const AttentionArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, "has no CPU kernel yet"); }
void attention_backward(const AttentionBackwardArgs&, Launch&) { fail(LIGHTOP_UNSUPPORTED, "has no CPU kernel yet"); }

}  // namespace lightop::LIGHTOP_ISA
