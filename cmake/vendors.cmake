# The GPU vendor of a build, and how its compiler is called. Sets HARKEN_GPU, or says why not in harken_gpu_problem.

set(harken_vendor_header ${PROJECT_SOURCE_DIR}/src/gpu/runtime/vendors/${HARKEN_VENDOR}.hpp)
set(harken_oldest_arch 0)
set(harken_built_archs "")
set(HARKEN_GPU ON)

# For a compiler derived from clang. ROOT is where its toolkit is unless HARKEN_VENDOR_ROOT says, and <root> in FLAGS.
function(harken_use_compiler)
  cmake_parse_arguments(vendor "" "ROOT;COMPILER;RUNTIME;ARCH_FLAG;ARCH" "FLAGS" ${ARGN})
  if(HARKEN_VENDOR_ROOT)
    set(vendor_ROOT ${HARKEN_VENDOR_ROOT})
  endif()
  find_program(HARKEN_VENDOR_COMPILER ${vendor_COMPILER} HINTS ${vendor_ROOT} PATH_SUFFIXES bin mxgpu_llvm/bin
    NO_CACHE REQUIRED)
  find_library(HARKEN_VENDOR_RUNTIME ${vendor_RUNTIME} HINTS ${vendor_ROOT} PATH_SUFFIXES lib lib64
    NO_CACHE REQUIRED)
  string(REPLACE "," ";" archs "${HARKEN_ARCHS}")
  if(NOT archs)
    set(archs ${vendor_ARCH})
  endif()
  if(NOT archs MATCHES "generic|native|spirv") # These do not name one chip.
    string(REPLACE ";" "," built "${archs}")
    set(harken_built_archs ${built} PARENT_SCOPE)
  endif()
  list(TRANSFORM archs PREPEND ${vendor_ARCH_FLAG}=)
  list(TRANSFORM vendor_FLAGS REPLACE <root> ${vendor_ROOT})
  set(harken_gpu_command ${HARKEN_VENDOR_COMPILER} ${vendor_FLAGS} ${archs} PARENT_SCOPE)
  set(harken_gpu_runtime ${HARKEN_VENDOR_RUNTIME} PARENT_SCOPE)
endfunction()

if(HARKEN_VENDOR STREQUAL "cuda")
  include(cmake/cuda.cmake)
elseif(HARKEN_VENDOR STREQUAL "hip")
  set(harken_gpu_type 10)
  harken_use_compiler(ROOT /opt/rocm COMPILER hipcc RUNTIME amdhip64 ARCH_FLAG --offload-arch ARCH gfx90a FLAGS -x hip)
  if(HARKEN_PYTHON) # For python/harken/_load_order.py.
    file(TOUCH ${PROJECT_BINARY_DIR}/links-hip)
    install(FILES ${PROJECT_BINARY_DIR}/links-hip DESTINATION harken COMPONENT python)
  endif()
elseif(HARKEN_VENDOR STREQUAL "musa")
  set(harken_gpu_type 12)
  set(harken_gpu_name musa)
  harken_use_compiler(ROOT /usr/local/musa COMPILER mcc RUNTIME musart ARCH_FLAG --cuda-gpu-arch ARCH mp_31
    FLAGS -x musa -mtgpu)
elseif(HARKEN_VENDOR STREQUAL "metax")
  harken_use_compiler(ROOT /opt/maca COMPILER mxcc RUNTIME mcruntime ARCH_FLAG --offload-arch ARCH xcore1000
    FLAGS -x maca --maca-path=<root> -I<root>/include/mcr -I<root>/include/common)
elseif(HARKEN_VENDOR STREQUAL "iluvatar")
  harken_use_compiler(ROOT /usr/local/corex COMPILER clang++ RUNTIME cudart ARCH_FLAG --cuda-gpu-arch ARCH ivcore11
    FLAGS -x ivcore --cuda-path=<root>)
elseif(HARKEN_VENDOR STREQUAL "emulator")
  set(harken_gpu_type 12)
  if(HARKEN_PYTHON) # So that the contract suite can give it CPU tensors.
    set(harken_gpu_type 1)
  endif()
  set(harken_vendor_header ${PROJECT_SOURCE_DIR}/tests/emulator/emulator.hpp)
  set(harken_built_archs emulated)
  set(harken_vendor_sources tests/emulator/emulator.cpp)
else()
  message(FATAL_ERROR "HARKEN_VENDOR is ${HARKEN_VENDOR}; expected cuda, hip, musa, metax, iluvatar or emulator")
endif()

# Adds sources that any vendor compiles. They are not contracted, as a formula must round alike wherever it is inlined.
function(harken_gpu_sources)
  set(oldest HARKEN_OLDEST_ARCH=${harken_oldest_arch})
  set(built HARKEN_BUILT_ARCHS="${harken_built_archs}")
  foreach(source ${ARGN})
    if(harken_gpu_command)
      set(object ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
      add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
        COMMAND ${harken_gpu_command} -std=c++20 -O3 -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing
          -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -include ${harken_vendor_header}
          -DHARKEN_VENDOR_HEADER="${harken_vendor_header}" -DHARKEN_GPU_TYPE=${harken_gpu_type} -D${oldest}
          -D${built} -DHARKEN_VENDOR_COMPILER -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object})
      list(APPEND objects ${object})
      continue()
    endif()
    target_sources(harken_core PRIVATE ${source})
    set_property(SOURCE ${source} TARGET_DIRECTORY harken_core PROPERTY COMPILE_DEFINITIONS ${oldest} ${built})
    if(source MATCHES "\\.cu$" AND HARKEN_CUDA)
      harken_cuda_code(0 code unused)
      set_source_files_properties(${source} TARGET_DIRECTORY harken_core PROPERTIES COMPILE_FLAGS "-fmad=false ${code}")
    elseif(source MATCHES "\\.cu$")
      set_source_files_properties(${source} TARGET_DIRECTORY harken_core PROPERTIES
        LANGUAGE CXX COMPILE_FLAGS "-O1 -ffp-contract=off -fno-strict-aliasing -Wno-unknown-pragmas")
    endif()
  endforeach()
  if(objects)
    cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
    add_custom_target(harken_${folder}_objects DEPENDS ${objects})
    add_dependencies(harken_core harken_${folder}_objects)
    target_sources(harken_core PRIVATE ${objects})
  endif()
endfunction()
