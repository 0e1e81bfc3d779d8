#include "cpu/kernels.h"

namespace rg::RG_ISA {

extern const Kernels kKernels = {
    prepare, polar, apply, step, ef21_update, pack_signs, unpack_signs,
};

}  // namespace rg::RG_ISA
