#include "providers/hopper/short.cuh"

namespace harken::hopper {

template void launch_short<HARKEN_BFLOAT16>(size_t, const Params&, cudaStream_t);
template void launch_short<HARKEN_FLOAT16>(size_t, const Params&, cudaStream_t);

}  // namespace harken::hopper
