cmake_minimum_required(VERSION 3.25)
project(harken_torch LANGUAGES CXX)

set(root ${PROJECT_SOURCE_DIR}/../..)
file(STRINGS ${root}/CMakeLists.txt version REGEX "^project")
string(REGEX MATCH "[0-9]+[0-9.]+" version "${version}")

# pip hides the user's packages from a build through these two variables, and it is the user's PyTorch that we need.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
  ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/describe_torch.py OUTPUT_VARIABLE torch RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch; install PyTorch before this plug-in")
endif()
list(POP_FRONT torch torch_folder torch_version torch_abi vendor)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_library(harken_torch MODULE
  src/aten.cpp src/batch.cpp src/linked.cpp src/plugin.cpp src/resolver.cpp src/signed_weights.cpp)
set_target_properties(harken_torch PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH "$ORIGIN/../torch/lib;${torch_folder}/lib")
target_compile_options(harken_torch PRIVATE -Wall -Wextra -O1)
target_compile_definitions(harken_torch PRIVATE HARKEN_VERSION="${version}" HARKEN_TORCH_VENDOR=${vendor}
  _GLIBCXX_USE_CXX11_ABI=${torch_abi})
target_include_directories(harken_torch PRIVATE ${root}/include ${root}/src)
target_include_directories(harken_torch SYSTEM PRIVATE ${torch_folder}/include)
target_link_directories(harken_torch PRIVATE ${torch_folder}/lib)
# libtorch brings the GPU's operators with it.
target_link_libraries(harken_torch PRIVATE c10 torch_cpu -Wl,--no-as-needed torch ${CMAKE_DL_LIBS})

file(WRITE ${PROJECT_BINARY_DIR}/torch-version.txt ${torch_version})
install(TARGETS harken_torch LIBRARY DESTINATION harken_torch)
install(FILES ${PROJECT_BINARY_DIR}/torch-version.txt DESTINATION harken_torch)
