set(kernels backward/finish.cu backward/prepare.cu backward/step_lists.cu large_head/list_backward.cu
  large_head/wide_queries.cu mask/cells.cu signed_weights.cu)
set(products backward/mask_gradient.cu large_head/backward.cu large_head/gather_backward.cu)
target_sources(harken_core PRIVATE backward/params.cpp large_head/launch.cpp launch.cpp prefixes/plan.cpp provider.cpp
  ${kernels} ${products})
harken_cuda_code(80 code oldest)
set_source_files_properties(${kernels} TARGET_DIRECTORY harken_core PROPERTIES COMPILE_OPTIONS "-fmad=false;${code}")
set_source_files_properties(${products} TARGET_DIRECTORY harken_core PROPERTIES COMPILE_OPTIONS ${code})
