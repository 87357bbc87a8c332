"""One significance level for all the tests that compare samples with a distribution.

They are seeded, but any change to the random stream draws them all again. By Bonferroni's inequality, the chance that
one or more of them then fails on correct code is at most `FAMILY_LEVEL`, however they depend on each other.
"""

FAMILY_LEVEL = 1e-3
MOST_TESTS = 10_000  # an upper bound on the p-values that the whole suite checks, with room to grow

LEVEL = FAMILY_LEVEL / MOST_TESTS
"""A test of samples asserts that its p-value is above this."""
