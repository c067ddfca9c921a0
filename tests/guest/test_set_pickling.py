import pickle
import random

import pytest

from roundpen.guest.set_pickling import rebuild_set, reduce_set


def change(value, dice, scale):
    items = [str(dice.randrange(4 * scale)) for _ in range(dice.randrange(scale))]
    step = dice.randrange(6)
    if step < 3:
        value.update((list, set, dict.fromkeys)[step](items))
    elif step == 3:
        value.difference_update(items)
    else:
        for item in items:
            value.discard(item) if step == 4 or not value else value.pop()


@pytest.mark.parametrize(("scale", "rounds"), [(4, 500), (40, 500), (2000, 30), (300_000, 1)])
def test_a_copy_of_a_set_has_its_order_through_any_later_changes(scale, rounds):
    for seed in range(rounds):
        original, copy, dice = set(), set(), random.Random(seed)
        for _ in range(6):
            change(original, dice, scale)
        rebuild_set(copy, pickle.loads(pickle.dumps(reduce_set(original)[2])))
        assert list(copy) == list(original)
        for step in range(3):
            for value in (original, copy):
                change(value, random.Random(seed + step), scale)
            assert list(copy) == list(original)
