find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3 CONFIG REQUIRED)

# Split mode keeps to the stable ABI of Python 3.10, so one wheel serves every later Python.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend module.cpp tensors.cpp)
target_link_libraries(_native PRIVATE harken_core)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION harken COMPONENT python)
