// What this processor can run. Compiled for plain x86-64, so that any of them can ask.
#include <pybind11/pybind11.h>

PYBIND11_MODULE(_cpu_features, module) {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  module.attr("avx2") = avx2;
  module.attr("avx512") =
      avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni");
  module.attr("amd") = bool(__builtin_cpu_is("amd"));
}
