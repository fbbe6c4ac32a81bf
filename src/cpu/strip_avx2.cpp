// The main loop and the epilogue for AVX2 with FMA and F16C.
#include "cpu/epilogue.h"
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

const MainLoop kLoopAvx2{multiply_strip<Fp32Products>};
const Epilogue kEpilogueAvx2{scale_sums, activate_sums};

}  // namespace moesaic::cpu
