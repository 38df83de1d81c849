harken_gpu_sources(cache_writes.cu merge.cu padding.cu)
