target_sources(harken_core PRIVATE params.cpp provider.cpp)
harken_add_kernels(hopper -gencode=arch=compute_90a,code=sm_90a kDecode kLean kPlain kGeneral)
