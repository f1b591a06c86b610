"""Ranks go on with one model, or all raise. Metrics, fetch and distribute act as on threads."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import os
import pickle
import random
from unittest import mock

import numpy as np
import pytest
from job import CHECKS, LAST, RANK, SIZE, WORLD, check

import towercore as tc
from towercore import nn
from towercore.distribute import _mirror

X = np.random.default_rng(0).standard_normal((4 * SIZE, 3))


def make_model():
    return nn.Sequential("m", [nn.Linear("a", 2), nn.Linear("b", 1)])


def step(optimizer, x, **options):
    y, pullback = optimizer.model.vjp(x)
    return optimizer.apply(pullback(y - 1)[1], **options)


def train(strategy, optimizer):
    strategy.for_each_tower(step, optimizer, strategy.distribute(X, axis=0))


def is_one_model(model):
    own = [variable.value.tobytes() for variable in model.parameters().values()]
    return all(theirs == own for theirs in WORLD.allgather(own))


def mismatch(message):
    return pytest.raises(tc.TowerMismatchError, match=message)


def changes(strategy, optimizer):
    """The ways in which one rank can drift, each with what the refusal calls it."""
    model = optimizer.model
    bias = model.parameters()["m/a/bias"]

    def behind_the_step():
        before = strategy.step
        step(optimizer, X[:2] + RANK)
        strategy.step = before

    def moments_alone():
        values = {variable: variable.value for variable in model.parameters().values()}
        behind_the_step()
        for variable, value in values.items():
            variable.assign(value)

    return {
        "variable 'm/a/bias'": lambda: bias.assign(bias.value + 1),
        "variable 'm/./(kernel|bias)'": lambda: tc.checkpoint.load_weights(
            "old.safetensors", model
        ),
        "step is": lambda: tc.checkpoint.load("old.safetensors", model, optimizer),
        "strategy's step is": lambda: setattr(strategy, "step", strategy.step + 1),
        "differs": behind_the_step,
        "optimizer's state": moments_alone,
        "learning_rate is": lambda: setattr(
            optimizer, "learning_rate", optimizer.learning_rate / 2
        ),
        "clip_norm is": lambda: setattr(optimizer, "clip_norm", (optimizer.clip_norm or 1) / 2),
        "weight_decay is": lambda: setattr(optimizer, "weight_decay", optimizer.weight_decay + 0.1),
        "trainable": lambda: setattr(bias, "trainable", not bias.trainable),
    }


@contextlib.contextmanager
def training(devices=1):
    with tc.mpi.MPIStrategy(devices=devices, timeout=60) as strategy:
        optimizer = nn.Adam(make_model().build(X), 0.1)
        tc.checkpoint.save("old.safetensors", optimizer.model, optimizer)
        train(strategy, optimizer)
        yield strategy, optimizer


@check
def an_optimizer_from_outside_the_scope_is_saved_with_the_ranks_step():
    strategy, optimizer = tc.mpi.MPIStrategy(devices=1), nn.SGD(make_model().build(X))
    train(strategy, optimizer)
    with strategy:
        tc.checkpoint.save("outside.safetensors", optimizer.model, optimizer)
        tc.checkpoint.load("outside.safetensors", optimizer.model, optimizer)
        assert strategy.step == 1


@check
def a_rank_may_train_a_model_of_its_own_on_threads():
    with tc.mpi.MPIStrategy(devices=1) as strategy, tc.MirroredStrategy(1) as local:
        own = nn.SGD(nn.Linear("probe", 1).build(X))
        for _ in range(2):
            strategy.for_each_tower(int)
            local.for_each_tower(step, own, X * RANK)
        strategy.for_each_tower(int)
    assert is_one_model(own.model) == (SIZE == 1)


@check
def a_further_reset_of_a_metric_on_one_rank_is_refused():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        metric = tc.TowerLocalVariable(0.0)
        metric.reset()
        strategy.for_each_tower(metric.assign_add, 1.0)
        if RANK == LAST:
            metric.reset()
        with mismatch("TowerLocalVariable") if SIZE > 1 else contextlib.nullcontext():
            assert metric.value == 0


@check
def each_drift_is_named_until_all_ranks_make_it():
    for index in range(10):
        with training() as (strategy, optimizer):
            message, change = list(changes(strategy, optimizer).items())[index]
            tc.checkpoint.save("now.safetensors", optimizer.model, optimizer)
            if index % SIZE == RANK:
                change()
            for _ in range(2):
                with mismatch(f"(?s){message}.*Every rank must"):
                    train(strategy, optimizer)
            optimizer.model.parameters()["m/a/bias"].trainable = True
            tc.checkpoint.load("now.safetensors", optimizer.model, optimizer)
            train(strategy, optimizer)
            assert is_one_model(optimizer.model)


@check
def after_random_changes_all_ranks_have_one_model_or_all_raise():
    outcomes = collections.Counter()
    for seed in range(int(os.environ.get("TOWERCORE_TEST_EXAMPLES", 40))):
        rng, kept = random.Random(seed), []
        with training(rng.choice([1, 2])) as (strategy, optimizer):
            model = optimizer.model
            kernel = model.parameters()["m/b/kernel"]
            harmless = [
                lambda model=model, kept=kept: kept.append(copy.deepcopy(model)),
                lambda kept=kept: kept.append(make_model().build(X)),
                lambda kernel=kernel: kernel.assign(kernel.value),
                kept.clear,
            ]
            for _ in range(4):
                is_harmless = rng.random() < 0.5
                choices = harmless if is_harmless else list(changes(strategy, optimizer).values())
                change, who = rng.choice(choices), rng.choice([*range(SIZE), None])
                is_inside = is_harmless and rng.random() < 0.3 and change is not harmless[2]
                if who in (RANK, None) and not is_inside:
                    change()
                try:
                    strategy.for_each_tower(change if is_inside and who == RANK else int)
                    train(strategy, optimizer)
                    outcome = "trained"
                except tc.TowerMismatchError:
                    outcome = "refused"
                assert set(WORLD.allgather(outcome)) == {outcome}, seed
                outcomes[outcome] += 1
                if outcome == "refused":
                    assert not is_harmless, seed
                    break
                assert is_one_model(model), seed
    assert min(outcomes["trained"], outcomes["refused"]) > 5, outcomes


@check
def a_step_reads_only_what_has_changed():
    with training() as (strategy, optimizer):
        table = tc.Variable(np.zeros(7))
        train(strategy, optimizer)
        with mock.patch.object(_mirror, "checksum", wraps=_mirror.checksum) as checksum:
            optimizer.learning_rate = 0.01
            table.assign(np.ones(7))
            for _ in range(3):
                train(strategy, optimizer)
        assert [call.args[0].shape for call in checksum.call_args_list] == [(7,)]


@check
def a_variable_of_some_ranks_does_not_hide_its_original():
    for way in ("copy", "before", "after", "pickle"):
        with tc.mpi.MPIStrategy(devices=1) as strategy:
            own = tc.Variable(np.full(2, -1.0), name="w") if way == "before" and RANK == 0 else None
            shared = tc.Variable(np.full(2, float(RANK)), name="w")
            if RANK == LAST and way != "before":
                makers = {"copy": copy.deepcopy, "pickle": lambda v: pickle.loads(pickle.dumps(v))}
                own = makers.get(way, lambda v: tc.Variable(v.value, name="w"))(shared)
            strategy.for_each_tower(int)
            assert shared.value.tolist() == [0, 0]
            if own is not None:
                assert own.value[0] == (-1 if way == "before" else LAST)
                own.assign([5.0, 5.0])
            strategy.for_each_tower(int)
            del own, shared


@check
def a_new_variable_that_only_another_rank_than_0_has_assigned_is_not_overwritten():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        table = tc.Variable(np.zeros(2), name="table")
        if RANK == LAST:
            table.assign([3.0, 4.0])
        with mismatch("'table' differs"):
            strategy.for_each_tower(int)
        table.assign(tc.mpi.broadcast(table.value, LAST))
        assert strategy.fetch(strategy.for_each_tower(lambda: table.value)).tolist() == [3, 4]


@check
def a_model_that_one_rank_built_early_is_matched_with_those_built_in_towers():
    for is_trained in (False, True):
        with tc.mpi.MPIStrategy(devices=1) as strategy:
            model = make_model()
            if RANK == 0:
                model.build(X).parameters()["m/a/bias"].assign([1.0, 2.0])
            strategy.for_each_tower(int)
            if not is_trained:
                strategy.for_each_tower(model, X)
            with mismatch("m/a/bias"):
                train(strategy, nn.SGD(model)) if is_trained else strategy.for_each_tower(int)
        del model


@check
def what_differs_within_an_update_is_refused():
    with training() as (strategy, optimizer):
        grads = {"m/b/bias": np.array([1.0 if RANK else -1.0])}
        with mismatch("different gradients"):
            strategy.for_each_tower(optimizer.apply, grads, reduced=True)
        with mismatch("beta1 is"):
            train(strategy, nn.Adam(optimizer.model, beta1=0.5 if RANK else 0.9))
        with mismatch("optimizer's state"):
            train(strategy, nn.Adam(optimizer.model, 0.1) if RANK else optimizer)
        with pytest.raises(tc.NonFiniteError):
            strategy.for_each_tower(step, optimizer, X * (np.nan if RANK else 1))
        assert strategy.step == 1
        train(strategy, optimizer)
        assert is_one_model(optimizer.model)


@check
def uneven_shards_need_a_weight():
    with training() as (strategy, optimizer):
        for shards in (
            strategy.distribute(X[1:], 0),
            strategy.distribute(X[RANK:], 0, per_rank=True),
        ):
            with pytest.raises(tc.InvalidArgumentError, match=r"weight=len\(shard\)"):
                strategy.for_each_tower(step, optimizer, shards)
            strategy.for_each_tower(step, optimizer, shards, weight=1)
        strategy.for_each_tower(step, optimizer, strategy.distribute(X + RANK, 0, per_rank=True))


@dataclasses.dataclass
class Result:
    loss: float
    own: object


@check
def fetch_refuses_just_the_parts_that_differ():
    def results(value):
        return strategy.for_each_tower(lambda: (Result(0.5, value), [np.ones(2)] * (RANK + 1)))

    with tc.mpi.MPIStrategy(devices=1) as strategy:
        makers = [
            lambda n: -1 - n,
            lambda n: np.arange(100_000) + n,
            lambda n: np.eye(5)[n],
            lambda n: "x" * 5000 + "yz"[n > 0] * 50,
            lambda n: [0.5] * 1000 + [n],
            lambda n: {"a", "b", n},
            lambda n: datetime.date(2024, 1, 1 + n),
            lambda n: tc.IndexedSlices([n], [1.0], (9,)),
        ]
        for make in makers:
            record, arrays = results(make(RANK)).unzip()
            assert strategy.fetch(record.unzip().loss) == 0.5
            for value in (record, record.unzip().own, arrays):
                with pytest.raises(tc.InvalidArgumentError, match="differs between the ranks"):
                    strategy.fetch(value)
            same = results(make(1)).unzip()[0]
            if RANK == 0:  # It is no call that all must make.
                assert strategy.fetch(same) is same.values[0]
        laid_out = np.arange(10_000.0).reshape(100, 100).copy("F" if RANK else "C")
        strategy.fetch(strategy.for_each_tower(lambda: laid_out))
        shards = strategy.distribute({"x": X, "scale": 2}, {"x": 0, "scale": None})
        assert strategy.fetch(shards.unzip()["scale"]) == 2
        for value in (shards, tc.PerDevice([RANK])):
            with pytest.raises(tc.InvalidArgumentError, match="expected a mirrored value"):
                strategy.fetch(value)


@check
def update_in_a_merge_function_refuses_what_differs():
    def merge(same, own):
        def update(strategy, same, own):
            strategy.update(total, lambda variable, x: variable.value + x, same)
            strategy.fetch(own)

        tc.current_tower_context().merge_call(update, same, own=own)

    with tc.mpi.MPIStrategy(devices=1) as strategy:
        total = tc.Variable(0.0)
        strategy.for_each_tower(merge, 1.0, 2)
        with pytest.raises(tc.InvalidArgumentError, match="differs between the ranks"):
            strategy.for_each_tower(merge, 1.0, RANK)
        assert total.value == 2


@check
def distribute_compares_values():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        for size in (10, 100_000):
            rows = np.random.default_rng(RANK).permutation(size)
            for batch in (rows, rows.tolist(), list(map(str, rows))):
                with mismatch(r"\['rows'\] with values.*one seed"):
                    strategy.for_each_tower(len, strategy.distribute({"rows": batch}, 0))
        shards = strategy.distribute(rows, 0)
        with mismatch("different batches"):
            tc.mpi.all_gather(shards.values[0], 0)
        if RANK == 0:  # A rank may cut a batch for itself.
            strategy.distribute(rows, 0)
        strategy.distribute(X, 0)
        assert tc.mpi.all_reduce(1) == SIZE


@check
def a_metric_counts_all_towers_wherever_it_is_read():
    seen, rare = tc.TowerLocalVariable(0), tc.TowerLocalVariable(0)
    seen.assign(100)
    seen.assign_add(10)
    with tc.mpi.MPIStrategy(devices=2) as strategy:
        strategy.for_each_tower(seen.assign_add, 1)
        strategy.for_each_tower(lambda: RANK == LAST and rare.assign_add(1))
        assert seen.value == 110 + 2 * SIZE
    assert (seen.value, strategy.fetch(rare)) == (110 + 2 * SIZE, 2)
    with pytest.raises(tc.ContextError, match="only that rank's part"):
        copy.deepcopy(seen).value  # noqa: B018
    with strategy.scope():
        if RANK == 0:
            seen.reset()
        with mismatch("alike on all ranks"):
            seen.value  # noqa: B018
        seen.assign(7)
        assert seen.value == 7


@check
def a_checkpoint_needs_one_extra_and_can_be_saved_alone_after_the_scope():
    with training() as (_, optimizer):
        for own in (RANK, (np.arange(50_000) == 777) * RANK):
            with mismatch(r"extra\['own'\] differs.*gather"):
                tc.checkpoint.save("extra.safetensors", None, extra={"same": X, "own": own})
        assert not os.path.exists("extra.safetensors")
    if RANK == LAST:
        tc.checkpoint.save("alone.safetensors", optimizer.model, optimizer)
        with tc.MirroredStrategy(1) as later:
            tc.checkpoint.load("alone.safetensors", optimizer.model, optimizer)
        assert later.step == 1


@dataclasses.dataclass(frozen=True)
class Sensor:
    kind: str
    serial: int = dataclasses.field(repr=False)


@check
def keys_that_print_alike_are_told_apart():
    a, b = Sensor("heat", 1), Sensor("heat", 2)
    counts = dict([(a, np.array(1)), (b, np.array(100))][:: -1 if RANK else 1])
    assert tc.mpi.all_reduce(counts) == {a: SIZE, b: 100 * SIZE}
    assert tc.mpi.all_reduce(counts, out=counts) is counts
    assert counts == {a: SIZE, b: 100 * SIZE}
    with mismatch("expected the key Sensor"):
        tc.mpi.all_reduce({b if RANK else a: np.ones(1)})


@check
def pythons_numbers_reduce_as_in_python():
    assert tc.mpi.all_reduce([0.5 if RANK else 0, RANK > 0]) == [LAST / 2, LAST]
    assert tc.mpi.all_reduce(np.ones(2, "f4") if RANK else 0).tolist() == [LAST] * 2
    assert int(tc.mpi.all_reduce((2**63 - 1) * (RANK < 2))) == 2**64 - 2
    assert tc.mpi.all_reduce([2**62 + 1, -(2**62), 0][min(RANK, 2)], "mean") == 1 / SIZE
    with pytest.raises(tc.InvalidArgumentError, match="does not fit in 64 bits"):
        tc.mpi.all_reduce(2**40, "prod")
    with tc.mpi.MPIStrategy(devices=2) as strategy:
        with pytest.raises(tc.InvalidArgumentError, match="does not fit in 64 bits"):
            strategy.reduce(tc.PerDevice([2**62] * 2))
        prefixes = strategy.for_each_tower(lambda: tc.current_tower_context().scan(RANK > 0))
        assert strategy.gather(strategy.for_each_tower(np.atleast_1d, prefixes), 0)[-1] == 2 * LAST


for each in CHECKS[__name__]:
    each()
print(f"rank {RANK} passed", flush=True)
