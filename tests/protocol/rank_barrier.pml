/* How the blocks of one rank go through the two barriers of exchange.pml, for the model checker spin.
 *
 * Each block counts itself in. The last to arrive resets the counter, meets the other ranks, and publishes a
 * verdict: one word, with the barrier's number and whether it failed. Every block waits for that number, and
 * follows the verdict. The other ranks are only a free choice between success and failure here.
 *
 * THE MODEL ASSUMES SEQUENTIAL CONSISTENCY, as exchange.pml does. It also assumes that a launch starts after the
 * last has ended, and that all of its blocks are resident at once: -DNUM_RESIDENT=2 shows the deadlock otherwise.
 * Each -DMUTANT_* puts in one fault, which the search must find.
 */

#define NUM_BLOCKS 3
#define NUM_CALLS 3
#ifndef NUM_RESIDENT
#define NUM_RESIDENT NUM_BLOCKS
#endif

#ifdef MUTANT_VERDICT_NUMBERS_CALLS
#define NUMBER(barrier) ((barrier + 1) / 2 % 2)
#else
#define NUMBER(barrier) (barrier % 2)
#endif

byte num_arrived;
byte verdict_number;
bool verdict_failed;
bool rank_failed; /* Sticky. */

/* The GPU's own state: blocks started and ended, over all launches. */
byte num_started;
byte num_ended;

/* Only the properties read these. Barriers count from 1, and do not wrap. */
byte work_done_for[NUM_BLOCKS];
byte last_decided;

bool flags_follow_all_work = true;
bool blocks_follow_this_verdict = true;

#define REQUIRE(property, condition) property = (condition); assert(property)
#define IS_DONE(block, barrier) (work_done_for[block] == barrier)

inline meet_other_ranks(barrier) {
  d_step {
    REQUIRE(flags_follow_all_work, IS_DONE(0, barrier) && IS_DONE(1, barrier) && IS_DONE(2, barrier))
  }
  if
  :: rank_failed = true
  :: skip
  fi;
  d_step { verdict_number = NUMBER(barrier); verdict_failed = rank_failed; last_decided = barrier }
}

inline meet(barrier) {
#ifndef MUTANT_ARRIVAL_BEFORE_WORK
  work_done_for[_pid] = barrier;
#endif
  d_step { num_arrived++; is_last = (num_arrived == NUM_BLOCKS) }
#ifdef MUTANT_ARRIVAL_BEFORE_WORK
  work_done_for[_pid] = barrier;
#endif
  if
  :: is_last ->
#ifdef MUTANT_RESET_AFTER_VERDICT
     meet_other_ranks(barrier);
     num_arrived = 0
#else
     num_arrived = 0;
     meet_other_ranks(barrier)
#endif
  :: else
  fi;
  d_step {
    verdict_number == NUMBER(barrier);
    REQUIRE(blocks_follow_this_verdict, last_decided == barrier && verdict_failed == rank_failed);
    is_last = false
  }
}

active [NUM_BLOCKS] proctype Block() {
  byte epoch;
  bool is_last;

  for (epoch : 1 .. NUM_CALLS) {
    d_step {
      num_ended >= (epoch - 1) * NUM_BLOCKS && num_started - num_ended < NUM_RESIDENT;
      num_started++
    }
    /* All blocks read the same here, since nothing fails until all have arrived. */
    if
    :: rank_failed
    :: else ->
       meet((2 * epoch - 1));
       meet((2 * epoch))
    fi;
    num_ended++
  }
}
