cmake_minimum_required(VERSION 3.25)
project(moesaic_example LANGUAGES CXX)

find_package(moesaic 0.1 REQUIRED)

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE moesaic::moesaic)
