# Compiler flags for kernels: the built-in ones and op libraries' alike.

# No fused multiply-adds, so that both devices round alike. The next two let loops vectorise, and
# change no result.
set(ext_host_flags -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)
set(ext_cuda_flags --fmad=false)

# The instruction sets beyond the baseline; see ext_tensor/isa.h.
set(ext_wide_isas "")
set(ext_baseline_flags "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(ext_wide_isas avx2 avx512)
  set(ext_baseline_flags -march=x86-64)
  set(ext_avx2_flags -march=x86-64-v3)
  set(ext_avx512_flags -march=x86-64-v4 -mprefer-vector-width=512)
endif()
