"""A few combinations of settings in which every two values meet."""

import itertools
import random

_CANDIDATES = 40  # tried for each case, of which the one with the most new pairs is taken


def pairs_of(case):
    return set(itertools.combinations(case._asdict().items(), 2))


def all_pairs(case_type, factors, *tiers):
    """Cases that hold each pair of values which any wanted case holds. The same ones on every run.

    Args:
        case_type: A named tuple with a field for each factor.
        factors: Each factor's values.
        tiers: Functions that say if a case is wanted. A later one supplies only the pairs that the earlier ones lack.
    """
    every_case = list(itertools.starmap(case_type, itertools.product(*(factors[name] for name in case_type._fields))))
    chooser = random.Random(0)
    cases = []
    covered = set()
    for is_wanted in tiers:
        wanted = list(filter(is_wanted, every_case))
        chooser.shuffle(wanted)
        for case in wanted:
            while missing := pairs_of(case) - covered:
                best = _best_with(min(missing, key=str), wanted, covered, chooser)
                cases.append(best)
                covered |= pairs_of(best)
    return cases


def _best_with(pair, cases, covered, chooser):
    (first, first_value), (second, second_value) = pair
    having = [case for case in cases if (getattr(case, first), getattr(case, second)) == (first_value, second_value)]
    candidates = chooser.choices(having, k=_CANDIDATES)
    return max(candidates, key=lambda case: len(pairs_of(case) - covered))


def name_of(case):
    """For a test's id. It leaves out what is switched off."""
    words = [name if value is True else value for name, value in case._asdict().items() if value]
    return "-".join(words)
