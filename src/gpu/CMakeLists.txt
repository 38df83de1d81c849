harken_gpu_sources(provider.cpp)
add_subdirectory(ops)
add_subdirectory(runtime)
