# Built against an installed harken: cmake -S examples/native -B build/examples -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.25)
project(harken_examples LANGUAGES C CXX)
find_package(harken 0.1 REQUIRED)

add_executable(packed packed.c)
target_link_libraries(packed PRIVATE harken::harken)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  add_executable(serve serve.cu)
  target_compile_features(serve PRIVATE cuda_std_17)
  target_link_libraries(serve PRIVATE harken::harken)
endif()
