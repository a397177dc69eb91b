import itertools
import math
import sys
import threading

import numpy
import pytest
from stand_ins import DeviceArray

import memres

pytestmark = pytest.mark.usefixtures("simulation")
DTYPES = ["u1", "f2", "f4", ">i4", "c16", "S3", "datetime64[s]", [("a", "u1"), ("b", "<f8")]]


def random_part(random, shape, dtype):
    """A row-major array of random bytes, and a part of it in `shape`: permuted, stepped, reversed and off its start."""
    order = random.permutation(len(shape))
    steps = random.choice([1, 1, 2, -1, -3], len(shape))
    extents = [shape[axis] * abs(step) + 1 for axis, step in zip(order, steps, strict=True)]
    whole = numpy.ndarray(extents, dtype, bytearray(random.bytes(math.prod(extents) * numpy.dtype(dtype).itemsize)))
    return whole, lambda array: array[*(slice(1, None),) * len(shape), ...][
        *(slice(None, None, step) for step in steps), ...
    ].transpose(numpy.argsort(order))


@pytest.mark.parametrize(("source_place", "target_place"), list(itertools.product(["host", 0, 1], repeat=2)))
def test_random_parts_equal_numpys_and_the_gaps_are_untouched(source_place, target_place):
    random = numpy.random.default_rng(0)

    def placed(whole, part, place):
        if place == "host":
            return part
        return DeviceArray(whole, part, stream=[None, 1, 2][random.integers(3)], stack=memres.default_stack().on(place))

    for _ in range(60):
        shape = random.choice([0, 1, 2, 3, 5, 7], random.integers(5), p=[0.02, 0.18, 0.2, 0.2, 0.2, 0.2])
        dtype = DTYPES[random.integers(len(DTYPES))]
        (source, of_source), (target, of_target) = random_part(random, shape, dtype), random_part(random, shape, dtype)
        raw = numpy.dtype((numpy.void, target.itemsize))
        expected = target.view(raw).copy()
        of_target(expected)[...] = of_source(source.view(raw))
        src, dst = placed(source, of_source(source), source_place), placed(target, of_target(target), target_place)
        memres.copy(src, dst)
        assert (target if target_place == "host" else dst.read_whole()).tobytes() == expected.tobytes()


def test_arrays_on_two_streams_are_ordered_both_ways(simulation):
    data = numpy.arange(1000)
    a, b = DeviceArray(data), DeviceArray(data * 0, stream=2)
    c = DeviceArray(data * 0, stack=memres.default_stack().on(1))
    memres.copy(a, b)
    memres.copy(b, c)
    memres.copy(-data, b)
    memres.copy(c, a)
    assert (a.read_whole() == data).all() and (b.read_whole() == -data).all()
    assert simulation.take_violations() == []


def test_a_large_transposed_copy_goes_up_and_down():
    data = numpy.random.default_rng(0).random((1500, 1100), numpy.float32)
    on_device, back = DeviceArray(numpy.zeros((1100, 1500), numpy.float32)), numpy.zeros_like(data)
    memres.copy(data.T, on_device)
    memres.copy(on_device, back.T)
    assert (back == data).all() and (on_device.read_whole() == data.T).all()


def test_fields_broadcast_sources_and_many_axes():
    records = numpy.zeros(5, [("flag", "u1"), ("value", "f4")])
    memres.copy(numpy.broadcast_to(numpy.float32(2.5), 5), records["value"])
    assert records.tolist() == [(0, 2.5)] * 5
    deep = numpy.arange(1 << 12).reshape((2,) * 12)
    target = numpy.zeros_like(deep[..., 0])
    memres.copy(deep[..., 0].T, target.T)
    assert (target == deep[..., 0]).all()
    with pytest.raises(ValueError, match="at most 7 axes"):
        memres.copy(deep.T, numpy.zeros(deep.shape, deep.dtype))


