cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(moesaic VERSION ${version} LANGUAGES CXX)

set(MOESAIC_CUDA_ARCHITECTURES "auto" CACHE STRING "auto, native, all, none, or a list of 80, 89, 90a, 100f and 120f")
option(MOESAIC_BUILD_PYTHON "Build the library that the Python package loads" OFF)
option(MOESAIC_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
set(MOESAIC_EMULATE "" CACHE STRING "For testing: a card that Hopper is to stand in for, such as rtx-4090")
option(MOESAIC_EMULATE_BLOCK_SCALED "The same as MOESAIC_EMULATE=rtx-pro-6000" OFF)
option(MOESAIC_FOR_RACECHECK "For testing: slower barriers, which compute-sanitizer can follow" OFF)
option(MOESAIC_WARNINGS_AS_ERRORS "Fail on any compiler warning" OFF)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
endif()

include(GNUInstallDirs)
include(cmake/Cuda.cmake)
include(cmake/Emulation.cmake)
include(cmake/Compiler.cmake)
configure_file(src/common/build_info.h.in generated/common/build_info.h @ONLY)

file(GLOB host_sources CONFIGURE_DEPENDS src/api/*.cpp src/format/*.cpp src/plan/*.cpp src/reference/*.cpp)
add_library(moesaic STATIC ${host_sources})
add_library(moesaic::moesaic ALIAS moesaic)
moesaic_configure_target(moesaic)
# A program that links the library is compiled as C++20, unless it asks for C++17, which is all that the headers need.
target_compile_features(moesaic PUBLIC "cxx_std_$<IF:$<STREQUAL:$<TARGET_PROPERTY:CXX_STANDARD>,17>,17,20>")
target_include_directories(moesaic PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
add_subdirectory(src/cpu)

if(MOESAIC_WITH_CUDA)
  file(GLOB_RECURSE launchers CONFIGURE_DEPENDS src/cuda/*.cpp)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS src/cuda/*.cu)
  target_sources(moesaic PRIVATE ${launchers})
  moesaic_add_kernels(moesaic ${kernels})
  # Only this file knows the card, so that the kernels are not compiled again for another of its kind.
  set_source_files_properties(src/cuda/device.cpp PROPERTIES
                              COMPILE_DEFINITIONS "MOESAIC_EMULATED_GPU=\"${MOESAIC_EMULATED_GPU}\"")
endif()

include(cmake/SharedLibrary.cmake)

if(MOESAIC_BUILD_PYTHON)
  include(cmake/Bindings.cmake)
  add_subdirectory(src/bench)
endif()

include(cmake/Install.cmake)

if(MOESAIC_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
