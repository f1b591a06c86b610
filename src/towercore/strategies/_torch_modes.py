"""Gives towers the modes that PyTorch keeps for each thread, as their caller has them."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any


def inheriting(tower: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `tower`, so that another thread runs it with this one's gradient mode and autocast."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "inference_mode"):  # It is absent, or still being imported.
        return tower
    has_grad, scopes = torch.is_grad_enabled(), []
    if torch.is_inference_mode_enabled():
        scopes.append(torch.inference_mode)
    if torch.is_autocast_enabled("cpu"):
        dtype, has_cache = torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()
        scopes.append(functools.partial(torch.autocast, "cpu", dtype, cache_enabled=has_cache))

    def with_grad_mode(*args: Any, **kwargs: Any) -> Any:
        """The mode need not be restored, since the thread runs only towers."""
        if torch.is_grad_enabled() != has_grad:
            torch.set_grad_enabled(has_grad)
        return tower(*args, **kwargs)

    def in_scopes(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope())
            return with_grad_mode(*args, **kwargs)

    return in_scopes if scopes else with_grad_mode
