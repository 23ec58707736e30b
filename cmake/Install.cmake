# Installs overspill::overspill for find_package. The headers named here are the whole of the
# public interface.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

target_compile_features(overspill PUBLIC cxx_std_20)
install(TARGETS overspill EXPORT overspill INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/overspill/error.h include/overspill/report.h include/overspill/tensor_store.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/overspill)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
set(version_file ${CMAKE_CURRENT_BINARY_DIR}/overspill-config-version.cmake)
write_basic_package_version_file(${version_file} VERSION ${version} COMPATIBILITY AnyNewerVersion)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/overspill)
install(EXPORT overspill NAMESPACE overspill:: FILE overspill-targets.cmake
        DESTINATION ${package_folder})
install(FILES cmake/overspill-config.cmake ${version_file} DESTINATION ${package_folder})
