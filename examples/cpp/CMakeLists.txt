cmake_minimum_required(VERSION 3.25)
project(moesaic_example LANGUAGES CXX)

find_package(moesaic 0.1 REQUIRED)

set(LIBRARY moesaic::moesaic CACHE STRING "moesaic::moesaic is static, and moesaic::shared is not")

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE ${LIBRARY})
