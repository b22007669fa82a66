"""The layout of a step in device memory: one array of 32-bit words, which the host writes and the kernels read.

A header is followed by sections of records. Kernels take every count from the header, so that a recorded graph
serves any step that fits its grids. Each constant is a word's offset in its record.
"""

import triton
import triton.language as tl
from triton.language import constexpr


def _words(count: int) -> list[constexpr]:
    """The offsets of a record's words, and then its size."""
    return [constexpr(offset) for offset in range(count + 1)]


# The row counts are 16 bytes apart, so that a pointer to either is aligned and compiles to the same kernel.
# REPLAYS, WALKS (of sequences) and the sections at WALKS_AT and VISITS_AT are the fields of a `Walks`.
(
    TOKENS,
    TASKS,
    MERGES,
    COPY_GROUPS,
    OUTPUTS,
    SAMPLING_AT,
    TASKS_AT,
    MERGES_AT,
    TABLES_AT,
    COPIES_AT,
    REPLAYS,
    WALKS,
    WALKS_AT,
    VISITS_AT,
    HEADER,
) = _words(14)

# One for each token, straight after the header. ROUTE is its path among those of its attention task.
TOKEN, POSITION, SLOT, ROUTE, TOKEN_WORDS = _words(4)

# One for each output. The offsets of its edits' tokens, their values and its mask count from the header's start.
# MASK_AT is 0 without a mask.
(
    ROW,
    SEED_LOW,
    SEED_HIGH,
    INDEX,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    MIN_P,
    LOGPROBS,
    EDITS,
    EDITED_AT,
    EDITS_AT,
    MASK_AT,
    SAMPLING_WORDS,
) = _words(13)
BIAS, REPETITION, PENALTY, EDIT_WORDS = _words(3)

# An attention task: COUNT rows from FIRST, the earliest at position LOWEST, against positions BEGIN to END.
# Positions before FORK are found through the block table at TABLE, and later ones through one of ROUTES lists of
# slots at PATHS, each of PATH_SIZE words. PARTIAL is the first row of partial sums to write, or -1 for the output.
FIRST, COUNT, LOWEST, BEGIN, END, TABLE, FORK, PATHS, ROUTES, PATH_SIZE, PARTIAL, TASK_WORDS = _words(11)

# A row whose PARTS partial sums, PART_STRIDE apart from FIRST_PART on, are to be merged.
MERGED_ROW, FIRST_PART, PARTS, PART_STRIDE, MERGE_WORDS = _words(4)

# Pairs of slots that can be copied at once; a group is filled up with -1.
COPY_GROUP = constexpr(32)

# What comes back for each output: the pick, its log-probability, and then the alternatives' tokens and theirs.
SAMPLED, SAMPLED_LOGPROB, ALTERNATIVES = _words(2)

_LAYOUT = constexpr(str([(name, word.value) for name, word in list(globals().items()) if isinstance(word, constexpr)]))


@triton.jit
def header(step: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    # Triton's disk cache overlooks constants that are reached through a module. This puts them in the caller's key.
    tl.static_assert(_LAYOUT != "")
    return tl.load(step + WORD)
