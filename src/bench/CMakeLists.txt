# The benchmark's floor. Only the Python package uses it, so it is no part of the C++ library.

target_sources(moesaic_ffi PRIVATE exports.cpp read_cpu.cpp)
if(MOESAIC_WITH_CUDA)
  target_sources(moesaic_ffi PRIVATE read_gpu.cu)
endif()
