// The kernels for AVX2 and FMA. Each instruction set is a module of its own, so that the
// linker can never hand one's code to a processor that has only the other.
#include "simd_avx2.h"
// The kernels build on the header above.
#include "bindings.h"

PYBIND11_MODULE(_cpu_avx2, module) { bind(module); }
