"""Rules for `ConstrainedHead`. `Automaton` is the general one, and the others are a few lines on top of it."""

from actiondist.constraints._automaton import Automaton
from actiondist.constraints._common import AllDifferent, Forbid, Sum

__all__ = ["AllDifferent", "Automaton", "Forbid", "Sum"]
