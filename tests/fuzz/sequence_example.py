"""tf.SequenceExample, with and without specs: the kernel against its twin."""

from tests.fuzz._parsers import STEPS, make_check, make_seeds

NATIVE = True
QUICK_RUNS = 2000

check = make_check(sequences=True)


def seeds():
    return make_seeds(STEPS)
