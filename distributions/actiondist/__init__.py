"""Action masking and constrained action distributions in pure PyTorch."""

from actiondist import authoring as authoring
from actiondist import constraints as constraints
from actiondist import testing as testing
from actiondist._bins import Bins
from actiondist._errors import InvalidInput, NoLegalAction
from actiondist.distributions._categorical import JointCategorical, MaskedCategorical, MultiCategorical
from actiondist.distributions._distribution import ActionDistribution
from actiondist.heads._autoregressive import AutoregressiveHead
from actiondist.heads._budget import BudgetHead, SubsetHead
from actiondist.heads._categorical import CategoricalHead, MultiCategoricalHead
from actiondist.heads._composite import CompositeHead
from actiondist.heads._gaussian import GaussianHead
from actiondist.heads._head import Head
from actiondist.heads._joint import JointHead
from actiondist.heads._linear import LinearCategoricalHead
from actiondist.heads._per_entity import PerEntityHead
from actiondist.heads._spec import HeadSpec
from actiondist.heads._transforms import Bias, Ordinal, Temperature
from actiondist.heads._unimodal import UnimodalHead
from actiondist.masks._bits import mask_from_bits
from actiondist.masks._indices import mask_from_indices
from actiondist.masks._legal_indices import LegalIndices
from actiondist.masks._parsed import Limits

# isort: split
# These are written with the public names above, so they come last.
from actiondist.heads._bounded import BoundedHead
from actiondist.heads._constrained import ConstrainedHead
from actiondist.heads._matching import MatchingHead
from actiondist.heads._ranking import RankingHead
from actiondist.heads._simplex import SimplexHead

__all__ = [
    "ActionDistribution",
    "AutoregressiveHead",
    "Bias",
    "Bins",
    "BoundedHead",
    "BudgetHead",
    "CategoricalHead",
    "CompositeHead",
    "ConstrainedHead",
    "GaussianHead",
    "Head",
    "HeadSpec",
    "InvalidInput",
    "JointCategorical",
    "JointHead",
    "LegalIndices",
    "Limits",
    "LinearCategoricalHead",
    "MaskedCategorical",
    "MatchingHead",
    "MultiCategorical",
    "MultiCategoricalHead",
    "NoLegalAction",
    "Ordinal",
    "PerEntityHead",
    "RankingHead",
    "SimplexHead",
    "SubsetHead",
    "Temperature",
    "UnimodalHead",
    "mask_from_bits",
    "mask_from_indices",
]
