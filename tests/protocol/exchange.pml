/* The exchange between expert-parallel ranks, for the model checker spin. test_exchange_protocol.py runs it.
 *
 * A rank owns, for each source rank, one inbox slot, one results slot, a token flag and a result flag. Peers
 * write them, and there is one copy of each. Flags hold the epoch modulo MODULUS. A call is:
 *
 *   0. If this rank has ever failed, output NaN and touch nothing.
 *   1. Write tokens to its slot of every rank's inbox.
 *   2. Barrier one: raise its token flag at every rank, and wait for all of its own.
 *   3. Read the inbox, and write to its slot of every rank's results.
 *   4. Barrier two: the same with the result flags.
 *   5. Read the results into the output.
 *
 * One copy is enough because each barrier also frees the other's buffer: a result flag says that its rank has
 * read its inbox, and the next token flag that it has read its results.
 *
 * A rank that times out in barrier one skips 3 and 5, and marks its result flags with the missing rank.
 * A mark counts whatever its epoch, since it may replace a flag that a slow rank has yet to see.
 *
 * THE MODEL ASSUMES SEQUENTIAL CONSISTENCY. It takes a flag's release and acquire to order all that came before
 * and after them, and reorders nothing, so it cannot find a missing fence. It also assumes that a rank's calls
 * do not overlap, and that all ranks number them alike. A rank is one process here; rank_barrier.pml has its blocks.
 * Resetting after a failure is not modelled.
 *
 * Options, given with -D:
 *   TIMEOUTS     A wait may give up at any moment while a flag is missing.
 *   DEATHS       Two of the ranks may stop for good after any write.
 *   NEVER_AHEAD  Claims that no rank is ever a call ahead. A counterexample shows that the search gets there.
 *   ANY_BLAME    Leaves out blamed_rank_is_late, which may be broken first and so hide damage to the data.
 *   MUTANT_*     Each puts in one fault, which the search must find.
 */

#define NUM_RANKS 3 /* Also spelt out in ALL_RANKS, FOR_ALL, and the choices of raise_flags and await_flags. */
#define ALL_RANKS 7
#define FOR_ALL(holds) (holds(0) && holds(1) && holds(2))

#ifndef NUM_CALLS
#define NUM_CALLS 3
#endif
#ifndef MODULUS
#define MODULUS 2
#endif

#define NOBODY NUM_RANKS
#define HALF_WRITTEN 255

typedef Flag {
  byte value;
  byte missing = NOBODY;
  byte true_epoch /* Only the properties read this. */
}

typedef Flags { Flag from[NUM_RANKS] }
typedef Slots { byte from[NUM_RANKS] } /* A slot holds the epoch of its data, which does not wrap. */
typedef Memory { Slots slots[2]; Flags flags[2] }

#define INBOX 0
#define RESULTS 1
#define TOKEN_FLAGS 0

Memory memory[NUM_RANKS];

/* The properties are variables, so that a violation is reported by name. That every live rank ends is spin's
 * own check of end states: a wait blocks and every loop is bounded, so no run goes on for ever. */
bool inbox_is_of_this_epoch = true;
bool output_is_of_this_epoch = true; /* An output that is not NaN has every rank's results, whole. */
bool blamed_rank_is_late = true;     /* A timeout names a rank that has not raised the flag. */
bool every_call_succeeds = true;     /* Without timeouts. */
bool no_rank_is_ahead = true;        /* False, as it should be. */

#define REQUIRE(property, condition) property = (condition); assert(property)

#if defined(MUTANT_ONE_FLAG) || defined(MUTANT_ONE_FLAG_COUNTING_BARRIERS)
#define RESULT_FLAGS TOKEN_FLAGS
#else
#define RESULT_FLAGS 1
#endif

#ifdef MUTANT_ONE_FLAG_COUNTING_BARRIERS
#define TOKEN_VALUE ((2 * epoch - 1) % (2 * MODULUS))
#define RESULT_VALUE (2 * epoch % (2 * MODULUS))
#else
#define TOKEN_VALUE (epoch % MODULUS)
#define RESULT_VALUE (epoch % MODULUS)
#endif

#define FAILED (missing_rank != NOBODY)
#define PENDING(rank) (pending & (1 << rank))

/* The choice is made before a wait and not in it, where dying would be a way out of every deadlock.
 * Ranks are all alike, so the one that lives longest may as well be rank 0. */
inline may_die() {
#ifdef DEATHS
  if
  :: me != 0 -> goto stopped
  :: skip
  fi
#else
  skip
#endif
}

/* Blocks write in any order, so every slot counts as half-written from the first store to the last. */
inline fill_slots(kind, content) {
  atomic {
    d_step {
      for (peer : 0 .. NUM_RANKS - 1) { memory[peer].slots[kind].from[me] = content }
      peer = 0
    }
    may_die()
  }
}

/* Epochs in a slot only grow, so a check at each end of step 3 covers every read between them. Step 5
 * writes nothing that a peer sees, so one check, which the search puts at every moment, is enough. */
