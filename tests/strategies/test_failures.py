import random
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import numpy as np
import pytest
from support.strategy_suite import in_towers

import towercore as tc
from towercore._kernels import exchange as kernels


def test_the_caller_gets_the_real_exception():
    error = KeyError("planted")

    def failing_tower(ctx):
        if ctx.tower_id == 1:
            raise error
        try:
            ctx.barrier()
        except Exception:
            pytest.fail("a released tower must not see an ordinary exception")

    with tc.MirroredStrategy(3) as strategy, pytest.raises(KeyError) as caught:
        in_towers(strategy, failing_tower)
    assert caught.value is error
    assert error.__notes__ == [f"Raised in tower 1 on {strategy.devices[1].name}."]
    assert traceback.extract_tb(error.__traceback__)[-1].name == "failing_tower"


def test_every_tower_can_catch_a_collectives_error():
    def tower(ctx):
        with pytest.raises(ZeroDivisionError):
            ctx.merge_call(lambda _: 1 / 0)
        with pytest.raises(tc.InvalidArgumentError, match=r"tower 1 at \['w'\]: expected shape"):
            ctx.all_reduce({"w": np.ones(ctx.tower_id)})
        return ctx.all_reduce(1)

    with tc.MirroredStrategy(2) as strategy:
        assert in_towers(strategy, tower).values == (2, 2)


def test_a_mismatch_names_each_call_site():
    def tower(ctx):
        if ctx.tower_id == 0:
            ctx.barrier()
        elif ctx.tower_id == 1:
            ctx.all_reduce(1)

    line = tower.__code__.co_firstlineno
    with tc.MirroredStrategy(3) as strategy, pytest.raises(tc.TowerMismatchError) as caught:
        in_towers(strategy, tower)
    _, first, second, third = str(caught.value).splitlines()
    assert first.endswith(f"called barrier() at {__file__}:{line + 2}")
    assert second.endswith(f"called all_reduce('sum') at {__file__}:{line + 4}")
    assert third.endswith(f"tower 2 on {strategy.devices[2].name} returned")


def test_merge_functions_compare_by_code():
    with tc.MirroredStrategy(2) as strategy:
        closures = in_towers(strategy, lambda ctx: ctx.merge_run(lambda _: ctx.tower_id))
        assert closures.values == (0, 0)
        functions = tc.PerDevice([lambda _: 1, lambda _: 2])
        with pytest.raises(tc.TowerMismatchError, match="merge_call"):
            in_towers(strategy, lambda ctx, fn: ctx.merge_call(fn), functions)


@pytest.fixture
def unstick():
    event = threading.Event()
    yield event
    event.set()


def test_a_stuck_tower_is_named_and_replaced(unstick):
    def tower(ctx):
        if ctx.tower_id:
            unstick.wait()
        ctx.barrier()

    with tc.MirroredStrategy(2, timeout=0.5) as strategy:
        with pytest.raises(tc.TowerTimeoutError, match=r"tower 1 on \S+ is still running at"):
            in_towers(strategy, tower)
        assert in_towers(strategy, lambda ctx: ctx.all_reduce(1)).values == (2, 2)


def test_a_failure_does_not_wait_for_ever_for_a_stuck_tower(unstick, monkeypatch):
    monkeypatch.setattr(kernels, "GRACE_AFTER_FAILURE_SECONDS", 0.1)
    with tc.MirroredStrategy(2) as strategy, pytest.raises(ZeroDivisionError, match="Left behind"):
        in_towers(strategy, lambda ctx: unstick.wait() if ctx.tower_id else 1 / 0)


def test_an_idle_strategy_uses_no_cpu():
    def tower():
        return time.pthread_getcpuclockid(threading.get_ident())

    with tc.MirroredStrategy(2) as strategy:
        clocks = strategy.for_each_tower(tower).values
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(0.3)
        assert sum(map(time.clock_gettime, clocks)) - before < 0.03


