# What `cmake --install` gives C and C++ programs. The installed tree may be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)

install(TARGETS harken EXPORT harken INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/harken TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/harken)
install(EXPORT harken NAMESPACE harken:: FILE harken-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(harken-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/harken-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT harken.pc CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@headers@

Name: harken
Description: Exact attention for transformers, packed and paged
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lharken
]] @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/harken.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
