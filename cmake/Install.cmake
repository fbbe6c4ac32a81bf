# What find_package(moesaic) finds.

include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/moesaic")
configure_package_config_file(cmake/moesaic-config.cmake.in moesaic-config.cmake INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(moesaic-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS moesaic moesaic_shared EXPORT moesaic-targets)
install(DIRECTORY include/moesaic TYPE INCLUDE)
install(EXPORT moesaic-targets NAMESPACE moesaic:: DESTINATION "${package_dir}")
install(FILES "${PROJECT_BINARY_DIR}/moesaic-config.cmake" "${PROJECT_BINARY_DIR}/moesaic-config-version.cmake"
        DESTINATION "${package_dir}")
