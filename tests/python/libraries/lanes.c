/* An op whose kernel is in lanes_cpu.c, where it is defined as EXT_ISA_NAME(lanes_cpu). */
#include <ext_tensor/isa.h>

EXT_ISA_KERNEL(lanes_cpu)

EXT_OP(lanes) = {.outputs = "y: int64[]", .cpu = lanes_cpu};
