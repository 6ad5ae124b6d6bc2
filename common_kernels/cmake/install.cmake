# `cmake --install` for C programs: the library, its header, and the files that CMake and pkg-config find them by.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
string(REPLACE "\"" "" release ${version})
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/lightop)

install(TARGETS lightop EXPORT lightop INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/lightop.h TYPE INCLUDE)
install(EXPORT lightop NAMESPACE lightop:: FILE lightop-config.cmake DESTINATION ${config_folder})
write_basic_package_version_file(lightop-config-version.cmake VERSION ${release} COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/lightop-config-version.cmake DESTINATION ${config_folder})

# Relative paths, because `cmake --install --prefix` can choose the place after this is written.
file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT lightop.pc @ONLY CONTENT [[
Name: lightop
Description: Fused deep-learning operators
Version: @release@
Cflags: -I${pcfiledir}/@headers@
Libs: -L${pcfiledir}/.. -llightop
]])
install(FILES ${PROJECT_BINARY_DIR}/lightop.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
