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
    # With relaxed constexpr, every constexpr function serves host and device alike.
    target_compile_options(${target} PRIVATE
                           "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra>")
    set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
    target_include_directories(${target} SYSTEM PRIVATE "${MOESAIC_CUTLASS_INCLUDE_DIR}")
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
endfunction()

# Machine code only: PTX for an "a" or "f" target would run on no other GPU. SM89 runs SM80's code, except in the
# files that gain from its FP8 instructions. One chip's engines would be only stubs for the others.
function(moesaic_add_kernels target)
  set(only_90a wgmma wgmma_wide)
  set(only_100f tcgen05 tcgen05_answers)
  set(only_120f block_scaled known_answers)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM name)
    set(architectures ${MOESAIC_CUDA_TARGETS})
    foreach(architecture IN LISTS MOESAIC_CUDA_TARGETS)
      if(name IN_LIST only_${architecture})
        set(architectures ${architecture})
      endif()
    endforeach()
    if(MOESAIC_EMULATED_TARGET MATCHES "^8")
      set(architectures ${MOESAIC_EMULATED_TARGET})
    endif()
    if(NOT source MATCHES "(_fp8|quantize)\\.cu$")
      list(TRANSFORM architectures REPLACE 89 80)
      list(REMOVE_DUPLICATES architectures)
    endif()
    if(MOESAIC_EMULATED_TARGET MATCHES "^8")  # Their own PTX, as the driver would compile it for Hopper.
      set(flags "-gencode=arch=compute_${architectures},code=sm_90")
    else()
      list(TRANSFORM architectures REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE flags)
    endif()
    target_sources(${target} PRIVATE ${source})
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS "${flags}")
  endforeach()
endfunction()
