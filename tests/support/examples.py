"""Random records with specs that fit them, and the columns that are right for those."""

import math
import random

import numpy as np

import streamrec as sr
from tests.support.wire_forms import KINDS, random_names, random_values


def random_spec(rng):
    dtype, shape = rng.choice(list(KINDS)), rng.choice([(), (), (), (1,), (3,), (2, 20)])
    default = np.array(random_values(rng, dtype, math.prod(shape)), object).reshape(shape).tolist()
    return rng.choice(
        [sr.Fixed(dtype, shape), sr.Fixed(dtype, shape, default), sr.Nullable(dtype, shape), sr.VarLen(dtype)]
    )


def is_optional(spec):
    return not isinstance(spec, sr.Fixed) or spec.default is not None


def random_feature(rng, spec):
    if is_optional(spec) and rng.random() < 0.1:
        return None if isinstance(spec, sr.Fixed) or rng.random() < 0.5 else (spec.dtype, [])
    count = rng.choice([1, 1, 1, 2, 9, 70]) if isinstance(spec, sr.VarLen) else math.prod(spec.shape)
    return spec.dtype, random_values(rng, spec.dtype, count)


def right_value(spec, feature):
    values = [] if feature is None else feature[1]
    if isinstance(spec, sr.VarLen):
        return values
    if not values and isinstance(spec, sr.Nullable):
        return None
    return np.array(values or spec.default, object).reshape(spec.shape).tolist()


class Case:
    """`records` and `lists` also hold features that no spec asks for."""

    def __init__(self, seed, sequences=False):
        rng = self.rng = random.Random(seed)
        specs = [(name, random_spec(rng)) for name in random_names(rng, rng.choice([2, 5, 12]))]
        self.all_features = dict(specs[::2] if sequences else specs)
        self.all_lists = dict(specs[1::2] if sequences else ())
        self.features = {name: spec for name, spec in self.all_features.items() if rng.random() < 0.8}
        self.sequence = {name: spec for name, spec in self.all_lists.items() if rng.random() < 0.8}
        self.disorder = rng.choice([0, 0.1, 1])
        rows = range(rng.choice([1, 3, 12] if sequences else [1, 7, 70]))
        self.records = [self._record(self.all_features, random_feature) for _ in rows]
        self.lists = [self._record(self.all_lists, _random_steps) if sequences else None for _ in rows]

    def _record(self, specs, make):
        names = [name for name, spec in specs.items() if not is_optional(spec) or self.rng.random() < 0.9]
        if self.rng.random() < self.disorder:
            self.rng.shuffle(names)
        return {name: make(self.rng, specs[name]) for name in names}

    def written_by(self, write):
        return [write(record, lists) for record, lists in zip(self.records, self.lists, strict=True)]

    def right_columns(self, features, sequence):
        columns = {
            name: [right_value(spec, record.get(name)) for record in self.records]
            for name, spec in features.items()
        }
        for name, spec in sequence.items():
            columns[name] = [[right_value(spec, step) for step in row.get(name, [])] for row in self.lists]
        return columns

    def right_columns_with_no_spec(self):
        features = {name: sr.VarLen(value[0]) for row in self.records for name, value in row.items() if value}
        steps = [(name, step) for row in self.lists for name, value in (row or {}).items() for step in value]
        return self.right_columns(features, {name: sr.VarLen(step[0]) for name, step in steps if step})


def _random_steps(rng, spec):
    return [random_feature(rng, spec) for _ in range(rng.choice([0, 1, 2, 5, 5, 66]))]


def as_lists(columns):
    return {name: column.tolist() for name, column in columns.items()}
