from drafters.protocol import Drafts
from drafters.simulator import Recorded, passes
from tests.drafters.driving import ints


class Counter:
    """Guesses that the numbers go on, behind a wrong first guess that has the right child. Silent after a 0."""

    def __init__(self):
        self.calls = []

    def start(self, seq_id, prompt, seed, settings):
        self.calls.append(("start", prompt.tolist()))

    def extend(self, seq_ids, starts, tokens, hidden):
        self.calls.append(tokens[starts[0] : starts[1]].tolist())

    def finish(self, seq_id):
        self.calls.append("finish")

    def propose(self, seq_ids, limits, min_prob):
        last, drafts = self.calls[-1][-1], Drafts.empty(1, 5)
        self.calls.append(int(limits[0]))
        drafts.tokens[0], drafts.parents[0] = [99, last + 1, last + 2, last + 2, last + 3], [-1, -1, 0, 1, 3]
        drafts.counts[0] = limits[0] if last else 0
        return drafts


def test_replay_makes_the_engines_calls_and_counts_only_kept_tokens():
    drafter = Counter()
    ended = Recorded(ints([7]), ints([1, 2, 3, 4, 0, 8, 9]), allowed=100)
    cut = Recorded(ints([]), ints([1, 2, 3, 4]), allowed=4)
    made = list(passes(drafter, [ended, cut], 5))
    assert drafter.calls[:9] == [("start", [7]), [1], 5, [2, 3, 4, 0], 5, [8], 5, [9], "finish"]
    assert drafter.calls[9:] == [("start", []), [1], 2, [2, 3], [4], "finish"]
    assert made == [(1, 0, 0), (4, 5, 3), (1, 0, 0), (1, 5, 1), (1, 0, 0), (2, 2, 1), (1, 0, 0)]
