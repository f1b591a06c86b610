import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import towercore as tc
from towercore.devices._scope import place_op


def where():
    return tc.current_device(), os.sched_getaffinity(0)


def on(core):
    return core.name, set(core.cpus)


def test_scopes_nest_and_restore(cores):
    outside = where()
    assert outside[0] == ""
    with tc.device("/cpu:0"):
        assert where() == on(cores[0])
        with tc.device("CPU:1"):
            assert where() == on(cores[1])
            with tc.device(""):
                assert where() == on(cores[1])
        assert where() == on(cores[0])
    assert where() == outside


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_any_exit_restores(cores, error):
    outside = where()
    with pytest.raises(error), tc.device(cores[1]):
        raise error
    assert where() == outside


def test_a_scope_object_can_be_entered_again(cores):
    outside, scope = where(), tc.device(cores[0])
    with scope, tc.device(cores[1]):
        with scope:
            assert where() == on(cores[0])
        assert where() == on(cores[1])
    assert where() == outside


def test_a_simulated_device_binds_nothing(cores):
    mask = os.sched_getaffinity(0)
    with tc.device("/sim:70"):
        assert where() == ("/device:SIM:70", mask)


def test_devices_keep_their_meaning_inside_a_scope(cores):
    listed = tc.list_devices()
    with tc.device(cores[1]), tc.device("/sim:0"), ThreadPoolExecutor(1) as pool:
        assert tc.list_devices() == pool.submit(tc.list_devices).result(10) == listed


def test_a_scope_belongs_to_one_thread(cores):
    outside = where()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(where).result(10)
        scope = tc.device(cores[1])
        with scope:
            assert pool.submit(where).result(10) == outside
            with pytest.raises(tc.ContextError, match="thread that entered it"):
                pool.submit(scope.__exit__, None, None, None).result(10)
            assert where() == on(cores[1])


def test_coroutines_may_leave_scopes_in_any_order(cores):
    async def visit(core):
        with tc.device(core):
            await asyncio.sleep(0)
            return where()

    async def both():
        return await asyncio.gather(*map(visit, cores))

    outside = where()
    assert asyncio.run(both())[1] == on(cores[1])
    assert where() == outside


@pytest.mark.parametrize(
    ("outer", "inner", "merged"),
    [
        ("/job:w", "/task:1", "/job:w/task:1"),
        ("/job:w/task:1/sim:2", "/task:0", "/job:w/task:0/device:SIM:2"),
        ("/sim:2", "/device:SIM:*", "/device:SIM:2"),
        ("/sim:2", "/device:*:5", "/device:SIM:5"),
        ("/sim:2", "/cpu:*", "/device:CPU:0"),
        ("/job:w", "/cpu:*", "/job:w/device:CPU:0"),
        ("/cpu:0", tc.DeviceSpec(device_type="sim"), "/device:SIM:0"),
    ],
)
def test_nested_names_merge(outer, inner, merged):
    with tc.device(outer), tc.device(inner):
        assert tc.current_device() == merged


@pytest.mark.parametrize("name", ["/gpu:0", "/cpu:99999", "/numa:5000", "gpu"])
def test_a_missing_device_lists_the_others(name):
    with pytest.raises(tc.DeviceError, match=r"/device:CPU:0.*/device:NUMA:"), tc.device(name):
        pass
    assert tc.current_device() == ""


@pytest.mark.parametrize("arguments", [(0,), (None,), (["/cpu:0"],), ("", "/cpu:0")])
def test_bad_arguments(arguments):
    with pytest.raises(tc.InvalidArgumentError), tc.device(*arguments):
        pass


def test_device_functions_apply_from_the_outside_in():
    seen = []

    def variables_to_1(op):
        return "/device:*:1" if op.op_type == "Variable" else op.device

    with tc.device("/sim:0", variables_to_1):
        with tc.device(device_function=seen.append):
            assert place_op("a/w", "Variable").name == "/device:SIM:1"
            assert place_op("a", "Linear") is None
        with tc.device(device_function=lambda op: "/sim:2"):
            assert place_op("a/w", "Variable").name == "/device:SIM:2"
    assert seen == [("a/w", "Variable", "/device:SIM:1"), ("a", "Linear", "/device:SIM:0")]
    assert place_op("a/w", "Variable") is None


def test_a_device_function_must_return_a_device():
    with tc.device("", lambda op: 1), pytest.raises(tc.InvalidArgumentError, match="1 for 'a/w'"):
        place_op("a/w", "Variable")
