"""spin explores every interleaving of the models in tests/protocol, and finds each fault put into them."""

import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

from support.paths import ROOT

MODELS = ROOT / "tests/protocol"
COMPILER = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
DEADLOCK = "invalid end state"

pytestmark = [
    pytest.mark.skipif(not shutil.which("spin"), reason="The model checker spin is not installed."),
    pytest.mark.skipif(not COMPILER, reason="spin needs a C compiler, and there is none."),
]


class Search(NamedTuple):
    violation: str | None  # A property's name, or DEADLOCK. The search stops at the first.
    num_states: int


@pytest.fixture
def search(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def search(model, *options, optimize=False):
        run("spin", f"-P{COMPILER} -E -x c", *(f"-D{option}" for option in options), "-a", MODELS / model)
        run(COMPILER, "-O1" if optimize else "-O0", "-w", "-DSAFETY", "-DMEMLIM=2048", "-o", "pan", "pan.c")
        report = run(tmp_path / "pan", "-n", "-w22")
        print(report)
        num_states = int(float(re.search(r"(\S+) states, stored", report)[1]))
        if found := re.search(rf"pan:1: (?:assertion violated (\w+)|({DEADLOCK}))", report):
            return Search(found[1] or found[2], num_states)
        # A search that runs out of depth or memory also reports no errors.
        assert "errors: 0" in report
        assert not re.search("Search not completed|depth too small|MEMLIM", report)
        return Search(None, num_states)

    return search


def test_without_faults_every_call_completes_on_its_own_data(search):
    found = search("exchange.pml", "NUM_CALLS=5", "MODULUS=4")
    assert found.violation is None
    assert found.num_states > 10_000


def test_with_timeouts_and_deaths_live_ranks_end_and_no_bad_output_passes_for_good(search):
    """Timing out and dying are choices, so this search also holds every run that has neither."""
    found = search("exchange.pml", "TIMEOUTS", "DEATHS", optimize=True)
    assert found.violation is None
    assert found.num_states > 100_000


def test_a_rank_gets_a_call_ahead(search):
    assert search("exchange.pml", "NEVER_AHEAD").violation == "no_rank_is_ahead"


@pytest.mark.parametrize(
    ("options", "violation"),
    [
        ("MUTANT_TOKEN_FLAG_BEFORE_DATA", "inbox_is_of_this_epoch"),
        ("MUTANT_RESULT_FLAG_BEFORE_DATA", "output_is_of_this_epoch"),
        ("MUTANT_RESULT_FLAG_BEFORE_LAST_READ", "inbox_is_of_this_epoch"),
        ("MUTANT_ONE_FLAG", "output_is_of_this_epoch"),
        ("MUTANT_ONE_FLAG_COUNTING_BARRIERS", DEADLOCK),
        ("MUTANT_FAILURE_NOT_STICKY TIMEOUTS ANY_BLAME", "inbox_is_of_this_epoch"),
        ("MUTANT_MARK_IGNORED TIMEOUTS ANY_BLAME", "output_is_of_this_epoch"),
        ("MUTANT_MARK_NEEDS_EPOCH TIMEOUTS", "blamed_rank_is_late"),
        ("DEATHS", DEADLOCK),  # Waits without a deadline.
    ],
)
def test_a_fault_in_the_exchange_is_found(search, options, violation):
    assert search("exchange.pml", *options.split()).violation == violation


def test_all_blocks_of_a_rank_follow_one_verdict(search):
    found = search("rank_barrier.pml")
    assert found.violation is None
    assert found.num_states > 1_000


@pytest.mark.parametrize(
    ("option", "violation"),
    [
        ("MUTANT_ARRIVAL_BEFORE_WORK", "flags_follow_all_work"),
        ("MUTANT_RESET_AFTER_VERDICT", DEADLOCK),
        ("MUTANT_VERDICT_NUMBERS_CALLS", "blocks_follow_this_verdict"),
        ("NUM_RESIDENT=2", DEADLOCK),
    ],
)
def test_a_fault_in_the_barrier_of_blocks_is_found(search, option, violation):
    assert search("rank_barrier.pml", option).violation == violation
