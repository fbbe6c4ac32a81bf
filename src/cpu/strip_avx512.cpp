// The main loop and the epilogue for AVX-512 F and BW.
#include "cpu/epilogue.h"
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

const MainLoop kLoopAvx512{multiply_strip<Fp32Products>};
const Epilogue kEpilogueAvx512{scale_sums, activate_sums};

}  // namespace moesaic::cpu
