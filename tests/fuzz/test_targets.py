"""A short seeded run of every fuzz target, with no need of atheris."""

import random

import pytest

from tests.fuzz._targets import NAMES, load


def mutated(rng, seeds):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randint(0, len(data)), rng.choice(seeds)
        old = data[at] if at < len(data) else 0
        taken = rng.randint(0, len(other))
        length, replacement = rng.choice(
            [
                (1, [old ^ 1 << rng.randrange(8)]),
                (1, [(old + rng.choice([-1, 1])) % 256]),
                (1, [rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])]),
                (rng.choice([1, 4, len(data)]), b""),
                (rng.choice([0, 8]), other[taken : taken + rng.choice([1, 8, 64])]),
            ]
        )
        data[at : at + length] = replacement
    return bytes(data)


@pytest.mark.parametrize("name", NAMES)
def test_target(name):
    target, rng = load(name), random.Random(name)
    seeds = list(map(bytes, target.seeds()))
    assert seeds
    for data in [b"", *seeds, *(mutated(rng, seeds) for _ in range(getattr(target, "QUICK_RUNS", 300)))]:
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"input: {data[:4096].hex()}")
            raise
