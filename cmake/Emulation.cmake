# MOESAIC_EMULATE names a card that a Hopper GPU is to stand in for: see docs/testing.md. This sets
#
#   MOESAIC_EMULATED_GPU     that name, or nothing
#   MOESAIC_EMULATED_TARGET  the target that the card itself would run
#   MOESAIC_EMULATED_FAMILY  its architecture if that is later than Hopper's, and otherwise 0

set(cards_80 a100 a10 rtx-3090)
set(cards_89 l4 l40s rtx-4090)
set(cards_100f b200 b300)
set(cards_120f rtx-5080 rtx-5090 rtx-pro-6000 dgx-spark)

set(MOESAIC_EMULATED_GPU "")
set(MOESAIC_EMULATED_TARGET "")
set(MOESAIC_EMULATED_FAMILY 0)
if(MOESAIC_EMULATE)
  string(TOLOWER "${MOESAIC_EMULATE}" MOESAIC_EMULATED_GPU)
elseif(MOESAIC_EMULATE_BLOCK_SCALED)
  set(MOESAIC_EMULATED_GPU rtx-pro-6000)
else()
  return()
endif()

set(cards "")
foreach(target IN LISTS all_targets)
  list(APPEND cards ${cards_${target}})
  if(MOESAIC_EMULATED_GPU IN_LIST cards_${target})
    set(MOESAIC_EMULATED_TARGET ${target})
  endif()
endforeach()

if(NOT MOESAIC_EMULATED_TARGET)
  list(JOIN cards ", " cards)
  message(FATAL_ERROR "MOESAIC_EMULATE is '${MOESAIC_EMULATE}', which Hopper cannot stand in for. Choose from ${cards}.")
endif()
if(MOESAIC_EMULATE_BLOCK_SCALED AND NOT MOESAIC_EMULATED_TARGET STREQUAL "120f")
  message(FATAL_ERROR "MOESAIC_EMULATE is '${MOESAIC_EMULATE}', but MOESAIC_EMULATE_BLOCK_SCALED asks for an SM120 "
                      "card. Turn that off.")
endif()
if(NOT MOESAIC_CUDA_TARGETS STREQUAL "90a")
  message(FATAL_ERROR "Only Hopper can stand in for ${MOESAIC_EMULATED_GPU}, but the GPU targets are "
                      "'${MOESAIC_CUDA_TARGETS}'. Set MOESAIC_CUDA_ARCHITECTURES=90a.")
endif()
if(MOESAIC_EMULATED_TARGET MATCHES "^(1..)f$")
  set(MOESAIC_EMULATED_FAMILY ${CMAKE_MATCH_1})
endif()
