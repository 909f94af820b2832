"""Sources as people bring them: values, lists, columns, masked arrays and tied weights."""

import numpy as np
import pytest
from machine import GPU, PLACES
from modes import UNCAPTURED, index_in

import offload


def copied(src, dtype, shape=(3,), mode=UNCAPTURED[0], **options):
    dst = offload.empty(shape, dtype, device=GPU)
    mode("copy", dst, src, **options)
    return offload.to_host(dst).tolist()


@pytest.mark.parametrize("mode", UNCAPTURED)
@pytest.mark.parametrize(
    ("src", "dtype"),
    [
        ([1, 2, 3], "i2"),
        ((0.1, 2, 3), "f4"),
        (range(3), "f2"),
        (7, "u1"),
        (0.1, ">f4"),
        (True, "i8"),
        (1j, "c8"),
        ([[1, 2, 3]], "f8"),
        (np.float32(2.5), "f8"),
        ([np.int8(1), np.int8(2), np.int8(3)], "i4"),
        ("ab", "U2"),
    ],
)
def test_values_and_lists_give_what_copyto_does(src, dtype, mode):
    expected = np.empty(3, dtype)
    np.copyto(expected, src)
    assert copied(src, dtype, mode=mode) == expected.tolist()


@pytest.mark.parametrize(
    ("src", "dtype", "error", "message"),
    [
        (1.5, "i4", TypeError, "casting='unsafe'"),
        ([1j, 2, 3], "f8", TypeError, "casting='unsafe'"),
        ([1, 0, 1], "?", TypeError, "casting='unsafe'"),
        ([1, 2, 300], "u1", ValueError, "does not fit"),
        (2**70, "i8", ValueError, "does not fit"),
        (np.float64(0.1), "f4", TypeError, "casting='same_kind'"),
        ([np.ones(3)], "f4", TypeError, "casting='same_kind'"),
        ([1, 2], "i4", ValueError, "cannot broadcast"),
        ([1, None, 3], "f4", TypeError, "not a number"),
        ({}, "f4", TypeError, "not an array"),
        (None, "f4", TypeError, "not an array"),
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "i8", TypeError, "mask"),
        ([np.ma.array([1, 2, 3], mask=[0, 1, 0])], "i8", TypeError, "mask"),
        (np.ma.masked, "f8", TypeError, "mask"),
    ],
)
def test_values_that_would_change_are_refused(src, dtype, error, message):
    dst = np.zeros(3, dtype)
    with pytest.raises(error, match=message):
        offload.copy(dst, src)
    assert not dst.any()


def test_unsafe_converts_any_list():
    assert copied([1.5, -2, 1e9], "u1", casting="unsafe") == [1, 0, 255]
    assert offload.to_host(offload.to_device([[1, 2]], dtype="f4")).tolist() == [[1, 2]]


def test_a_queued_list_is_read_at_once():
    values, dst = [1, 2, 3], np.zeros(3, "i4")
    with offload.Queue(GPU) as queue:
        queue.copy(dst, values)
        values[0] = 9
    assert dst.tolist() == [1, 2, 3]


def test_batches_take_lists_too():
    dst = np.zeros((3, 2), "f4")
    offload.copy_many([dst[0], dst[1]], [[1, 2], 3])
    offload.copy_indexed(dst, [[7, 8], [5, 6]], dst_index=index_in("host", [2]), src_index=[1])
    assert dst.tolist() == [[1, 2], [3, 3], [5, 6]]


def test_a_masked_array_with_nothing_masked_is_a_source():
    for mask in (np.ma.nomask, [0, 0, 0]):
        src = np.ma.array([1, 2, 3], "i2", mask=mask)
        assert copied(src, "f4") == offload.to_host(src).tolist() == [1, 2, 3]
        assert offload.to_host({"a": src})["a"].tolist() == [1, 2, 3]
        with pytest.raises(TypeError, match="mask"):
            offload.copy(src, 0)
    records = np.ma.array(np.ones(3, "i4,f4"))
    assert copied(records, "i4,f4") == [(1, 1)] * 3


def test_a_plan_refuses_what_it_could_not_read_again():
    for src in ([1.0, 2.0], np.ma.array([1.0, 2.0])):
        dst = np.zeros(2)
        with pytest.raises(TypeError):
            offload.plan([(dst, src)])


def test_pandas():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1, 2, 3], "b": [0.5, 1.5, 2.5]}, index=[9, 8, 7])
    assert copied(frame["a"], "i8") == [1, 2, 3]
    assert copied(frame, "f4", (3, 2), casting="same_kind") == frame.to_numpy().tolist()
    assert offload.to_host({"b": frame["b"]})["b"].tolist() == [0.5, 1.5, 2.5]
    with pytest.raises(TypeError):
        copied(pandas.Series(["a", None, "c"]), "f4")
    with pytest.raises(TypeError, match="not an array"):
        offload.copy(frame["a"], 0)


def test_jax_arrays_that_dlpack_cannot_describe(run_python):
    pytest.importorskip("jax")
    script = """
        import jax, numpy as np, offload
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ["x"])
        sharded = jax.device_put(np.arange(4, dtype="f4"), jax.NamedSharding(mesh, jax.P("x")))
        print(offload.to_host(sharded), offload.to_host(jax.numpy.array([1, -2], "int4")).astype(int))
    """
    output = run_python(script, XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")
    assert output == "[0. 1. 2. 3.] [ 1 -2]"


def tied_model(place):
    weight, bias = (offload.empty(shape, "f4", **PLACES[place]) for shape in ((4, 3), 3))
    offload.fill(weight, 0), offload.fill(bias, 0)
    saved = np.arange(12, dtype="u1").reshape(4, 3)
    return [weight, bias, weight[...]], [saved, np.ones(3, "f4"), np.asfortranarray(saved)]


@pytest.mark.parametrize("mode", UNCAPTURED)
@pytest.mark.parametrize("place", ["host", "gpu"])
def test_tied_weights_are_restored_from_separate_copies(place, mode):
    dsts, srcs = tied_model(place)
    srcs[2][3, 2] += 1
    with pytest.raises(ValueError, match="other source bytes"):
        mode("copy_many", dsts, srcs)
    assert not offload.to_host(dsts[1]).any()
    srcs[2][3, 2] -= 1
    mode("copy_many", dsts, srcs)
    assert [offload.to_host(dst).tolist() for dst in dsts] == [src.tolist() for src in srcs]


def test_a_plan_compares_tied_weights_at_each_run():
    dsts, srcs = tied_model("gpu")
    plan = offload.plan(zip(dsts, srcs, strict=True))
    srcs[0] += 1
    with pytest.raises(ValueError, match="other source bytes"):
        plan()
    srcs[2] += 1
    plan()
    assert offload.to_host(dsts[0]).tolist() == srcs[0].tolist()
