# A file's name says how it is built.
file(GLOB shared CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.c)
file(GLOB per_isa CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_cpu.c)
file(GLOB cuda CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*.cu)
list(REMOVE_ITEM shared ${per_isa})

# No USES: these see the public headers alone, as any other op library does.
ext_add_part(ext_ops SOURCES ${shared} PER_ISA ${per_isa} CUDA ${cuda})
