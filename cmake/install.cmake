# What is installed: under pip the Python package, and otherwise the CMake package.
include(CMakePackageConfigHelpers)
include(${CMAKE_CURRENT_LIST_DIR}/notices.cmake)

# Installs SHARDKEEP_CARRIED into `folder` below `destination`, where `target` then looks for them.
function(shardkeep_carry target destination folder)
  foreach(library ${SHARDKEEP_CARRIED})
    execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${library} OUTPUT_VARIABLE headers
                    COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCH "SONAME +([^\n]+)" soname "${headers}")
    file(REAL_PATH ${library} file)
    install(FILES ${file} DESTINATION ${destination}/${folder} RENAME ${CMAKE_MATCH_1})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN/${folder})
  endforeach()
endfunction()

if(SHARDKEEP_PYTHON)
  install(TARGETS _core DESTINATION shardkeep)
  shardkeep_carry(_core shardkeep lib)
  # The package starts its agent from this copy, wherever the installer has put the other.
  install(TARGETS shardkeep_program DESTINATION shardkeep/bin)
endif()

if(SKBUILD)
  set_target_properties(shardkeep PROPERTIES EXCLUDE_FROM_ALL ON)
  install(TARGETS shardkeep_program DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(DIRECTORY ${notices}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
  return()
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/shardkeep)
install(TARGETS shardkeep_program)
install(TARGETS shardkeep EXPORT shardkeep INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
shardkeep_carry(shardkeep ${CMAKE_INSTALL_LIBDIR} shardkeep)
install(DIRECTORY include/shardkeep TYPE INCLUDE)
install(DIRECTORY ${notices}/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses)
install(EXPORT shardkeep NAMESPACE shardkeep:: FILE shardkeepConfig.cmake DESTINATION ${package})
write_basic_package_version_file(shardkeepConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardkeepConfigVersion.cmake DESTINATION ${package})
