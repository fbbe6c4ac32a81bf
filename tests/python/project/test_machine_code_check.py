"""The check that CI makes of the kernels' machine code finds each fault that it is there for."""

import runpy

import pytest

from support.paths import ROOT

TOOL = runpy.run_path(str(ROOT / "tools/check_machine_code.py"))
MMA = "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X R4, R8, R12, R4, R2, R3, URZ"
SOUND = {
    "start": "USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0x68",
    "rounding": "F2FP.SATFINITE.E2M1.F32.PACK_AB_MERGE_C R0, R1, R2, RZ",
    "wait": "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4+0x480], R1",
    "to_spin": "@!P0 BRA 0xb0",
    "per_stage": "IADD3 R5, PT, PT, R5, 0x1, RZ",
    "per_atom": "LDSM.16.M88.4 R12, [R5]",
    "mma": MMA,
    "next_atom": "@P1 BRA 0x50",
    "next_stage": "BRA.U UP0, 0x20",
    "after": "STL [R1], R4",
    "end": "EXIT",
    "spin": "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4+0x480], R1",
    "from_spin": "BRA 0x40",
}


def parse(instructions):
    lines = (f"    /*{16 * idx:04x}*/    {text} ;" for idx, text in enumerate(instructions.values()))
    return TOOL["parse"]("\n".join(lines))


def examine(architecture="sm_120f", engine="BlockScaled", **changes):
    code = parse(SOUND | changes)
    loops = TOOL["main_loops"](code)
    return loops, list(TOOL["faults_of"](TOOL["Kernel"](engine, "Nvfp4ForFp4", code), loops, architecture))


def test_sound_code_may_spill_and_convert_outside_its_main_loop():
    (loop,), faults = examine()
    assert (len(loop.over_atoms), len(loop.over_stages), loop.num_mmas, faults) == (3, 7, 1, [])


@pytest.mark.parametrize(
    ("place", "instruction", "fault"),
    [
        ("per_atom", "@P2 LDL.LU R0, [R1+0x4]", "spills"),
        ("per_stage", "STL [R1], R0", "spills"),
        ("per_atom", "F2FP.F16.E2M1.UNPACK_B R0, R1", "converts"),
        ("mma", "HMMA.16816.F32.BF16 R4, R8, R12, R4", "its MMAs are"),
        ("rounding", "NOP", "rounds its inputs without"),
        ("start", "NOP", "lost its setmaxnreg"),
        ("after", "CALL.ABS.NOINC R2", "calls out of the kernel"),
    ],
)
def test_each_fault_is_named(place, instruction, fault):
    _, (found,) = examine(**{place: instruction})
    assert fault in found


def test_ada_needs_no_setmaxnreg_but_must_multiply_in_fp8():
    assert examine("sm_89", "Mma", start="NOP", mma="QMMA.16832.F32.E4M3.E4M3 R4, R8, R12, R4")[1] == []
    (fault,) = examine("sm_89", "Mma", start="NOP", mma="HMMA.16816.F32 R4, R8, R12, R4")[1]
    assert "and not QMMA" in fault


SOUND_TCGEN05 = {
    "start": "USETMAXREG.DEALLOC.CTAPOOL 0x40",
    "before": "@P0 EXIT",
    "allocate": "UTCATOMSWS.FIND_AND_SET.ALIGN UP0, UR5, UR5",
    "task": "LDS.U8 R0, [UR4]",
    "per_task": "LDL R4, [R1]",
    "per_stage": "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4+0x480], R1",
    "feed": "STTM.x4 tmem[UR9], R4",
    "mma": "UTCOMMA.4X tmem[UR36], gdesc[UR38], tmem[UR52], tmem[UR4], idesc[UR5], tmem[UR34], UP0",
    "next_atom": "@P1 BRA 0x60",
    "next_stage": "BRA.U UP0, 0x50",
    "next_task": "@P2 BRA 0x30",
    "guard": "@P0 BRA 0xe0",
    "free": "UTCATOMSWS.AND URZ, UR4",
    "to_end": "BRA 0xf0",
    "to_trap": "CALL.REL.NOINC 0x100",
    "end": "EXIT",
    "trap": "BPT.TRAP 0x1",
}


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"per_stage": "STL [R1], R0"}, "spills"),
        ({"mma": "UTCOMMA.4X gdesc[UR36], gdesc[UR38], tmem[UR52]"}, "its MMAs are"),
        ({"allocate": "NOP"}, "allocates no tensor memory"),
        ({"free": "NOP"}, "without freeing"),
        ({"free": "@P3 UTCATOMSWS.AND URZ, UR4"}, "without freeing"),
        ({"per_task": "@P3 EXIT"}, "without freeing"),
        ({"guard": "@P0 BRA 0xf0"}, "without freeing"),
    ],
)
def test_each_fault_of_tcgen05_is_named(changes, fault):
    code = parse(SOUND_TCGEN05 | changes)
    found = TOOL["faults_of"](
        TOOL["Kernel"]("Tcgen05", "Nvfp4ForFp4", code), TOOL["tcgen05_loops"](code), "sm_100f"
    )
    assert [fault in each for each in found] == [True] * bool(fault)
