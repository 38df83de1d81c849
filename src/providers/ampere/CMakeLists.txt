target_sources(harken_core PRIVATE provider.cpp)
harken_cuda_code(80 code oldest)
set_source_files_properties(provider.cpp TARGET_DIRECTORY harken_core PROPERTIES
  COMPILE_DEFINITIONS HARKEN_OLDEST_ARCH=${oldest})

harken_add_kernels(ampere ${code})
