#include "attention/sm90/forward.cuh"

namespace lightop::attention::hopper {

template void enqueue_forward<LIGHTOP_FLOAT16>(const Form&, const Job&, const Launch&);

}  // namespace lightop::attention::hopper
