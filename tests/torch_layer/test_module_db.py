"""The samples that PyTorch's wheel has for its own recurrent modules, with those as the control."""

import copy
import itertools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import towercore as tc

pytestmark = pytest.mark.peer


def outcome(module, given):
    def leaf(x):
        return x.detach().clone().requires_grad_(x.is_floating_point())

    args, kwargs = tree_map_only(torch.Tensor, leaf, (given.args, given.kwargs))
    result = [x for x in tree_leaves(module(*args, **kwargs)) if torch.is_tensor(x)]
    inputs = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    loss = sum(x.sin().sum() for x in result if x.is_floating_point())
    return result, torch.autograd.grad(loss, [*inputs, *module.parameters()])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_every_sample_runs_on_the_kernels_with_pytorchs_results(kind, only_on_kernels):
    with warnings.catch_warnings(action="ignore"), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_modules import module_db

    (info,) = [each for each in module_db if each.module_cls is getattr(torch.nn, kind)]
    count = 0
    torch.manual_seed(0)
    for dtype, training in itertools.product([torch.float32, torch.float64], [False, True]):
        for sample in info.module_inputs_func(info, "cpu", dtype, False, training):
            made = sample.constructor_input
            stock = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            ours = tc.torch.convert(copy.deepcopy(stock))
            tolerance = 1e-4 if dtype == torch.float32 else 1e-10
            got, want = (outcome(module, sample.forward_input) for module in (ours, stock))
            torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
            count += 1
    assert count >= 64