def stress_round(strategy, rng):
    count = strategy.num_towers
    calls = rng.choices(["all_reduce", "merge", "gather", "barrier"], k=rng.randint(1, 4))
    size = rng.choice([1, 100, 30_000])
    fault = rng.choice([None, None, "raise", "return", "other"])
    where = rng.randrange(count), rng.randrange(len(calls))
    delays = {(rng.randrange(count), at): rng.random() * 3e-4 for at in range(len(calls))}

    def tower(ctx):
        for at, call in enumerate(calls):
            time.sleep(delays.get((ctx.tower_id, at), 0))
            if (ctx.tower_id, at) == where and fault:
                if fault == "raise":
                    raise ZeroDivisionError
                return ctx.all_reduce(0, "max") if fault == "other" else None
            if call == "all_reduce":
                total = ctx.all_reduce(np.full(size, ctx.tower_id + at))
                assert (total == sum(range(count)) + count * at).all()
            elif call == "merge":
                assert ctx.merge_call(lambda s, v: s.reduce(v), at) == count * at
            elif call == "gather":
                assert ctx.all_gather(np.array([ctx.tower_id]), 0).tolist() == list(range(count))
            else:
                ctx.barrier()
        return None

    if fault == "raise" or (fault and count > 1):
        with pytest.raises(ZeroDivisionError if fault == "raise" else tc.TowerMismatchError):
            in_towers(strategy, tower)
    else:
        in_towers(strategy, tower)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("rounds", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_stress(rounds):
    rng = random.Random(rounds)
    before = set(threading.enumerate())
    for _ in range(rounds // 20):
        with tc.MirroredStrategy(rng.randint(1, 16), sequential=rng.random() < 0.15) as strategy:
            for _ in range(20):
                stress_round(strategy, rng)
    assert set(threading.enumerate()) <= before


def run_script(source):
    prelude = "import os, signal, threading, time, numpy as np, towercore as tc\n"
    command = [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_ctrl_c_during_a_collective():
    assert run_script("""
        def tower():
            ctx = tc.current_tower_context()
            if ctx.tower_id:
                time.sleep(0.1)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(1000)
            ctx.barrier()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with tc.MirroredStrategy(2) as strategy:
            try:
                strategy.for_each_tower(tower)
            except KeyboardInterrupt:
                print(strategy.reduce(strategy.for_each_tower(lambda: 1)))
    """) == ["2"]


def test_ctrl_c_leaves_no_half_applied_update():
    assert run_script("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        layer = tc.nn.Linear("linear", 3)
        layer.build(np.ones((1, 2)))
        for variable in layer.parameters().values():
            variable.assign(np.zeros(variable.shape))
        grads = {path: -np.ones(v.shape) for path, v in layer.parameters().items()}
        optimizer = tc.nn.SGD(layer, learning_rate=1.0)

        def train():
            while True:
                optimizer.apply(grads)

        with tc.MirroredStrategy(2) as strategy:
            strategy.for_each_tower(optimizer.apply, grads)
            for attempt in range(30):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.005 + attempt * 1e-4)
                    strategy.for_each_tower(train) if attempt % 2 else train()
                except KeyboardInterrupt:
                    for variable in layer.parameters().values():
                        assert (variable.value == strategy.step).all()
            print(strategy.step > 1)
    """) == ["True"]


def test_an_inherited_strategy_works_after_a_fork():
    assert run_script("""
        def work():
            tc.partition(np.ones((1000, 1000)), 2)
            return strategy.for_each_tower(lambda: tc.current_tower_context().all_reduce(1))

        with tc.MirroredStrategy(2) as strategy:
            work()
            child = os.fork()
            if child:
                assert os.waitpid(child, 0)[1] == 0
            print(work().values[0])
    """) == ["2", "2"]


def test_an_optimizer_for_each_tower_is_explained():
    model = tc.nn.Linear("fit", 1).build(np.ones((1, 2)))
    optimizers = tc.PerDevice([tc.nn.SGD(model), tc.nn.SGD(model)])
    with (
        tc.MirroredStrategy(2, timeout=20) as strategy,
        pytest.raises(tc.TowerMismatchError, match="all towers must use one optimizer"),
    ):
        strategy.for_each_tower(tc.nn.SGD.apply, optimizers, {})


def test_sequential_must_be_a_bool():
    with pytest.raises(tc.InvalidArgumentError, match="sequential must be True or False"):
        tc.MirroredStrategy(2, sequential="no")


def test_a_collection_while_a_mismatch_is_described_does_not_deadlock():
    assert run_script("""
        import gc

        def tower():
            for _ in range(20):
                garbage = [threading.local()]
                garbage.append(garbage)
            if tc.current_tower_context().tower_id:
                tc.current_tower_context().barrier()

        with tc.MirroredStrategy(6) as strategy:
            for threshold in range(1, 200):
                gc.set_threshold(threshold)
                try:
                    strategy.for_each_tower(tower)
                except tc.TowerMismatchError:
                    pass
        print(gc.isenabled())
    """) == ["True"]
