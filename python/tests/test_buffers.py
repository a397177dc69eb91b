import array
import copy
import ctypes
import gc
import mmap
import pickle

import numpy
import pytest

import memres

pytestmark = pytest.mark.usefixtures("simulation")
MIB = 1 << 20
TABLE = numpy.arange(24, dtype=numpy.float32).reshape(4, 6)


@pytest.mark.parametrize("description", ["pool(device)", "async", "pool(pinned)", "managed"])
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"bytes",
        bytearray(b"array"),
        memoryview(b"every other")[::2],
        array.array("d", [1.5, -2]),
        (ctypes.c_int16 * 3)(1, 2, 3),
        (ctypes.c_void_p * 2)(1, 2),
        ctypes.create_unicode_buffer("wide"),
        numpy.float64(2.5),
        TABLE.T[::-1],
        numpy.array(["2027-01-04"], "datetime64[ns]"),
        numpy.random.default_rng(0).bytes(5 * MIB + 1),
    ],
    ids=lambda data: type(data).__name__,
)
def test_any_buffer_object_comes_back_in_row_major_order(data, description):
    expected = data.tobytes() if hasattr(data, "tobytes") else bytes(data)
    buffer = memres.DeviceBuffer(data, memres.stack(description))
    assert buffer.tobytes() == buffer.copy_to_host().tobytes() == expected
    assert len(buffer) == buffer.nbytes == len(expected)
    buffer.copy_from_host(bytes(len(expected)))
    buffer.copy_from_host(data)
    assert buffer.tobytes() == expected


def test_a_structure_that_numpy_has_no_type_for_goes_both_ways():
    class Node(ctypes.Structure):
        _fields_ = [("Offset", ctypes.c_int8), ("next", ctypes.c_void_p)]

    back = memres.DeviceBuffer(Node(3, 4096)).copy_to_host(Node())
    assert (back.Offset, back.next) == (3, 4096)
    with pytest.raises(TypeError, match="references"):
        memres.DeviceBuffer.zeros(8).copy_to_host((ctypes.py_object * 1)())

    class OddlyNamed(ctypes.Structure):
        _fields_ = [("x:y", ctypes.c_int64), ("reference", ctypes.py_object)]

    with pytest.raises((TypeError, ValueError, RuntimeError)):
        memres.DeviceBuffer.zeros(16).copy_to_host(OddlyNamed())


@pytest.mark.parametrize("empty", [numpy.empty, memres.pinned_empty])
def test_padding_is_written_but_not_a_field_that_looks_like_it(empty):
    buffer = memres.DeviceBuffer(bytes(range(8)))
    padded, full = empty(2, numpy.dtype("u1,u2", align=True)), empty(2, "u1,u1,u2")
    for out in padded, padded[:][:]:
        padded.view("u1")[:] = 99
        assert buffer.copy_to_host(out).tobytes() == bytes(range(8))
    for out in full[["f0", "f2"]], memoryview(full[["f0", "f2"]]):
        full.view("u1")[:] = 99
        buffer.copy_to_host(out)
        assert full.tobytes() == bytes([0, 99, 2, 3, 4, 99, 6, 7])


@pytest.mark.parametrize("dtype", [str, "S", "(2,3)f4", None])
def test_a_pinned_array_has_the_type_and_shape_that_numpy_would_give_it(dtype):
    ours, theirs = memres.pinned_empty(2, dtype), numpy.empty(2, dtype)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)


def test_copies_to_and_from_the_host_take_any_array_of_the_same_size():
    buffer, out = memres.DeviceBuffer.zeros(48), numpy.full((4, 6), -1, numpy.float32)
    assert buffer.tobytes() == bytes(48)
    buffer.copy_from_host(TABLE[:, ::2])
    assert buffer.copy_to_host(out[:, 3:]).base is out
    assert (out[:, 3:] == TABLE[:, ::2]).all() and (out[:, :3] == -1).all()
    with mmap.mmap(-1, 48) as mapping:
        assert buffer.copy_to_host(mapping)[:] == TABLE[:, ::2].tobytes()


def test_zeros_are_zeros_in_memory_that_was_used():
    memres.DeviceBuffer(b"\xff" * 1001)
    assert memres.DeviceBuffer.zeros(1001).tobytes() == bytes(1001)


