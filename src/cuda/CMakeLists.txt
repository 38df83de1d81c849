target_sources(harken_core PRIVATE backward.cpp control_blocks.cpp launch.cpp provider.cpp)
harken_gpu_sources(backward_finish.cu backward_prepare.cu signed_weights.cu)
