#include "attention/sm90/backward.cuh"

namespace lightop::attention::hopper {

template void enqueue_key_side<LIGHTOP_BFLOAT16>(const Form&, const Job&, const Launch&);

}  // namespace lightop::attention::hopper
