"""A part takes about the time and memory that it takes alone. The tests count bytes and operations, and never time."""

import dataclasses

import torch

from tests.laws.cases import ROUND, ROWS, in_turn, random_case, seeds
from tests.laws.checks import cost_of_a_step
from tests.laws.leaves import KINDS
from tests.laws.nestings import build, draw_model
from tests.laws.oracle import Entities, Leaf, pick


@seeds(ROUND)
def test_a_large_part_allocates_about_what_it_does_alone(seed):
    kind = in_turn([kind for kind in KINDS if not kind.is_plain_torch], seed)
    leaf = Leaf(kind)
    model = draw_model(seed, innermost=leaf)
    print(model)
    leaf.kind = dataclasses.replace(kind, make=kind.make_large)
    copies = sum(each is leaf.kind for each in model.leaves().values())
    alone = cost_of_a_step(leaf.kind.make(), rows=8 * copies).bytes
    nested = cost_of_a_step(build(model).float(), rows=8).bytes
    # Each of up to three levels copies the scores, the final logits and their gradients: most of a softmax's own cost.
    assert nested < 12 * alone


@seeds(5)
def test_the_operations_do_not_grow_with_the_rows(seed):
    case = random_case(seed)
    head = build(case.model).float()

    def operations(rows):
        mask = pick(case.mask, torch.arange(rows) % ROWS)
        return cost_of_a_step(head, rows, mask, limit=2**32).operations

    assert operations(200 * ROWS) < 2 * operations(4 * ROWS)


@seeds(ROUND, ROUND)
def test_the_operations_do_not_grow_with_the_entities(seed):
    leaf = Leaf(KINDS[seed])
    few = cost_of_a_step(build(Entities(leaf, 2)).float(), rows=2)
    many = cost_of_a_step(build(Entities(leaf, 500)).float(), rows=2)
    assert many.operations < 2 * few.operations
