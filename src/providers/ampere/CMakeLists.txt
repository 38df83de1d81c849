target_sources(harken_core PRIVATE large_head/kernel.cu prefixes.cu provider.cpp)
harken_cuda_code(80 code oldest)
set_source_files_properties(provider.cpp TARGET_DIRECTORY harken_core PROPERTIES
  COMPILE_DEFINITIONS HARKEN_OLDEST_ARCH=${oldest})
set_source_files_properties(large_head/kernel.cu prefixes.cu TARGET_DIRECTORY harken_core PROPERTIES
  COMPILE_OPTIONS ${code})

harken_add_kernels(ampere ${code})
