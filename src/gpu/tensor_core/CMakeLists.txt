set(kernels backward/finish.cu backward/prepare.cu signed_weights.cu)
target_sources(harken_core PRIVATE backward/params.cpp launch.cpp provider.cpp ${kernels})
harken_cuda_code(80 code oldest)
set_source_files_properties(${kernels} TARGET_DIRECTORY harken_core PROPERTIES COMPILE_OPTIONS "-fmad=false;${code}")
