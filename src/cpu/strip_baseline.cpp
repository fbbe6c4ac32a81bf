// The main loop and the epilogue for the instructions that every processor of the architecture has.
#include "cpu/epilogue.h"
#include "cpu/strip_loop.h"

namespace moesaic::cpu {

const MainLoop kLoopBaseline{multiply_strip<Fp32Products>};
const Epilogue kEpilogueBaseline{scale_sums, activate_sums};

}  // namespace moesaic::cpu
