target_sources(harken_core PRIVATE backward/params.cpp launch.cpp provider.cpp)
harken_gpu_sources(backward/finish.cu backward/prepare.cu signed_weights.cu)
