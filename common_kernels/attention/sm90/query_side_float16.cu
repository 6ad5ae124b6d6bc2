#include "attention/sm90/backward.cuh"

namespace lightop::attention::hopper {

template void enqueue_query_side<LIGHTOP_FLOAT16>(const Form&, const Job&, const Launch&);

}  // namespace lightop::attention::hopper