@pytest.mark.parametrize("target_place", ["host", "device", "from bytes"])
@pytest.mark.parametrize(
    "layout",
    [
        {"names": ["a", "c"], "formats": ["i4", "i4"], "offsets": [0, 8], "itemsize": 12},
        {"names": ["c", "b"], "formats": ["u2", "3u1"], "offsets": [9, 4], "itemsize": 12},
        [("pairs", {"names": ["b"], "formats": ["u2"], "offsets": [2], "itemsize": 6}, 2)],
    ],
)
def test_a_view_of_some_fields_leaves_the_others_alone(layout, target_place):
    source, target = numpy.arange(60, dtype="u1").view(layout), numpy.full(60, 255, "u1")
    expected = target.copy()
    for field in expected.view(layout).dtype.names:
        part, values = expected.view(layout)[field], source[field]
        (part["b"] if part.dtype.names else part)[...] = values["b"] if values.dtype.names else values
    if target_place == "device":
        memres.copy(source, on_device := DeviceArray(target, target.view(layout)))
        target = on_device.read_whole()
    else:
        memres.copy(source if target_place == "host" else memres.DeviceBuffer(source), target.view(layout))
    assert target.tolist() == expected.tolist() and 255 in target


def test_a_numpy_scalar_of_any_plain_type_is_a_source():
    records = numpy.array([(1, 2.5, "2020-02-29")], [("flag", "u1"), ("value", "f8"), ("day", "M8[D]")])
    for scalar in [records[0], *(records[0][name] for name in records.dtype.names)]:
        memres.copy(scalar, target := numpy.zeros((), scalar.dtype))
        assert target[()] == scalar


def test_fields_that_overlap_only_each_other_are_refused_before_any_write():
    data, layout = numpy.arange(16, dtype="u1"), {"names": ["a", "c"], "formats": ["u1", "u1"], "offsets": [0, 3]}
    with pytest.raises(ValueError, match="must not share an element"):
        memres.copy(data[:8].view(layout), data[3:11].view(layout))
    assert data.tolist() == list(range(16))


def test_interleaved_parts_of_one_array_work_and_overlapping_ones_are_refused():
    data = numpy.arange(8)
    memres.copy(data[::2], data[1::2])
    assert data.tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    with pytest.raises(ValueError, match="must not share an element"):
        memres.copy(data[1:], data[:-1])
    with pytest.raises(ValueError, match="overlap itself"):
        memres.copy(data, numpy.lib.stride_tricks.as_strided(data.copy(), strides=[0]))


def test_mistakes_are_refused_before_any_write():
    target = numpy.zeros((2, 3), numpy.float32)
    with pytest.raises(ValueError, match=r"shape \(3, 2\) to shape \(2, 3\)"):
        memres.copy(numpy.ones((3, 2), numpy.float32), target)
    for dtype in ["int32", ">f4", "float64"]:
        with pytest.raises(TypeError, match=f"cannot copy {dtype} to float32"):
            memres.copy(numpy.ones((2, 3), dtype), target)
    with pytest.raises(ValueError, match="with a mask"):
        memres.copy(numpy.ma.masked_equal(target + 1, 1), target)
    stray = DeviceArray(target + 1)
    stray.__cuda_array_interface__["data"] = 4096, False
    with pytest.raises(ValueError, match="no device knows"):
        memres.copy(stray, target)
    assert not target.any()


def test_other_threads_run_during_a_copy():
    source, target = numpy.ones(32 << 20, numpy.uint8), numpy.zeros(32 << 20, numpy.uint8)
    begun, is_copying, seen = threading.Event(), False, []
    watcher = threading.Thread(target=lambda: begun.wait() and seen.append(is_copying))
    interval = sys.getswitchinterval()
    # Now only a call that lets go of the GIL can let the watcher run.
    sys.setswitchinterval(1000)
    try:
        watcher.start()
        is_copying = True
        begun.set()
        for _ in range(200):
            if not seen:
                memres.copy(source, target)
        is_copying = False
    finally:
        sys.setswitchinterval(interval)
    watcher.join()
    assert seen == [True]
