find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3 CONFIG REQUIRED)

# DLPack's makers ship its header in apache-tvm-ffi. Nothing else of that package is used, so it is not imported.
execute_process(COMMAND "${Python_EXECUTABLE}" -c
  "import importlib.util as u; s = u.find_spec('tvm_ffi'); print(s.submodule_search_locations[0] if s else '')"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${tvm_ffi}/include NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
if(NOT DLPACK_INCLUDE_DIR)
  message(FATAL_ERROR "dlpack/dlpack.h is missing: pip install apache-tvm-ffi, or set DLPACK_INCLUDE_DIR")
endif()

# Split mode keeps to the stable ABI of Python 3.10, so one wheel serves every later Python.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
  module.cpp read_call.cpp results.cpp tensors.cpp)
target_include_directories(_native SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(_native PRIVATE harken_core)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION harken COMPONENT python)
