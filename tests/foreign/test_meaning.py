"""Labels, units and masks, as the real libraries hold them."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import towercore as tc
from towercore.foreign.bare import bare_values
from towercore.foreign.meaning import Labelled, compare, meaning_of

pytestmark = pytest.mark.peer
pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")
u = pytest.importorskip("astropy.units")
table = pytest.importorskip("astropy.table")
nddata = pytest.importorskip("astropy.nddata")
Masked = pytest.importorskip("astropy.utils.masked").Masked
Q = pytest.importorskip("pint").UnitRegistry().Quantity

ONES = np.ones(2)
BIG = 2**60 + 1
DAYS = pd.date_range("2020", periods=2)


def series(index):
    return pd.Series(np.ones(len(index)), index)


def grid(*dims, **coords):
    return xr.DataArray(np.ones((2, 2)), coords, dims)


def levels(*names):
    return series(pd.MultiIndex.from_product([[0, 1], [0, 1]], names=names))


@pytest.fixture(params=["in place", "pickled"])
def check(request):
    def check(values, **options):
        meanings = list(map(meaning_of, values))
        if request.param == "pickled":
            pickled = pickle.dumps(meanings)
            assert not any(name in pickled for name in (b"pandas", b"xarray"))
            meanings = pickle.loads(pickled)
        compare(meanings, "input {}".format, **options)
        return meanings

    return check


@pytest.mark.parametrize(
    "values",
    [
        [series(range(3)), series([0, 1, 2]), series([0.0, 1.0, 2.0])],
        [series(range(0, 5, 2)), series(range(0, 6, 2))],
        [series(["a", "a", None]), series(pd.Categorical(["a", "a", np.nan]))],
        [series([np.nan, 1.5]), series(pd.array([None, 1.5], "Float64"))],
        [series(DAYS.as_unit("s")), series(DAYS.as_unit("ns")), series(DAYS.astype(object))],
        [series(DAYS.tz_localize("UTC")), series(DAYS.tz_localize("UTC").tz_convert("Etc/GMT-2"))],
        [series(pd.interval_range(0, 2)), series(pd.interval_range(0.0, 2.0))],
        [levels("a", "b"), levels("a", "b")],
        [grid("x", "y", x=[3, 1]), grid("x", "y", x=[3.0, 1.0])],
        [ONES * u.N, ONES * u.kg * u.m / u.s**2, table.Column(ONES, unit="N")],
        [Q(ONES, "N"), Q(ONES, "kg*m/s**2")],
    ],
)
def test_equal_meanings_pass_and_have_one_digest(check, values):
    first, *others = check(values)
    assert all(other == first and other.digest_text() == first.digest_text() for other in others)


@pytest.mark.parametrize(
    "values",
    [
        [series(["a", "b"]), ONES],
        [ONES, ONES * u.one, Q(ONES, ""), table.Column(ONES)],
        [grid("x", "y", x=[3, 1]), grid("x", "y"), grid("x", "y").variable],
        [xr.DataArray(ONES, attrs={"units": "K"}), xr.DataArray(ONES)],
        [xr.DataArray(ONES * u.m), ONES * u.m],
    ],
)
def test_what_says_nothing_contradicts_nothing(check, values):
    check(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([series(["a", "b"]), series(["b", "a"])], "'b' on axis 0 is at position 0 in input 1"),
        ([series(range(3)), series(range(1, 4))], "label 1 .* position 1 in input 0; align"),
        ([series([1, 2]), series([3, 4]), series([4, 3])], "in input 2, .* in input 1"),
        ([series([np.nan, 1]), series([2, np.nan])], "label None"),
        ([series(list("aab")), series(list("abb"))], "positions 0, 1 in input 0"),
        ([series(DAYS), series(DAYS[::-1].as_unit("s"))], "2020-01-02"),
        ([levels("a", "b"), levels("a", "b").iloc[::-1]], r"label \(1, 1\)"),
        ([levels("a", "b"), levels("b", "a")], "reorder_levels"),
        ([grid("x", "y"), grid("y", "x").variable], "'y' is axis 0 of input 1, but axis 1"),
        ([grid("x", "y", y=[1, 2]), grid("x", "y", y=[2, 1])], "on axis 1"),
        ([xr.DataArray(ONES, {"x": [1, 2]}), series([2, 1])], "label 2"),
        ([ONES * u.km, ONES * u.m], "input 1 has the unit 'm', but input 0 has the unit 'km'"),
        ([ONES * u.km, ONES], "input 1 has no unit"),
        ([ONES, ONES * u.km / u.m], "input 0 has no unit"),
        ([ONES * u.mag(u.Jy), ONES * u.mag(u.mJy)], "mJy"),
        ([ONES * u.deg_C, ONES * u.K], "deg_C"),
        ([Q(ONES, "degC"), Q(ONES, "K")], "Celsius"),
        ([Q(ONES, "percent"), ONES], "percent"),
        ([Q(1, "km"), Q(1, "m")], "kilometer"),
        ([xr.DataArray(Q(ONES, "km")), xr.DataArray(Q(ONES, "m"))], "kilometer"),
        ([xr.DataArray(ONES, attrs={"units": unit}) for unit in ("km", "m")], "'km'"),
        ([table.Column(ONES, unit="km"), Masked(ONES * u.m)], "'km'"),
        ([table.QTable({"r": ONES * unit}) for unit in (u.km, u.m)], "r: km"),
        ([nddata.CCDData(np.ones((1, 1)), unit=unit) for unit in ("adu", "ct")], "adu"),
    ],
)
def test_moved_labels_and_other_units_are_refused(check, values, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        check(values)
    digests = [meaning and meaning.digest_text() for meaning in map(meaning_of, values)]
    assert len(set(digests)) == len(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([series(["a", "b"]), series(["a", "c"])], "position 1 .* 'c' in input 1, but 'b'"),
        ([series(range(2)), series(range(2, 4))], "label 2"),
        ([series(DAYS), series(DAYS.tz_localize("Etc/GMT-2"))], "2019-12-31T22:00Z"),
        ([grid("x", "y"), grid("x", "z")], "named 'z' in input 1, but 'y'"),
    ],
)
def test_other_disagreements_are_refused(check, values, message):
    with pytest.raises(tc.InvalidArgumentError, match=f"{message}.*to_numpy"):
        check(values)


def test_a_joined_axis_may_have_any_labels_and_a_product_any_units(check):
    frames = [pd.DataFrame(np.eye(2), rows, ["p", "q"]) for rows in ([0, 1], [1, 0])]
    check(frames, joined_axes=(0,))
    check([ONES * u.km, ONES * u.s, ONES], product=True)
    for values, options in [
        (frames, {"joined_axes": (1,)}),
        (frames, {"product": True}),
        ([grid("x", "y"), grid("y", "x")], {"joined_axes": (0,)}),
        ([ONES * u.km, ONES * u.m], {"joined_axes": (0,)}),
    ]:
        with pytest.raises(tc.InvalidArgumentError):
            check(values, **options)


def test_a_digest_is_the_same_in_another_process():
    code = "pd.Series(1, [frozenset('abcdef'), ('x', 1.0), None, pd.Timedelta(1)])"
    script = (
        "import pandas as pd; from towercore.foreign.meaning import meaning_of;"
        f"print(meaning_of({code}).digest_text())"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == meaning_of(eval(code)).digest_text()


def test_a_labelled_array_keeps_both_its_parts():
    meaning = meaning_of(ONES * u.m)
    carried = pickle.loads(pickle.dumps(Labelled(ONES, meaning)))
    assert meaning_of(carried) == meaning
    assert (tc.reduce([carried]) == [1, 1] * u.m).all()


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (np.ma.masked_all(2), "filled"),
        (table.MaskedColumn([1, 2], mask=[0, 1]), "filled"),
        (Masked(ONES * u.m, [0, 1]), "filled"),
        (Q(np.ma.array(ONES, mask=[0, 1]), "m"), "filled"),
        (xr.DataArray(Masked(ONES, [0, 1])), "filled"),
        (table.Table({"a": table.MaskedColumn([1], mask=[1])}), "'a'.*filled"),
        (nddata.CCDData(np.ones((1, 1)), unit="adu", mask=[[True]]), r"\.mask"),
        (pd.Series([1, None], dtype="Int64"), "fillna"),
        (pd.array([1.5, None]), "fillna"),
        (pd.Index([1, None], "Int64"), "fillna"),
        (xr.DataArray(pd.Series([1, None], dtype="Int64")), "fillna"),
        (pd.DataFrame({"a": pd.array([1, None])}), "column 'a'.*fillna"),
        (pd.Series(pd.Categorical.from_codes([0, -1], [BIG])), "rounded"),
        (pd.DataFrame({"id": [BIG], "x": [0.5]}), "column 'id'.*astype"),
        (pd.DataFrame({"id": [2**63 - 1], "x": [0.5]}), "column 'id'"),
        (pd.DataFrame({"id": np.array([BIG], "u8"), "x": [1]}), "column 'id'"),
        (pd.DataFrame({"t": np.array(["2500"], "M8[s]"), "n": np.array([1], "M8[ns]")}), "'t'"),
        (pd.Series(DAYS.tz_localize("UTC")), "tz_convert"),
        (scipy.sparse.eye_array(2), "toarray"),
        (scipy.sparse.dok_matrix((2, 2)), "toarray"),
    ],
)
def test_a_lossy_conversion_is_refused_with_its_remedy(value, remedy):
    with pytest.raises(tc.InvalidArgumentError, match=remedy):
        bare_values(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series([1, BIG], dtype="Int64"), [1, BIG]),
        (pd.Series([1, None], dtype="category"), [1, np.nan]),
        (pd.Series([1, np.nan], dtype="Sparse"), [1, np.nan]),
        (pd.DataFrame({"id": [2**60], "x": [np.nan]}), [[2.0**60, np.nan]]),
        (Masked(ONES), ONES),
        (Q(np.ma.array(ONES), "m"), ONES),
        (Q(3, "m"), 3),
        (xr.DataArray(Q(ONES, "m")), ONES),
        (ONES * u.m, ONES),
    ],
)
def test_an_exact_conversion_is_accepted_without_a_warning(value, expected):
    np.testing.assert_array_equal(np.asarray(bare_values(value)), expected, strict=True)
