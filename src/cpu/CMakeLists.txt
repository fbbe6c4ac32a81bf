target_sources(moesaic PRIVATE instruction_set.cpp layer.cpp logits.cpp pack.cpp quantize.cpp routing.cpp
                               staging.cpp workspace.cpp)

# The main loop is optimised in every build type, so that whatever it calls is inlined: the linker
# might give baseline code an out-of-line copy that was compiled for a wider instruction set.
function(moesaic_add_main_loop source)
  target_sources(moesaic PRIVATE ${source})
  set(options -O3 -finline-functions -ffp-contract=fast ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND options -fno-schedule-insns)  # On Arm it hoists loads until the sums spill.
    # GCC 12.2 may count a loop's addresses from zero, then take that for a null pointer, and drop every call
    # of the function. It did so to int4 in groups of 32 under AVX-512.
    list(APPEND options -fno-delete-null-pointer-checks)
  endif()
  set_source_files_properties(${source} TARGET_DIRECTORY moesaic PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# Likewise. Its bytes are promised, so nothing is fused. Without traps, a choice between floats can be vectorised.
function(moesaic_add_convert_loops source)
  target_sources(moesaic PRIVATE ${source})
  set(options -O3 -finline-functions -ffp-contract=off -fno-trapping-math ${ARGN})
  set_source_files_properties(${source} TARGET_DIRECTORY moesaic PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

moesaic_add_main_loop(strip_baseline.cpp)
moesaic_add_convert_loops(convert_baseline.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  moesaic_add_main_loop(strip_avx2.cpp -mavx2 -mfma -mf16c)
  moesaic_add_main_loop(strip_avx512.cpp -mavx512f -mavx512bw -mfma)
  # Sanitizers would take minutes over these decoders, and cannot see AMX's loads. They check the same readers above.
  set(bf16_options -mavx512f -mavx512bw -mavx512bf16 -mfma -fno-sanitize=all)
  moesaic_add_main_loop(strip_bf16.cpp ${bf16_options})
  moesaic_add_main_loop(strip_amx.cpp ${bf16_options})
  moesaic_add_convert_loops(convert_avx2.cpp -mavx2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  moesaic_add_main_loop(strip_bf16.cpp -march=armv8.2-a+bf16)
endif()
