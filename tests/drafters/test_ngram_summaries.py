import pickle

import numpy as np
import pytest

from drafters.suffix import SuffixDrafter, Updates, ngram_counter
from drafters.suffix.ngram_counter import NgramCounter
from drafters.suffix.shared_ngrams import GRADES, NGRAMS_PER_TOKEN, TOKEN_LIMIT, WAYS, Ngrams
from tests.drafters.driving import assert_well_formed, begin, ints, path_of


def write(counter, source, tokens, stream=0, offset=0):
    counter.read(source, Updates.of([(stream, offset, ints(tokens), False)]))


def tokens_in(summary):
    return (summary.words() % 2**32 // GRADES).tolist()


def told(*summaries, tree=False):
    drafter = SuffixDrafter(1, max_tokens=1000, tree=tree)
    for summary in summaries:
        drafter.ingest_summary(pickle.loads(pickle.dumps(summary)))
    return drafter


def test_a_phrase_that_repeats_across_workers_is_sent_before_what_one_worker_repeats():
    counter = NgramCounter()
    for source in range(8):
        write(counter, source, [100 + source, 1, 2, 3, 4, 200 + source])
    for sibling in range(1, 30):
        write(counter, 0, [50, 51, 52, 53] * 10, stream=sibling)
    summary = counter.summarize(3)
    assert {2, 3, 4} <= set(tokens_in(summary))
    drafter = told(summary)
    begin(drafter, 0, [], [999, 1])
    assert path_of(drafter, 0, 3) == [2, 3, 4]


def test_a_longer_context_is_sent_where_the_shorter_misleads():
    counter, summaries = NgramCounter(), []
    for source in range(60):
        write(counter, source, [1000 + source, *([7, 1, 2] if source % 4 else [8, 1, 3])])
        summaries.append(counter.summarize(2))
    for before, after in ((7, 2), (8, 3), (9, 2)):
        drafter = told(*summaries)
        begin(drafter, 0, [], [999, before, 1])
        assert path_of(drafter, 0, 1) == [after]


def test_the_pieces_of_an_output_are_joined_unless_one_is_missing():
    for second_offset, expected in ((2, [2]), (5, [])):
        counter = NgramCounter()
        for source in range(8):
            write(counter, source, [100 + source, 1])
        for source in range(8):
            write(counter, source, [2], offset=second_offset)
        drafter = told(counter.summarize(100))
        begin(drafter, 0, [], [999, 1])
        assert path_of(drafter, 0, 1, min_prob=0.3) == expected


def test_what_was_sent_is_not_sent_again_until_the_counts_have_aged(monkeypatch):
    monkeypatch.setattr(ngram_counter, "AGE_TOKENS", 2000)
    counter, sent = NgramCounter(), []
    for round_ in range(11):
        for source in range(100):
            write(counter, source, [1, 2], stream=round_)
        sent.append(set(tokens_in(counter.summarize(100))))
    assert sent[0] == sent[10] == {1, 2}
    assert not any(sent[5:10])


def test_a_summary_keeps_to_its_room_when_every_table_overflows(monkeypatch):
    monkeypatch.setattr(ngram_counter, "BUCKETS", 4)
    monkeypatch.setattr(ngram_counter, "MOST_CANDIDATES", 16)
    counter, random, sizes = NgramCounter(), np.random.default_rng(0), []
    for source in range(50):
        write(counter, source, random.choice([*range(30), TOKEN_LIMIT, 2**31 - 1], 500))
        summary = counter.summarize(source % 5)
        assert summary.token_count <= source % 5
        assert len(summary.words()) <= source % 5 * NGRAMS_PER_TOKEN
        assert set(tokens_in(summary)) <= set(range(30))
        sizes.append(summary.token_count)
    assert max(sizes) == 4


@pytest.mark.parametrize("count", [0, 1, 3000])
def test_any_words_survive_compression(count):
    words = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
    assert Ngrams.of(words).words().tolist() == sorted(words.tolist())


def test_summaries_that_are_lost_repeated_or_late_leave_drafts_well_formed_and_memory_fixed():
    counter, random, summaries = NgramCounter(), np.random.default_rng(0), []
    for source in range(100):
        write(counter, source, random.zipf(1.3, 300) % 40)
        summaries.append(counter.summarize(50))
    drafter = told(summaries[0], tree=True)
    memory = drafter.memory_bytes
    for index in random.integers(100, size=300):
        drafter.ingest_summary(summaries[index])
    assert drafter.memory_bytes == memory
    for bucket in drafter.cache.store.ngrams[drafter.cache.store.ngrams[:, 0] > 0]:
        ngrams = bucket[bucket > 0] // GRADES
        assert len(set(ngrams.tolist())) == len(ngrams)
    for _ in range(50):
        begin(drafter, 0, [], random.zipf(1.3, 8) % 40)
        assert_well_formed(drafter.propose(ints([0]), ints([16]), 0.0), [16])
        drafter.finish(0)


def test_a_context_with_more_tokens_than_a_bucket_holds_keeps_its_most_frequent():
    counter = NgramCounter()
    for source in range(200):
        write(counter, source, [1000 + source, 1, 2])
    summaries = [counter.summarize(100)]
    for rare in range(3, 3 + 2 * WAYS):
        for source in range(40):
            write(counter, source, [2000 + 40 * rare + source, 1, rare], stream=rare)
        summaries.append(counter.summarize(100))
    assert len({token for summary in summaries for token in tokens_in(summary) if 2 < token < 1000}) > WAYS
    drafter = told(*summaries)
    begin(drafter, 0, [], [999, 1])
    assert path_of(drafter, 0, 1) == [2]


def test_a_drafter_with_no_cache_keeps_no_ngrams():
    drafter = SuffixDrafter(1, max_tokens=0, tree=False)
    memory = drafter.memory_bytes
    drafter.ingest_summary(Ngrams.of(np.array([2**40], np.uint64)))
    assert drafter.memory_bytes == memory
