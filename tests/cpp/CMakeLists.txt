find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(moesaic_tests ${test_sources})
moesaic_configure_target(moesaic_tests)
target_link_libraries(moesaic_tests PRIVATE moesaic GTest::gmock GTest::gtest_main)
gtest_discover_tests(moesaic_tests DISCOVERY_MODE PRE_TEST)
