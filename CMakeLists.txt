cmake_minimum_required(VERSION 3.25)
project(harken VERSION 0.2.0 LANGUAGES C CXX)

# pip has no short way to pass -D, so what prunes a build may come from the environment too.
set(HARKEN_PROVIDERS "$ENV{HARKEN_PROVIDERS}" CACHE STRING "Providers to build; empty means all that can be built")
set(HARKEN_ARCHS "$ENV{HARKEN_ARCHS}" CACHE STRING "GPU architectures to build for, or all; empty means the GPUs present, else code that serves any")
set(HARKEN_VENDOR "$ENV{HARKEN_VENDOR}" CACHE STRING "cuda, hip, musa, metax, iluvatar or emulator; empty means cuda")
set(HARKEN_VENDOR_ROOT "$ENV{HARKEN_VENDOR_ROOT}" CACHE PATH "The toolkit of a vendor other than cuda, if it is elsewhere")
option(HARKEN_SMOKE "Build only the kernel variants that the smoke tests need" "$ENV{HARKEN_SMOKE}")
option(HARKEN_PYTHON "Build the Python extension" OFF)
option(HARKEN_MANYLINUX "Make the Python extension fit for a manylinux wheel" OFF)
option(HARKEN_TESTS "Build the C++ tests" OFF)
option(HARKEN_WERROR "Fail on warnings, register spills and ptxas's performance notes" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;$<$<BOOL:${HARKEN_WERROR}>:-Werror>>")

include(cmake/providers.cmake)
if(NOT HARKEN_VENDOR)
  set(HARKEN_VENDOR cuda)
endif()
# What DLPack and PyTorch call the vendor's devices, unless it says otherwise.
set(harken_gpu_type 2)
set(harken_gpu_name cuda)
if(harken_wants_gpu)
  include(cmake/vendors.cmake)
endif()

add_library(harken_core STATIC
  src/core/c_api.cpp
  src/core/check_overlap.cpp
  src/core/check_values.cpp
  src/core/dispatch.cpp
  src/core/interrupt.cpp
  src/core/message.cpp
  src/core/overlap.cpp
  src/core/plan.cpp
  src/core/registry.cpp
  src/core/validate.cpp
  src/core/validate_masks.cpp
  src/core/validate_rows.cpp
  src/core/validate_training.cpp
  src/core/validate_types.cpp)
target_include_directories(harken_core PUBLIC include src)
target_link_libraries(harken_core PUBLIC ${CMAKE_DL_LIBS})
set_source_files_properties(src/core/c_api.cpp src/core/registry.cpp PROPERTIES
  COMPILE_DEFINITIONS HARKEN_VERSION="${PROJECT_VERSION}")
if(HARKEN_SMOKE)
  target_compile_definitions(harken_core PUBLIC HARKEN_SMOKE)
endif()
target_compile_definitions(harken_core PUBLIC HARKEN_GPU_TYPE=${harken_gpu_type} HARKEN_GPU_NAME="${harken_gpu_name}")
if(HARKEN_GPU)
  target_sources(harken_core PRIVATE ${harken_vendor_sources})
  target_compile_definitions(harken_core PUBLIC HARKEN_VENDOR_HEADER="${harken_vendor_header}")
  target_link_libraries(harken_core PUBLIC ${harken_gpu_runtime})
  add_subdirectory(src/gpu)
endif()

harken_add_provider(reference)
harken_add_provider(cpu)
harken_add_provider(hopper GPU CUDA_ARCHS "^90$")
harken_add_provider(ampere GPU CUDA_ARCHS "^([89].|...)$")
harken_add_provider(portable GPU)
harken_write_registry()
if(harken_built_providers MATCHES "hopper|ampere")
  add_subdirectory(src/gpu/tensor_core)
endif()

add_library(harken SHARED $<TARGET_OBJECTS:harken_core>)
add_library(harken::harken ALIAS harken)
target_include_directories(harken PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(harken PRIVATE harken_core)
# It cannot be unloaded, because CUDA calls it when a captured graph is destroyed.
target_link_options(harken PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
  LINKER:-z,defs LINKER:-z,nodelete)
set_target_properties(harken PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
include(cmake/install.cmake)

if(HARKEN_PYTHON)
  add_subdirectory(python/binding)
  if(HARKEN_MANYLINUX)
    include(cmake/manylinux.cmake)
  endif()
endif()
if(HARKEN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
