harken_gpu_sources(device_guard.cpp operations.cu platform.cpp provider.cpp)
