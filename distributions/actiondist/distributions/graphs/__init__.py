"""Dynamic programming on layered graphs, for the heads whose legal actions are the paths of one.

    _graph              what the algorithms need to know of a graph
    _cost_graph         the graph of a subset or a budget, whose state is the amount spent
    _table_graph        the graph of compiled constraints, whose transitions are tables
    _forward_backward   the partition function, marginals, their derivatives and samples
    _viterbi            the best path
    _feasibility        any path, or that there is none
    _engines            the one place that chooses between forward-backward and the fast paths of a budget

Scores are shaped `(rows, axes, values)` throughout, with -inf for a value that is illegal or is padding.
"""
