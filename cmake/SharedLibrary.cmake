# libmoesaic.so, from the static library's objects. It exports what the public headers declare, and holds its own
# CUDA runtime.

add_library(moesaic_shared SHARED $<TARGET_OBJECTS:moesaic>)
add_library(moesaic::shared ALIAS moesaic_shared)
moesaic_configure_target(moesaic_shared)
set_target_properties(moesaic_shared PROPERTIES
  OUTPUT_NAME moesaic EXPORT_NAME shared LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
foreach(property INTERFACE_COMPILE_FEATURES INTERFACE_INCLUDE_DIRECTORIES)
  get_target_property(value moesaic ${property})
  set_property(TARGET moesaic_shared PROPERTY ${property} "${value}")
endforeach()
target_link_options(moesaic_shared PRIVATE LINKER:--exclude-libs,ALL)
