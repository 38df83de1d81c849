find_package(GTest REQUIRED)

set(plugin ${PROJECT_SOURCE_DIR}/plugins/torch/src)
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
if(NOT "cpu" IN_LIST harken_built_providers)
  list(FILTER sources EXCLUDE REGEX "/cpu_[^/]*$")
endif()
if(NOT HARKEN_VENDOR STREQUAL "emulator")
  list(FILTER sources EXCLUDE REGEX "/emulated_[^/]*$")
endif()
if("hopper" IN_LIST harken_built_providers)
  file(GLOB hopper_sources CONFIGURE_DEPENDS hopper_*_test.cu)
endif()
add_executable(harken_tests ${sources} ${hopper_sources} ${plugin}/resolver.cpp)
target_include_directories(harken_tests PRIVATE ${plugin})
target_link_libraries(harken_tests PRIVATE harken_core GTest::gmock GTest::gtest_main)
# GoogleMock's templates are slow to optimise, and these tests are quick without it.
target_compile_options(harken_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX,CUDA>:-O0>)
if(NOT HARKEN_PYTHON AND NOT HARKEN_CUDA) # clang-tidy reads the main build's commands, and cannot read GCC's header.
  target_precompile_headers(harken_tests PRIVATE <gmock/gmock.h>)
endif()
add_test(NAME harken_tests COMMAND harken_tests)

if(TARGET harken_cpu_avx512)
  harken_add_cpu_kernel(harken_tests wide_vectors ${CMAKE_CURRENT_SOURCE_DIR}/cpu_wide_vectors.hpp -O1 -Wno-psabi)
endif()
foreach(set avx2 avx512 avx512_bf16)
  if(TARGET harken_cpu_${set})
    add_test(NAME ${set}_code_is_not_shared COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/cpu_symbols_test.sh
      ${CMAKE_NM} ${set} $<TARGET_OBJECTS:harken_cpu_${set}>)
  endif()
endforeach()

# The platform with Moore Threads' policy, on a runtime that has only what MUSA 4 has.
if(HARKEN_VENDOR STREQUAL "emulator")
  add_executable(musa_test ../emulator/musa/musa_test.cpp
    ${PROJECT_SOURCE_DIR}/src/gpu/runtime/platform.cpp ${PROJECT_SOURCE_DIR}/src/gpu/runtime/device_guard.cpp)
  target_include_directories(musa_test PRIVATE ../emulator/musa ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(musa_test PRIVATE HARKEN_VENDOR_HEADER="gpu/runtime/vendors/musa.hpp" HARKEN_BUILT_ARCHS="mp_31")
  target_link_libraries(musa_test PRIVATE GTest::gtest_main)
  add_test(NAME musa_test COMMAND musa_test)
endif()

# Libraries for the resolver of the linked provider, each in a folder as flash-attn's would be.
foreach(kind RIGHT OTHER_SIGNATURE OTHER_NAME)
  add_library(flash_attn_${kind} MODULE tiny_flash_attn.cpp)
  target_compile_definitions(flash_attn_${kind} PRIVATE ${kind})
  set_target_properties(flash_attn_${kind} PROPERTIES
    PREFIX "" OUTPUT_NAME flash_attn_2_cuda.abi3 LIBRARY_OUTPUT_DIRECTORY ${kind} CXX_VISIBILITY_PRESET default)
  add_dependencies(harken_tests flash_attn_${kind})
endforeach()
target_compile_definitions(harken_tests PRIVATE HARKEN_TESTS_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")

add_executable(c_caller c_caller.c)
set_target_properties(c_caller PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(c_caller PRIVATE -Wpedantic)
target_link_libraries(c_caller PRIVATE harken)
add_test(NAME c_caller COMMAND c_caller)

add_test(NAME only_the_c_interface_is_exported COMMAND ${CMAKE_NM} -D --defined-only $<TARGET_FILE:harken>)
set_tests_properties(only_the_c_interface_is_exported PROPERTIES
  PASS_REGULAR_EXPRESSION "^([0-9a-f]+ T harken_[a-z_]+\n)+$")

if(HARKEN_CUDA)
  add_test(NAME strict_nvcc COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/strict_nvcc_test.sh
    ${PROJECT_SOURCE_DIR}/cmake/strict-nvcc.sh ${CMAKE_CUDA_COMPILER})
endif()

# The examples are built with the host's plain compiler, which cannot use a foreign or instrumented library.
if(NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_test(NAME installed_library COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/installed_test.sh
    ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/examples/native $<BOOL:${HARKEN_CUDA}>)
endif()
