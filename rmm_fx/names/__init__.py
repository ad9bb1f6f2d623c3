"""From a parameter to the names that its layer goes by, and the rule that those names match.

A compiled graph knows its parameters but not their names: it may be one block of a model, or a
fragment after a graph break. So names come from the live modules that hold each parameter.
"""

from rmm_fx.names.naming import Holder, Names, Owner, nearest_caller
from rmm_fx.names.weights import linear_weights, matrix_parameters, within

__all__ = [
    "Holder",
    "Names",
    "Owner",
    "linear_weights",
    "matrix_parameters",
    "nearest_caller",
    "within",
]
