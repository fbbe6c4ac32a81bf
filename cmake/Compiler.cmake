# How every target of this project is compiled.

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

find_program(MOESAIC_CCACHE ccache)
foreach(language CXX CUDA)
  if(MOESAIC_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER "${MOESAIC_CCACHE}")
  endif()
endforeach()

function(moesaic_configure_target target)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    POSITION_INDEPENDENT_CODE ON COMPILE_WARNING_AS_ERROR ${MOESAIC_WARNINGS_AS_ERRORS})
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_BINARY_DIR}/generated")
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
  target_link_libraries(${target} PRIVATE Threads::Threads)

  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  else()
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-unknown-pragmas>)
  endif()

  if(MOESAIC_WITH_CUDA)
    # Machine code only: PTX for an "a" or "f" target would run on no other GPU. With relaxed constexpr,
    # every constexpr function serves host and device alike.
    set(nvcc_flags --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra)
    foreach(architecture IN LISTS MOESAIC_CUDA_TARGETS)
      list(APPEND nvcc_flags "-gencode=arch=compute_${architecture},code=sm_${architecture}")
    endforeach()
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
    set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
    target_include_directories(${target} SYSTEM PRIVATE "${MOESAIC_CUTLASS_INCLUDE_DIR}")
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
endfunction()
