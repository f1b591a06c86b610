import pytest
from hypothesis import given
from hypothesis import strategies as st

import towercore as tc

numbers = st.none() | st.integers(0, 999)
words = st.sampled_from([None, "w", "Ps_1", "task", "cpu"])
specs = st.builds(tc.DeviceSpec, words, numbers, numbers, words, numbers)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("", (None,) * 5),
        ("/cpu:0", (None, None, None, "CPU", 0)),
        ("CPU:1", (None, None, None, "CPU", 1)),
        ("numa", (None, None, None, "NUMA", None)),
        ("/DEVICE:gpu", (None, None, None, "GPU", None)),
        ("/job:w/replica:0/task:3/device:CPU:*", ("w", 0, 3, "CPU", None)),
        ("/Task:2/JOB:Ps", ("Ps", None, 2, None, None)),
        ("/device:*:4", (None, None, None, None, 4)),
    ],
)
def test_parse(name, fields):
    assert tc.DeviceSpec.parse(name) == tc.DeviceSpec(*fields)


@pytest.mark.parametrize(
    "name",
    ["/cpu:-1", "/cpu:x", "/cpu:", "cpu:0:1", "/cpu:0/numa:0", "/task:a", "/job:3", "/job", "a b"],
)
def test_malformed_names(name):
    with pytest.raises(tc.DeviceError, match="malformed device name"):
        tc.DeviceSpec.parse(name)


@pytest.mark.parametrize("fields", [{"job": 1}, {"job": "a/b"}, {"task": -1}, {"replica": 1.0}])
def test_bad_fields(fields):
    with pytest.raises(tc.InvalidArgumentError, match=next(iter(fields))):
        tc.DeviceSpec(**fields)


@given(specs)
def test_names_round_trip(spec):
    assert tc.DeviceSpec.parse(str(spec)) == spec


def test_merge_takes_inner_fields_first_even_zeros():
    outer, inner = tc.DeviceSpec("w", 1, 2, "CPU", 3), tc.DeviceSpec(task=0, device_index=0)
    assert outer.merge(inner) == tc.DeviceSpec("w", 1, 0, "CPU", 0)