#define HAS_TOKENS(source) (memory[me].slots[INBOX].from[source] == epoch)
#define HAS_RESULTS(source) (memory[me].slots[RESULTS].from[source] == epoch)
inline read_inbox() { d_step { REQUIRE(inbox_is_of_this_epoch, FOR_ALL(HAS_TOKENS)) } }
inline read_results() { d_step { REQUIRE(output_is_of_this_epoch, FOR_ALL(HAS_RESULTS)) } }

inline raise_flag(kind, new_value, owner) {
  atomic {
    d_step {
      PENDING(owner);
      pending = pending & ~(1 << owner);
      memory[owner].flags[kind].from[me].value = new_value;
      memory[owner].flags[kind].from[me].missing = missing_rank;
      memory[owner].flags[kind].from[me].true_epoch = epoch
    }
    may_die()
  }
}

/* One at a time, in any order. */
inline raise_flags(kind, new_value) {
  do
  :: raise_flag(kind, new_value, 0)
  :: raise_flag(kind, new_value, 1)
  :: raise_flag(kind, new_value, 2)
  :: atomic { pending == 0 -> pending = ALL_RANKS; break }
  od
}

/* Of the flag that poll_flag is reading. */
#define FLAG memory[me].flags[kind].from[source]
#define MATCHES (FLAG.value == expected)
#if defined(MUTANT_MARK_IGNORED)
#define IS_MARKED false
#elif defined(MUTANT_MARK_NEEDS_EPOCH)
#define IS_MARKED (FLAG.missing != NOBODY && MATCHES)
#else
#define IS_MARKED (FLAG.missing != NOBODY)
#endif

inline poll_flag(kind, expected, source) {
  if
  :: d_step { PENDING(source) && IS_MARKED; missing_rank = FLAG.missing; pending = 0 }
  :: d_step { PENDING(source) && !IS_MARKED && MATCHES; pending = pending & ~(1 << source) }
#ifdef TIMEOUTS
  :: d_step {
       PENDING(source) && !IS_MARKED && !MATCHES;
#ifndef ANY_BLAME
       REQUIRE(blamed_rank_is_late, FLAG.true_epoch < epoch);
#endif
       missing_rank = source;
       pending = 0
     }
#endif
  fi
}

/* Each flag is read by itself, in any order, and not again once it has matched. */
inline await_flags(kind, expected) {
  do
  :: poll_flag(kind, expected, 0)
  :: poll_flag(kind, expected, 1)
  :: poll_flag(kind, expected, 2)
  :: atomic { pending == 0 -> pending = ALL_RANKS; break }
  od
}

inline send_tokens() {
#ifdef MUTANT_TOKEN_FLAG_BEFORE_DATA
  fill_slots(INBOX, HALF_WRITTEN);
  raise_flags(TOKEN_FLAGS, TOKEN_VALUE);
  fill_slots(INBOX, epoch)
#else
  fill_slots(INBOX, HALF_WRITTEN);
  fill_slots(INBOX, epoch);
  raise_flags(TOKEN_FLAGS, TOKEN_VALUE)
#endif
}

inline send_results() {
  atomic { read_inbox(); fill_slots(RESULTS, HALF_WRITTEN) }
#if defined(MUTANT_RESULT_FLAG_BEFORE_DATA)
  read_inbox();
  raise_flags(RESULT_FLAGS, RESULT_VALUE);
  fill_slots(RESULTS, epoch)
#elif defined(MUTANT_RESULT_FLAG_BEFORE_LAST_READ)
  fill_slots(RESULTS, epoch);
  raise_flags(RESULT_FLAGS, RESULT_VALUE);
  read_inbox()
#else
  fill_slots(RESULTS, epoch);
  read_inbox();
  raise_flags(RESULT_FLAGS, RESULT_VALUE)
#endif
}

inline write_output() {
  read_results();
#ifdef NEVER_AHEAD
#define IS_NOT_AHEAD(source) (memory[me].flags[TOKEN_FLAGS].from[source].true_epoch <= epoch)
  d_step { REQUIRE(no_rank_is_ahead, FOR_ALL(IS_NOT_AHEAD)) }
#endif
}

/* Every path that does not reach write_output gives NaN. */
inline call() {
  send_tokens();
  await_flags(TOKEN_FLAGS, TOKEN_VALUE);
  if
  :: FAILED -> raise_flags(RESULT_FLAGS, RESULT_VALUE)
  :: else ->
     send_results();
     await_flags(RESULT_FLAGS, RESULT_VALUE);
     if
     :: FAILED
     :: else -> write_output()
     fi
  fi
}

active [NUM_RANKS] proctype Rank() {
  byte me = _pid;
  byte epoch;
  byte missing_rank = NOBODY;
  byte pending = ALL_RANKS; /* A bit for each rank whose flag is still to be raised, or to be seen. */
  byte peer;

  for (epoch : 1 .. NUM_CALLS) {
#ifdef MUTANT_FAILURE_NOT_STICKY
    missing_rank = NOBODY;
#endif
    if
    :: FAILED -> break /* No later call touches anything. */
    :: else -> call()
    fi
  }
#ifndef TIMEOUTS
  REQUIRE(every_call_succeeds, !FAILED);
#endif

stopped:
  /* Forgetting these merges states that differ in nothing else. */
  atomic { epoch = 0; missing_rank = NOBODY; pending = ALL_RANKS }
}
