# NVIDIA as the vendor: turns CUDA on, and sets HARKEN_CUDA and the architectures.

if(NOT HARKEN_ARCHS MATCHES "^(all|((75|[89][0-9]|1[0-9][0-9]|90a)([,;]|$))*)$")
  message(FATAL_ERROR "HARKEN_ARCHS is ${HARKEN_ARCHS}; expected all, or architectures from 75 on, such as 80,90a")
endif()

include(cmake/nvcc.cmake)
if(harken_gpu_problem)
  string(APPEND harken_gpu_problem ". Install nvcc ${harken_oldest_nvcc} or later, or name it in CUDACXX")
  set(HARKEN_GPU OFF)
  return()
endif()
set(HARKEN_CUDA ON)
set(harken_gpu_runtime CUDA::cudart_static)

# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(HARKEN_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Werror>")
  set(CMAKE_CUDA_COMPILER_LAUNCHER bash ${PROJECT_SOURCE_DIR}/cmake/strict-nvcc.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()

# As numbers, in ascending order. sm_86 and sm_89 run sm_80's code.
set(harken_least_arch 75)
string(REGEX MATCHALL "[0-9]+" harken_archs "${HARKEN_ARCHS}")
if(HARKEN_ARCHS STREQUAL "all")
  set(harken_archs 75 80 90 100 120)
  # Half the size that the wheel's own compression leaves. Every driver that nvcc 12.9 needs can read it.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--compress-mode=size>")
elseif(NOT harken_archs AND CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
  string(REGEX MATCHALL "[0-9]+" present "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
  foreach(arch IN LISTS present)
    if(arch LESS harken_least_arch)
      message(STATUS "harken: leaving out this machine's sm_${arch}, which is older than sm_${harken_least_arch}")
    else()
      list(APPEND harken_archs ${arch})
    endif()
  endforeach()
endif()
# Without a GPU to go by, a build serves them all. It leaves most of the compiling for each chip to the driver.
if(NOT harken_archs)
  set(harken_archs 75 80 90)
  set(harken_mostly_ptx ON)
endif()
list(REMOVE_DUPLICATES harken_archs)
list(SORT harken_archs COMPARE NATURAL)
list(GET harken_archs 0 harken_oldest_arch)

# nvcc's option for code that runs on the architectures from `least` on. The oldest one's PTX serves all other chips.
function(harken_cuda_code least option_variable oldest_variable)
  foreach(arch IN LISTS harken_archs)
    if(arch GREATER_EQUAL least)
      list(APPEND archs ${arch})
    endif()
  endforeach()
  list(GET archs 0 oldest)
  if(harken_mostly_ptx) # Only the code for tensor cores gets a binary.
    list(FILTER archs INCLUDE REGEX "^${least}$")
  endif()
  set(binaries "")
  foreach(arch IN LISTS archs)
    string(APPEND binaries sm_${arch},)
  endforeach()
  set(${option_variable} "--generate-code=arch=compute_${oldest},code=[${binaries}compute_${oldest}]" PARENT_SCOPE)
  set(${oldest_variable} ${oldest} PARENT_SCOPE)
endfunction()

# A tensor-core provider's kernels, with a source for each type and instance so that they compile side by side.
function(harken_add_kernels provider code)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS instances.hpp)
  file(STRINGS instances.hpp instances REGEX "^ *Instance{\"")
  list(TRANSFORM instances REPLACE "^ *Instance{\"([a-z0-9_]+)\".*" "\\1")
  foreach(type BFLOAT16 FLOAT16)
    foreach(instance IN LISTS instances)
      if(instance MATCHES "^fp8_" AND type STREQUAL "BFLOAT16")
        continue()
      endif()
      list(FIND instances ${instance} index)
      set(source ${CMAKE_CURRENT_BINARY_DIR}/forward_${instance}_${type}.cu)
      file(CONFIGURE OUTPUT ${source} CONTENT [[
#include "providers/@provider@/forward/kernel.cuh"
namespace harken::tensor_core::@provider@ {
template void launch_forward<HARKEN_@type@, @index@>(size_t, const Params&, unsigned, cudaStream_t);
}
]] @ONLY)
      list(APPEND sources ${source})
    endforeach()
    set(source ${CMAKE_CURRENT_BINARY_DIR}/backward_${type}.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT [[
#include "providers/@provider@/backward/kernel.cuh"
namespace harken::tensor_core::@provider@ {
template void launch_backward<HARKEN_@type@, false>(size_t, const BackwardParams&, cudaStream_t);
template void launch_backward<HARKEN_@type@, true>(size_t, const BackwardParams&, cudaStream_t);
}
]] @ONLY)
    list(APPEND sources ${source})
  endforeach()
  target_sources(harken_core PRIVATE ${sources})
  set_source_files_properties(${sources} TARGET_DIRECTORY harken_core PROPERTIES COMPILE_OPTIONS ${code})
endfunction()
