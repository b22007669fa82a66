import hashlib

from pipeline.data.seeds import completion_seed


def blake(encoded):
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little") & (2**63 - 1)


def test_the_derivation_is_fixed_for_good():
    length = lambda n: bytes([n, 0, 0, 0, 0, 0, 0, 0])  # noqa: E731
    assert completion_seed(12, "é", None, 0, 0) == blake(b"i" + length(2) + b"12s" + length(2) + b"\xc3\xa9")
    assert completion_seed(0, "x", 5, 0, 0) == 5
    assert completion_seed(0, "x", 5, 3, 0) == blake(
        b"i" + length(1) + b"5s" + length(5) + b"childi" + length(1) + b"3"
    )
    assert completion_seed(0, "x", 5, 0, 1) == blake(b"i" + length(1) + b"5s" + length(4) + b"turni" + length(1) + b"1")


def test_neighbours_never_collide():
    places = [
        (run, str(row), None, c, t) for run in range(12) for row in range(112) for c in range(3) for t in range(3)
    ]
    assert len({completion_seed(*place) for place in places}) == len(places)
