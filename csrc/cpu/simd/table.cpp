#include "cpu/kernels.h"

namespace rg::RG_ISA {

extern const Kernels kKernels = {
    prepare,    polar,        apply,      step,      adamw_step,    ef21_update,
    pack_signs, unpack_signs, vote_signs, add_signs, trace_log_run, trace_log_project,
};

}  // namespace rg::RG_ISA
