# Decides which GPUs the build serves, and enables CUDA if there are any. It sets
#
#   MOESAIC_WITH_CUDA      whether there are any
#   MOESAIC_CUDA_TARGETS   which, of 80, 89, 90a, 100f and 120f
#   MOESAIC_WHY_NO_CUDA    if there are none, the sentence that a user who asks for a GPU is given
#   MOESAIC_UNSERVED_GPU   a GPU of this machine that it was to serve and does not, such as SM75, or nothing

# From Hopper on, the kernels use instructions that only the "a" and "f" targets have. An "f" target serves a family.
set(all_targets 80 89 90a 100f 120f)
set(spellings_80 "^8[067]$")
set(spellings_89 "^89$")
set(spellings_90a "^90a?$")
set(spellings_100f "^10[03][af]?$")
set(spellings_120f "^12[01][af]?$")
set(oldest_nvcc_80 12.8)
set(oldest_nvcc_89 12.8)
set(oldest_nvcc_90a 12.8)
set(oldest_nvcc_100f 12.9)
set(oldest_nvcc_120f 12.9)

# The compute capabilities of this machine's GPUs, such as 90.
function(moesaic_local_architectures result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE output RESULT_VARIABLE status ERROR_QUIET)
  set(architectures "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${output}")
    string(REPLACE "." "" architectures "${architectures}")
  endif()
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()

# The target that serves an architecture, however it is spelt (120, 12.0, sm_121a, 90-real), or nothing.
function(moesaic_target_for architecture result)
  string(REGEX REPLACE "^sm_?|-real$|\\." "" architecture "${architecture}")
  set(${result} "" PARENT_SCOPE)
  foreach(target IN LISTS all_targets)
    if(architecture MATCHES "${spellings_${target}}")
      set(${result} ${target} PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Reads MOESAIC_CUDA_ARCHITECTURES. With no GPU here, native is none, and auto is all, as in a container build.
function(moesaic_wanted_targets)
  string(TOLOWER "${MOESAIC_CUDA_ARCHITECTURES}" request)
  set(targets "")
  set(why_none "")
  if(request STREQUAL "none")
    set(why_none "MOESAIC_CUDA_ARCHITECTURES was none. Build again without that setting.")
  elseif(request STREQUAL "all")
    set(targets ${all_targets})
  elseif(request MATCHES "^(auto|native|)$")
    moesaic_local_architectures(local)
    set(local_architectures "${local}" PARENT_SCOPE)
    foreach(architecture IN LISTS local)
      moesaic_target_for(${architecture} target)
      list(APPEND targets ${target})
    endforeach()
    if(NOT local AND request STREQUAL "native")
      set(why_none "nvidia-smi found no GPU on the machine that built it. Build again on one that has a GPU.")
    elseif(NOT local)
      set(targets ${all_targets})
    elseif(NOT targets)
      list(GET local 0 architecture)
      set(why_none "the GPU is SM${architecture}, and the kernels need SM80 to SM90, SM100/103 or SM120/121.")
    endif()
  else()
    string(REGEX MATCHALL "[^ ,;]+" architectures "${request}")
    foreach(architecture IN LISTS architectures)
      moesaic_target_for(${architecture} target)
      if(NOT target)
        message(FATAL_ERROR "MOESAIC_CUDA_ARCHITECTURES has '${architecture}', for which there are no kernels. "
                            "Choose from 80, 89, 90a, 100f and 120f, or one of auto, native, all and none.")
      endif()
      list(APPEND targets ${target})
    endforeach()
  endif()
  list(REMOVE_DUPLICATES targets)
  set(MOESAIC_CUDA_TARGETS "${targets}" PARENT_SCOPE)
  set(MOESAIC_WHY_NO_CUDA "${why_none}" PARENT_SCOPE)
endfunction()

function(moesaic_find_cutlass)
  set(hints ${CUTLASS_ROOT} $ENV{CUTLASS_ROOT})
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_FOUND)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "from importlib.util import find_spec; print(find_spec('cutlass_library').submodule_search_locations[0])"
      OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    list(APPEND hints "${package}/source")
  endif()
  # Not cached: pip's build environment is gone by the next build.
  find_path(MOESAIC_CUTLASS_INCLUDE_DIR cute/arch/mma_sm90_gmma.hpp HINTS ${hints} PATH_SUFFIXES include NO_CACHE)
  set(MOESAIC_CUTLASS_INCLUDE_DIR "${MOESAIC_CUTLASS_INCLUDE_DIR}" PARENT_SCOPE)
endfunction()

macro(moesaic_go_without_cuda reason)
  set(MOESAIC_CUDA_TARGETS "")
  set(MOESAIC_WHY_NO_CUDA "${reason}")
endmacro()

moesaic_wanted_targets()

if(MOESAIC_CUDA_TARGETS)
  find_package(CUDAToolkit QUIET)
  if(NOT CUDAToolkit_NVCC_EXECUTABLE)
    moesaic_go_without_cuda("nvcc was not found. Put the CUDA toolkit's bin folder on PATH and build again.")
  endif()
endif()

foreach(target IN LISTS MOESAIC_CUDA_TARGETS)
  if(CUDAToolkit_VERSION VERSION_LESS "${oldest_nvcc_${target}}")
    set(too_old "nvcc is ${CUDAToolkit_VERSION}, and sm_${target} needs ${oldest_nvcc_${target}} or later.")
    message(WARNING "moesaic: ${too_old}")
    list(REMOVE_ITEM MOESAIC_CUDA_TARGETS ${target})
    if(NOT MOESAIC_CUDA_TARGETS)
      moesaic_go_without_cuda("${too_old} Install a newer CUDA toolkit and build again.")
    endif()
  endif()
endforeach()

if(MOESAIC_CUDA_TARGETS)
  moesaic_find_cutlass()
  if(NOT MOESAIC_CUTLASS_INCLUDE_DIR)
    moesaic_go_without_cuda(
      "CUTLASS's headers were not found. Install the nvidia-cutlass Python package or set CUTLASS_ROOT, and build again.")
  endif()
endif()

# pip hides this warning, so the Python package gives it again.
set(MOESAIC_UNSERVED_GPU "")
foreach(architecture IN LISTS local_architectures)
  moesaic_target_for(${architecture} target)
  if(NOT target OR NOT target IN_LIST MOESAIC_CUDA_TARGETS)
    set(MOESAIC_UNSERVED_GPU SM${architecture})
    message(WARNING "moesaic: this build will have no code for this machine's ${MOESAIC_UNSERVED_GPU} GPU.")
  endif()
endforeach()

if(MOESAIC_CUDA_TARGETS)
  set(MOESAIC_WITH_CUDA ON)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # moesaic_add_kernels() spells them out.
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Which does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  message(STATUS "moesaic: building for the CPU and for ${MOESAIC_CUDA_TARGETS}")
else()
  set(MOESAIC_WITH_CUDA OFF)
  message(STATUS "moesaic: building for the CPU alone, because ${MOESAIC_WHY_NO_CUDA}")
endif()