def test_mistakes_are_refused_before_any_write():
    buffer, short = memres.DeviceBuffer(b"four"), bytearray(b"abc")
    with pytest.raises(ValueError, match="cannot copy 4 bytes to 3 bytes"):
        buffer.copy_to_host(short)
    with pytest.raises(ValueError, match="cannot copy 3 bytes to 4 bytes"):
        buffer.copy_from_host(short)
    with pytest.raises(ValueError, match="read-only"):
        buffer.copy_to_host(b"1234")
    for wrong in ["text", 4, [1, 2], None, numpy.array([object()]), memoryview(numpy.array([object()]))]:
        with pytest.raises(TypeError):
            memres.DeviceBuffer(wrong)
    for size, error in [(-1, OverflowError), (2**70, OverflowError), (2**62, MemoryError), (1.5, TypeError)]:
        with pytest.raises(error):
            memres.DeviceBuffer.zeros(size)
    assert (buffer.tobytes(), short) == (b"four", b"abc")


def test_copies_and_pickles_have_memory_of_their_own():
    buffer = memres.DeviceBuffer(b"old")
    twins = copy.copy(buffer), pickle.loads(pickle.dumps(buffer)), memres.DeviceBuffer(buffer)
    buffer.copy_from_host(b"new")
    assert [twin.tobytes() for twin in twins] == [b"old"] * 3


def test_memory_whose_address_was_given_out_waits_for_the_device():
    pool = memres.stack("pool(device, max=8MiB)")
    interface = memres.DeviceBuffer.zeros(8 * MIB, pool).__cuda_array_interface__
    assert (interface["shape"], interface["typestr"], interface["version"]) == ((8 * MIB,), "|u1", 3)
    assert (pool.usage().live, pool.usage().pending) == (0, 8 * MIB)
    assert memres.DeviceBuffer.zeros(8 * MIB, pool).__cuda_array_interface__["data"] == interface["data"]


class DLManagedTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
    ]


def test_a_dlpack_capsule_keeps_the_memory_until_it_or_its_consumer_lets_go():
    pool, used = memres.stack("pool(device)", device=1), b"used_dltensor"
    buffer = memres.DeviceBuffer.zeros(256, pool)
    consumed, unconsumed, address = buffer.__dlpack__(stream=1), buffer.__dlpack__(), buffer.__cuda_array_interface__
    with pytest.raises(BufferError):
        buffer.__dlpack__(dl_device=(1, 0))
    ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.POINTER(DLManagedTensor)
    tensor = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(consumed), b"dltensor").contents
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(consumed), used)
    assert (tensor.data, tuple(tensor.device)) == (address["data"][0], buffer.__dlpack_device__())
    assert (tensor.ndim, list(tensor.dtype), tensor.shape[0], tensor.strides[0]) == (1, [1, 8, 1, 0], 256, 1)
    del buffer, consumed, unconsumed
    gc.collect()
    assert pool.usage().live == 256
    tensor.deleter(ctypes.addressof(tensor))
    assert pool.usage().live == 0


def test_a_pinned_array_is_an_ordinary_one_whose_views_keep_its_memory():
    pool = memres.stack("pool(pinned)")
    pinned = memres.pinned_empty((4, 6), numpy.float32, "F", stack=pool)
    assert type(pinned) is numpy.ndarray and pinned.flags.f_contiguous and pinned.ctypes.data % 256 == 0
    pinned[...] = TABLE
    row = pinned[1]
    del pinned
    assert pool.usage().live == 256
    assert memres.DeviceBuffer(row).tobytes() == TABLE[1].tobytes()
    del row
    assert (pool.usage().live, pool.usage().pending) == (0, 256)


def test_pinned_arrays_take_the_shapes_that_numpy_does_and_no_others():
    for shape in [0, 5, (), (2, 0), [3, 1], numpy.int64(2)]:
        assert memres.pinned_empty(shape).shape == numpy.empty(shape).shape
    for shape, dtype, error in [
        (-1, "f", OverflowError),
        ((2**40, 2**40), "f", MemoryError),
        (2.0, "f", TypeError),
        (2, object, TypeError),
    ]:
        with pytest.raises(error):
            memres.pinned_empty(shape, dtype)
    with pytest.raises(ValueError, match="needs pinned memory"):
        memres.pinned_empty(1, stack=memres.stack("device"))
