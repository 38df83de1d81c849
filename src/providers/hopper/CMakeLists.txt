set(code -gencode=arch=compute_90a,code=sm_90a)
target_sources(harken_core PRIVATE params.cpp provider.cpp forward/short_kernel.cu)
set_source_files_properties(forward/short_kernel.cu TARGET_DIRECTORY harken_core PROPERTIES COMPILE_OPTIONS ${code})
harken_add_kernels(hopper ${code})
