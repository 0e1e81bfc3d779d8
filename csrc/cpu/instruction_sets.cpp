// Which builds of the kernels this processor can run. setup.py has the flags of each, and defines
// RG_BUILT_<NAME> for those that the compiler could make.
#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace rg {

#define RG_DECLARE(isa)          \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
RG_DECLARE(portable)
RG_DECLARE(avx2)
RG_DECLARE(avx_vnni)
RG_DECLARE(avx512)

#ifdef __x86_64__
[[maybe_unused]] static bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
}
#endif

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> built;
#ifdef RG_BUILT_AVX512
    const bool has_avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    built.push_back({"avx512", &avx512::kKernels, has_avx512});
#endif
#ifdef RG_BUILT_AVX_VNNI
    unsigned eax, ebx, ecx, edx;
    const bool has_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
    built.push_back({"avx_vnni", &avx_vnni::kKernels, has_avx2() && has_vnni});
#endif
#ifdef RG_BUILT_AVX2
    built.push_back({"avx2", &avx2::kKernels, has_avx2()});
#endif
    built.push_back({"portable", &portable::kKernels, true});
    return built;
  }();
  return sets;
}

}  // namespace rg
