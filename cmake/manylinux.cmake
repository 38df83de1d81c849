# What the extension needs to load on any Linux with glibc 2.28 or later, beside a compiler for that glibc.

target_sources(harken_core PRIVATE ${CMAKE_CURRENT_LIST_DIR}/manylinux/newer_libstdcxx.cpp)

# The wheel brings libgomp under its usual name, as PyTorch's does, so whichever copy loads first serves both. auditwheel
# would rename it, and the process would have two pools of threads.
if("cpu" IN_LIST harken_built_providers)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so
    OUTPUT_VARIABLE link OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(REAL_PATH ${link} libgomp)
  install(PROGRAMS ${libgomp} DESTINATION harken/lib RENAME libgomp.so.1 COMPONENT python)
  install(FILES ${CMAKE_CURRENT_LIST_DIR}/manylinux/libgomp.license DESTINATION harken/lib COMPONENT python)
endif()

# INSTALL_RPATH would keep the folder of the build machine that conda-forge's compiler appends.
cmake_path(GET Python_EXECUTABLE PARENT_PATH scripts)
find_program(patchelf patchelf HINTS ${scripts} NO_CACHE REQUIRED)
install(CODE "execute_process(COMMAND [[${patchelf}]] --set-rpath [[$ORIGIN/lib]]
  \"\${CMAKE_INSTALL_PREFIX}/harken/$<TARGET_FILE_NAME:_native>\" COMMAND_ERROR_IS_FATAL ANY)" COMPONENT python)
