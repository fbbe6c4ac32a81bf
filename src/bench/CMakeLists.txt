# The benchmark's floor. Only the Python package uses it, so it is no part of the C++ library.

target_sources(moesaic_ffi PRIVATE exports.cpp read_cpu.cpp)
if(MOESAIC_WITH_CUDA)
  moesaic_add_kernels(moesaic_ffi read_gpu.cu)
endif()
