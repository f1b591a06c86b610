"""What `out` may be, beside a packer of the user's or a list of items."""

import numpy as np
import pytest
from support.strategy_suite import in_towers

import towercore as tc

pytestmark = pytest.mark.timeout(60)


class Unchanged(tc.Packer):
    def pack(self, grouped, out=None):
        return [list(values) for values in grouped], None

    def unpack(self, packed, info, out=None):
        return [list(values) for values in packed]


def test_an_out_may_overlap_the_tree_that_a_users_packer_reads():
    def step(ctx):
        x, y = np.arange(4.0), np.arange(4.0)
        ctx.all_reduce(x, out=x[::-1])
        return x.tolist(), ctx.reduce_scatter(y, 0, out=y[1:3]).tolist()

    with tc.MirroredStrategy(2, packer=Unchanged()) as strategy:
        assert in_towers(strategy, step).values == (([6, 4, 2, 0], [0, 2]), ([6, 4, 2, 0], [4, 6]))


@pytest.mark.parametrize("room", [None, [], ["", ""], np.empty(2, "U1")])
def test_a_list_of_items_takes_no_out(room):
    out = {"x": np.zeros(2), "names": room}
    tree = {"x": np.ones(1), "names": ["a"]}
    refusal = pytest.raises(tc.InvalidArgumentError, match=r"\['names'\] is a list of items")
    with tc.MirroredStrategy(2) as strategy, refusal:
        in_towers(strategy, lambda ctx: ctx.all_gather(tree, 0, out=out))
    assert not out["x"].any()
