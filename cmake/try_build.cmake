# Builds the kernels during the install step, where a failure can be caught: pip hides a build's
# output, so the package itself must tell what went wrong. Takes BUILD_DIR and PACKAGE_DIR.
execute_process(
  COMMAND "${CMAKE_COMMAND}" --build "${BUILD_DIR}" --config "${CMAKE_INSTALL_CONFIG_NAME}"
          --target kernels
  RESULT_VARIABLE BUILD_FAILED
  OUTPUT_VARIABLE output
  ERROR_VARIABLE output)
message("${output}")
if(BUILD_FAILED)
  file(WRITE "${CMAKE_INSTALL_PREFIX}/${PACKAGE_DIR}/failed_build.log" "${output}")
endif()
