include("${PROJECT_SOURCE_DIR}/cmake/GoogleTest.cmake")
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(moesaic_tests ${test_sources})
moesaic_configure_target(moesaic_tests)
target_compile_definitions(moesaic_tests PRIVATE MOESAIC_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_compile_definitions(moesaic_tests PRIVATE $<$<BOOL:${MOESAIC_WITH_CUDA}>:MOESAIC_HAS_CUTE>)
target_link_libraries(moesaic_tests PRIVATE moesaic GTest::gmock GTest::gtest_main)
# The default limit for listing the tests, 5 s, is too short on a busy machine at the low priority that .ci/run uses.
gtest_discover_tests(moesaic_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 900)

# The example is built as a user would build it: on its own, against an installed copy.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/installed")
if(CMAKE_CROSSCOMPILING)
  cmake_path(ABSOLUTE_PATH CMAKE_TOOLCHAIN_FILE BASE_DIRECTORY "${CMAKE_SOURCE_DIR}" OUTPUT_VARIABLE toolchain)
  set(cross_options "-DCMAKE_TOOLCHAIN_FILE=${toolchain}" "-DCMAKE_FIND_ROOT_PATH=${prefix}")
endif()
add_test(NAME Example.Install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
set_tests_properties(Example.Install PROPERTIES FIXTURES_SETUP installed)
foreach(library moesaic shared)
  add_test(NAME Example.BuildAndRun.${library}
           COMMAND "${CMAKE_CTEST_COMMAND}"
                   --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${CMAKE_CURRENT_BINARY_DIR}/example-${library}"
                   --build-generator "${CMAKE_GENERATOR}" --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
                   --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                                   "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}" -DLIBRARY=moesaic::${library} ${cross_options}
                   --test-command ${CMAKE_CROSSCOMPILING_EMULATOR} ./layer)
  set_tests_properties(Example.BuildAndRun.${library} PROPERTIES FIXTURES_REQUIRED installed)
endforeach()

# The library needs C++20, but those who embed it do not.
file(GLOB public_headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/moesaic/*.h")
list(TRANSFORM public_headers PREPEND "--include=")
add_test(NAME Headers.AreCxx17 COMMAND "${CMAKE_CXX_COMPILER}" -std=c++17 -pedantic-errors -fsyntax-only
                                       "-I${PROJECT_SOURCE_DIR}/include" ${public_headers} -x c++ /dev/null)
