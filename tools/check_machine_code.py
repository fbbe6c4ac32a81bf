"""Reads the layer kernels' machine code, for faults that no test here can see: check_machine_code.py LIBRARY

A main loop is the loop over a tile's stages, at one width of tile. Its instructions for each MMA are
those of the loop over a stage's atoms, inside it. On Hopper a spill is marked and no fault, since there the
benchmark shows what it costs. On other chips it is a fault.

Under tcgen05 each role has main loops of its own, and tensor memory must be freed on every way out.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = ("sm_80", "sm_89", "sm_90a", "sm_100f", "sm_120f")
PACKINGS_HEADER = Path(__file__).resolve().parent.parent / "src/format/layout.h"

# What block_scaled must run for each packing, and the conversion that must round its inputs.
NATIVE = {
    "Nvfp4ForFp4": ("OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X", "F2FP.SATFINITE.E2M1.F32"),
    "Mxfp4ForFp4": ("OMMA.SF.16864.F32.E2M1.E2M1.E8", "F2FP.SATFINITE.E2M1.F32"),
    "Mxfp4ForFp8": ("QMMA.SF.16832.F32.E2M1.E4M3.E8", "F2FP.SATFINITE.E4M3.F32"),
    "Mxfp8ForFp8": ("QMMA.SF.16832.F32.E4M3.E4M3.E8", "F2FP.SATFINITE.E4M3.F32"),
    "Fp8ForFp8": ("QMMA.16832.F32.E4M3.E4M3", "F2FP.SATFINITE.E4M3.F32"),
}
# SM89 has code of its own for these packings alone, and it must use the FP8 tensor cores.
WITH_FP8_INPUTS = ("Fp8ForFp8", "Mxfp4AsFp8", "Mxfp4AsFp8ByRow", "Int4AsFp8")
ADA_MMA = "QMMA.16832.F32.E4M3.E4M3"
# Under tcgen05, a packing's MMA and where its weights come from. All others are decoded to tensor memory.
TCGEN05 = {
    "Bf16": "UTCHMMA gdesc",
    "Fp16": "UTCHMMA gdesc",
    "Fp8ForFp8": "UTCQMMA gdesc",
    "Nvfp4ForFp4": "UTCOMMA.4X tmem",
    "Mxfp4ForFp4": "UTCOMMA tmem",
    "Mxfp4ForFp8": "UTCQMMA tmem",
    "Mxfp8ForFp8": "UTCQMMA tmem",
}
CONVERSIONS = ("F2F", "F2I", "I2F", "HADD2.F32", "HMUL2", "HFMA2.BF16")

_OUTLINED = re.compile(r"\$_ZN7moesaic3gpu5layer\w+\$(_Z\w+)")
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([\w.]+)([^;]*);", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str
    operands: str

    @property
    def is_mma(self) -> bool:
        return self.opcode.partition(".")[0].endswith("MMA")


Code = list[Instruction]


class MainLoop(NamedTuple):
    over_stages: Code
    over_atoms: Code

    @property
    def num_mmas(self) -> int:
        return sum(instruction.is_mma for instruction in self.over_atoms)

    @property
    def spills(self) -> bool:
        return bool(opcodes(self.over_stages, ("LDL", "STL")))


class Kernel(NamedTuple):
    engine: str
    packing: str
    code: Code


def parse(listing: str) -> Code:
    return [Instruction(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(listing)]


def opcodes(code: Code, prefixes: str | tuple[str, ...]) -> list[str]:
    return sorted({instruction.opcode for instruction in code if instruction.opcode.startswith(prefixes)})


def loops_of(code: Code) -> list[range]:
    """A loop is a branch backwards. Waits spin out of line, and their way back only makes longer ones."""
    index_of = {instruction.address: idx for idx, instruction in enumerate(code)}
    branches = [(idx, one) for idx, one in enumerate(code) if one.opcode.startswith("BRA")]
    spans = (range(index_of[int(one.operands.split()[-1], 16)], idx + 1) for idx, one in branches)
    return sorted(filter(None, spans), key=len)


def main_loops(code: Code) -> list[MainLoop]:
    loops = loops_of(code)
    found: dict[range, MainLoop] = {}
    for idx in (idx for idx, instruction in enumerate(code) if instruction.is_mma):
        inner = next(loop for loop in loops if idx in loop)
        if inner not in found and not opcodes(
            code[inner.start : inner.stop], ("LDG", "LD.")
        ):  # That is the router's.
            bodies = (code[loop.start : loop.stop] for loop in loops if idx in loop)
            outer = next(body for body in bodies if opcodes(body, ("SYNCS.PHASECHK", "ATOMS.ARRIVE")))
            found[inner] = MainLoop(outer, code[inner.start : inner.stop])
    return sorted(found.values(), key=lambda loop: loop.num_mmas)


def tcgen05_loops(code: Code) -> list[MainLoop]:
    """Those that issue, feed or drain. A loop over tasks reads a byte, their kind, and an epilogue stores."""
    bodies = {loop: code[loop.start : loop.stop] for loop in loops_of(code)}
    within_a_tile = [loop for loop, body in bodies.items() if not opcodes(body, ("LDS.U8", "STG"))]
    found: dict[range, MainLoop] = {}
    for idx, one in enumerate(code):
        is_tcgen05 = one.opcode.startswith(("UTCHMMA", "UTCQMMA", "UTCOMMA", "STTM", "LDTM"))
        if is_tcgen05 and (around := [loop for loop in within_a_tile if idx in loop]):
            found[around[-1]] = MainLoop(bodies[around[-1]], bodies[around[0]])
    return sorted(found.values(), key=lambda loop: loop.num_mmas)


def may_keep_tensor_memory(code: Code) -> bool:
    """Whether any path leads from its allocation to an exit, or to an unknown place, without freeing it."""
    index_of = {one.address: idx for idx, one in enumerate(code)}
    pending = [idx for idx, one in enumerate(code) if one.opcode.startswith("UTCATOMSWS.FIND_AND_SET")]
    seen = set()
    while pending:
        if (idx := pending.pop()) in seen:
            continue
        seen.add(idx)
        one = code[idx]
        if one.opcode.startswith(("EXIT", "BRX", "JM")):
            return True
        is_final = one.opcode == "UTCATOMSWS.AND"
        if one.opcode.startswith(("BRA", "CALL.REL")):
            target = index_of[int(one.operands.split()[-1], 16)]
            if one.opcode.startswith("BRA"):
                pending.append(target)
                is_final = "," not in one.operands and one.opcode != "BRA.U.ANY"
            else:
                is_final = code[target].opcode == "BPT.TRAP"  # ptxas's own checks of the instructions.
        if one.predicate or not is_final:
            pending.append(idx + 1)
    return False


def tcgen05_faults(kernel: Kernel, loops: list[MainLoop]) -> Iterator[str]:
    mmas = (one for loop in loops for one in loop.over_stages if one.is_mma)
    used = {f"{one.opcode} {one.operands.partition('[')[0].strip()}" for one in mmas}
    if used != {wanted := TCGEN05.get(kernel.packing, "UTCHMMA tmem")}:
        yield f"its MMAs are {sorted(used)}, and not {wanted}"
    if not opcodes(kernel.code, "UTCATOMSWS.FIND_AND_SET"):
        yield "it allocates no tensor memory"
    if may_keep_tensor_memory(kernel.code):
        yield "it may exit without freeing tensor memory"


def faults_of(kernel: Kernel, loops: list[MainLoop], architecture: str) -> Iterator[str]:
    # A call to __cuda_syscall, or to anything else outside the kernel, also makes ptxas drop setmaxnreg.
    if opcodes(kernel.code, "CALL.ABS"):
        yield "it calls out of the kernel"
    if architecture not in ("sm_80", "sm_89") and not opcodes(kernel.code, "USETMAXREG"):
        yield "it has lost its setmaxnreg"
    for loop in loops:
        if loop.spills and architecture != "sm_90a":
            yield f"the loop of {loop.num_mmas} MMAs spills"
    used = {one.opcode for loop in loops for one in loop.over_atoms if one.is_mma}
    if architecture == "sm_89" and used != {ADA_MMA}:
        yield f"its MMAs are {sorted(used)}, and not {ADA_MMA}"
    if kernel.engine == "Tcgen05":
        yield from tcgen05_faults(kernel, loops)
    if kernel.engine != "BlockScaled":
        return
    mma, rounding = NATIVE[kernel.packing]
    if used != {mma}:
        yield f"its MMAs are {sorted(used)}, and not {mma}"
    if not opcodes(kernel.code, rounding):
        yield f"it rounds its inputs without {rounding}"
    for loop in loops:
        if conversions := opcodes(loop.over_stages, CONVERSIONS):
            yield f"the loop of {loop.num_mmas} MMAs converts: {conversions}"


def packing_names() -> list[str]:
    enumerators = re.search(r"enum class Packing[^{]*{([^}]*)}", PACKINGS_HEADER.read_text())
    assert enumerators
    return re.findall(r"\bk(\w+)", enumerators[1])


def cuobjdump(*arguments: str | Path) -> str:
    """It runs nvdisasm. Both are taken from their Python packages, or else from the toolkit."""
    package = find_spec("nvidia")
    folders = (
        [str(Path(root, "cu13/bin")) for root in (package.submodule_search_locations or [])]
        if package
        else []
    )
    environment = os.environ | {"PATH": os.pathsep.join([*folders, os.environ["PATH"]])}
    return subprocess.check_output(["cuobjdump", *arguments], env=environment, text=True)


def layer_kernels(listing: str) -> Iterator[Kernel]:
    """Those with code. An engine that the architecture lacks has only a trap."""
    for function in listing.split("Function : ")[1:]:
        name = subprocess.check_output(["c++filt", function.split(maxsplit=1)[0]], text=True)
        if match := re.search(r"gpu::layer<moesaic::(\w+).*gpu::(\w+)(?:Loop|Engine(?!<))", name):
            packing = re.search(r"Packing\)(\d+)", name)
            code = parse(function)
            if any(instruction.is_mma for instruction in code):
                yield Kernel(match[2], packing_names()[int(packing[1])] if packing else match[1], code)


def check(library: Path, architecture: str) -> tuple[list[str], list[str]]:
    """Returns a line for each kernel, and the faults."""
    lines, faults = [], []
    listing = cuobjdump("--dump-sass", "--gpu-architecture", architecture, library)
    kernels = sorted(layer_kernels(listing))
    for kernel in kernels:
        label = f"{architecture} {kernel.engine} {kernel.packing}"
        loops = (tcgen05_loops if kernel.engine == "Tcgen05" else main_loops)(kernel.code)
        rates = (
            f"{len(loop.over_atoms) / max(loop.num_mmas, 1):.1f}{'*' if loop.spills else ''}"
            for loop in loops
        )
        lines.append(f"{label:34}{' '.join(rates)}")
        faults += [f"{label}: {fault}" for fault in faults_of(kernel, loops, architecture)]

    for function in listing.split("Function : ")[1:]:
        if "_gemv" in (name := function.split(maxsplit=1)[0]) and opcodes(parse(function), ("LDL", "STL")):
            faults.append(f"{architecture} {name}: it spills")

    wanted = {
        ("Mma", packing) for packing in (WITH_FP8_INPUTS if architecture == "sm_89" else packing_names())
    }
    wanted |= {("Wgmma", packing) for packing in packing_names() if architecture == "sm_90a"}
    wanted |= {("Wide", "Fp8ForFp8")} if architecture == "sm_90a" else set()
    wanted |= {("BlockScaled", packing) for packing in NATIVE if architecture == "sm_120f"}
    served = (packing for packing in packing_names() if "AsFp8" not in packing)
    wanted |= {("Tcgen05", packing) for packing in served if architecture == "sm_100f"}
    missing = wanted - {(kernel.engine, kernel.packing) for kernel in kernels}
    return lines, faults + [
        f"{architecture} {engine} {packing}: there is no code" for engine, packing in sorted(missing)
    ]


def main(library: Path) -> int:
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda architecture: check(library, architecture), ARCHITECTURES))
    faults = [fault for _, found in results for fault in found]
    symbols = cuobjdump("--dump-elf-symbols", library)
    if "__cuda_syscall" in symbols:
        faults.append("A kernel calls __cuda_syscall.")
    faults += [f"A part of a layer kernel is not inlined: {name}" for name in _OUTLINED.findall(symbols)]
    print("Instructions for each MMA in each main loop, from the loop with the fewest MMAs (* spills):")
    print(
        *(line for lines, _ in results for line in lines), *(f"FAILED {fault}" for fault in faults), sep="\n"
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
