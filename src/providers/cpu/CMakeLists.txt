find_package(OpenMP REQUIRED COMPONENTS CXX)
target_sources(harken_core PRIVATE backward.cpp forward.cpp prefixes.cpp provider.cpp schedule.cpp threads.cpp)
set_source_files_properties(threads.cpp TARGET_DIRECTORY harken_core PROPERTIES COMPILE_OPTIONS "${OpenMP_CXX_FLAGS}")
# By its usual name, which PyTorch's copy has too: the one that loads first serves both, with one pool of threads.
target_link_libraries(harken_core PRIVATE ${OpenMP_CXX_LIBRARIES})

# Compiles kernel.cpp into `target`, in namespace harken::cpu::<name>, for the instruction set that `header` describes.
# Further arguments are compiler flags.
function(harken_add_cpu_kernel target name header)
  add_library(harken_cpu_${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernel.cpp)
  target_include_directories(harken_cpu_${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(harken_cpu_${name} PRIVATE HARKEN_ISA=${name} HARKEN_ISA_HEADER="${header}")
  # Optimised in every build type: a shared inline function left out of line here could be the copy that the linker
  # keeps for all CPUs. Not contracted, as the same formula must round alike wherever it is inlined.
  target_compile_options(harken_cpu_${name} PRIVATE $<IF:$<CONFIG:Debug>,-O1,-O2> -ffp-contract=off ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:harken_cpu_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(harken_core PRIVATE isa/x86.cpp)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  harken_add_cpu_kernel(harken_core avx512_bf16 providers/cpu/isa/avx512_bf16.hpp ${avx512} -mavx512bf16)
  harken_add_cpu_kernel(harken_core avx512 providers/cpu/isa/avx512.hpp ${avx512})
  harken_add_cpu_kernel(harken_core avx2 providers/cpu/isa/avx2.hpp -mavx2 -mfma -mf16c)
else()
  target_sources(harken_core PRIVATE isa/other.cpp)
endif()
harken_add_cpu_kernel(harken_core baseline providers/cpu/isa/baseline.hpp)
