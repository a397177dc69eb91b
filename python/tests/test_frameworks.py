"""Real PyTorch and CuPy on one stack, on a GPU."""

import ctypes
import gc
import itertools
import time

import numpy
import pytest

import memres

pytestmark = pytest.mark.gpu
MIB = 1 << 20
# About 0.1 s of a GPU's clock.
STALL = 200_000_000


@pytest.fixture(scope="module", autouse=True)
def hooked():
    global torch, cupy, pool
    import cupy
    import torch

    pool = memres.stack("stats(pool(device, max=1GiB))", device=0)
    memres.use_for_torch(pool)
    memres.use_for_cupy(pool)


@pytest.fixture(autouse=True)
def settled(hooked):
    gc.collect()
    pool.trim()


def stall(cupy_stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(cupy_stream.ptr)):
        torch.cuda._sleep(STALL)


def test_both_allocate_from_one_stack_and_each_reuses_the_others_memory():
    with pool.scope() as scope:
        torch.empty(800 * MIB, dtype=torch.uint8, device="cuda")
        cupy.empty(800 * MIB, cupy.uint8)
        empties = [torch.empty(0, device="cuda") for _ in range(3)] + [cupy.empty(0)]
        del empties
    assert (scope.statistics().total_count, scope.statistics().peak_bytes) == (2, 800 * MIB)
    held = pool.usage().held
    torch.cuda.empty_cache()
    assert pool.usage().held <= held - 798 * MIB


def test_out_of_memory_is_each_frameworks_own_error_and_the_program_goes_on():
    kept = torch.empty(800 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory.*`pool` refused 800.00 MiB"):
        torch.empty_like(kept)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="`pool` refused 800.00 MiB"):
        cupy.empty(800 * MIB, cupy.uint8)
    del kept
    assert torch.arange(3).cuda().tolist() == [0, 1, 2]
    assert cupy.empty(800 * MIB, cupy.uint8).nbytes == 800 * MIB


def test_pytorchs_own_figures_and_limit_work():
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    before = torch.cuda.memory_allocated()
    tensor, _array = torch.empty(MIB, device="cuda"), cupy.empty(MIB)
    assert torch.cuda.memory_allocated() == before + 4 * MIB
    del tensor
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 4 * MIB)
    assert torch.cuda.memory_stats()["allocated_bytes.all.freed"] == 4 * MIB
    assert torch.cuda.memory_reserved() == pool.usage().held and "Allocated memory" in torch.cuda.memory_summary()
    torch.cuda.set_per_process_memory_fraction(0.001)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.001)
        with pytest.raises(torch.OutOfMemoryError, match="set_per_process_memory_fraction"):
            torch.empty(500 * MIB, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_cudnns_benchmark_mode_works():
    layer, images = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 32, 32)
    expected = layer(images)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        assert torch.allclose(layer.cuda()(images.cuda()).cpu(), expected, atol=1e-4)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_recorded_stream_keeps_a_tensors_memory(is_external):
    owner = cupy.cuda.Stream(non_blocking=True)
    side = torch.cuda.ExternalStream(owner.ptr) if is_external else torch.cuda.Stream()
    tensor, result = torch.ones(8 * MIB, device="cuda"), torch.zeros(8 * MIB, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(STALL)
        result.copy_(tensor)
    tensor.record_stream(side)
    del tensor
    torch.zeros(8 * MIB, device="cuda")
    side.synchronize()
    assert result.cpu().all()


def test_a_graph_keeps_its_temporaries_until_it_is_gone():
    inputs, graph = torch.ones(4 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = (inputs * 2 + 1) * 3
    torch.cuda.empty_cache()
    bystanders = [torch.full_like(inputs, 7) for _ in range(4)]
    inputs.fill_(5)
    graph.replay()
    assert pool.usage().pending >= 16 * MIB
    assert (outputs.cpu() == 33).all() and all((bystander.cpu() == 7).all() for bystander in bystanders)


@pytest.mark.parametrize("is_external", [False, True])
def test_graphs_that_share_a_pool_reuse_its_memory_and_keep_it_to_the_last(is_external):
    owner, held = cupy.cuda.Stream(non_blocking=True), pool.usage().held
    stream = torch.cuda.ExternalStream(owner.ptr) if is_external else None
    graphs, shared = [torch.cuda.CUDAGraph() for _ in range(12)], torch.cuda.graph_pool_handle()
    for graph in graphs:
        with torch.cuda.graph(graph, pool=shared, stream=stream):
            for _ in range(3):
                address = torch.ones(200 * MIB, dtype=torch.uint8, device="cuda").data_ptr()
    assert pool.usage().held <= held + 210 * MIB
    del graphs[:-1]
    torch.cuda.empty_cache()
    bystander = torch.zeros(200 * MIB, dtype=torch.uint8, device="cuda")
    graph.replay()
    assert abs(bystander.data_ptr() - address) >= 200 * MIB and not bystander.cpu().any()
    del graphs, graph, bystander
    # The driver tells of a graph's end in its own time.
    for _ in range(500):
        torch.cuda.empty_cache()
        if pool.usage().held > held + 10 * MIB:
            time.sleep(0.01)
    assert pool.usage().held <= held + 10 * MIB


def test_cupy_captures_a_graph():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = cupy.ones(MIB)
        (inputs * 2 + 1) * 3
        stream.begin_capture()
        outputs = (inputs * 2 + 1) * 3
        graph = stream.end_capture()
        bystanders = [cupy.full_like(inputs, 7) for _ in range(4)]
        graph.launch()
        assert (outputs.get() == 9).all() and all((bystander.get() == 7).all() for bystander in bystanders)


def test_cupys_streams_come_and_go_and_strand_no_memory():
    held, survivors = pool.usage().held, []
    for _ in range(500):
        with cupy.cuda.Stream(non_blocking=True):
            cupy.empty(8 * MIB, cupy.uint8)
            survivors = [*survivors[-3:], cupy.empty(1000)]
    assert pool.usage().held <= held + 128 * MIB
    del survivors
    pool.trim()
    assert pool.usage().held <= held


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_an_array_outlives_a_foreign_stream_that_has_work_pending(framework):
    runtime, result = cupy.cuda.runtime, cupy.empty(8 * MIB, cupy.uint8)
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(handle)), cupy.cuda.ExternalStream(handle):
        array = (
            torch.empty(8 * MIB, dtype=torch.uint8, device="cuda") if framework == "torch" else cupy.empty_like(result)
        )
        address = array.__cuda_array_interface__["data"][0]
        runtime.memsetAsync(address, 1, 8 * MIB, handle)
        torch.cuda._sleep(STALL)
        runtime.memcpyAsync(result.data.ptr, address, 8 * MIB, runtime.memcpyDeviceToDevice, handle)
    runtime.streamDestroy(handle)
    del array
    with cupy.cuda.Stream(non_blocking=True):
        cupy.zeros(8 * MIB, cupy.uint8)
    pool.trim()
    assert result.get().all()


@pytest.mark.parametrize("part", [numpy.s_[:], numpy.s_[1:-1, :, :2], numpy.s_[::2, 5, 1::3]], ids=str)
def test_copies_between_every_pair_of_libraries(part):
    data = numpy.random.default_rng(0).random((60, 70, 80), numpy.float32)
    kinds = [numpy.copy, lambda a: torch.tensor(a), lambda a: torch.tensor(a).cuda(), cupy.asarray]
    kinds.append(lambda a: numpy.add(a, 0, out=memres.pinned_empty(a.shape, a.dtype)))
    expected = numpy.zeros_like(data)
    expected[part] = data[part]
    for source_kind, target_kind in itertools.product(kinds, repeat=2):
        target = target_kind(data * 0)
        memres.copy(source_kind(data)[part], target[part])
        assert (cupy.asnumpy(target.cpu() if isinstance(target, torch.Tensor) else target) == expected).all()


@pytest.mark.parametrize("slow_side", ["source", "target"])
def test_a_copy_comes_after_both_streams_and_before_their_later_work(slow_side):
    theirs, side = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    with theirs, torch.cuda.stream(side):
        # Loading a kernel may wait for the device, so each runs once beforehand.
        array, tensor = cupy.full(MIB, 3, cupy.float32), torch.full((MIB,), 3.0, device="cuda")
        array.fill(3)
        stall(theirs) if slow_side == "source" else torch.cuda._sleep(STALL)
        array.fill(1)
        tensor.fill_(4)
        memres.copy(array, tensor)
        array.fill(2)
        assert not side.query()
        assert (tensor.cpu() == 1).all()


def test_tensors_that_bytes_would_get_wrong_are_refused():
    weights, values = torch.ones(3, requires_grad=True), torch.ones(3)
    conjugated = torch.ones(3, dtype=torch.cfloat).conj()
    for source in [conjugated, conjugated.imag, values.to_sparse(), values.to("meta")]:
        with pytest.raises(ValueError):
            memres.copy(source, torch.empty(3, dtype=source.dtype))
    with pytest.raises(TypeError, match="bfloat16 to float16"):
        memres.copy(values.bfloat16(), numpy.zeros(3, numpy.float16))
    with pytest.raises(ValueError, match="requires a gradient"):
        memres.copy(values, weights)
    freed = torch.ones(5)
    part = freed[2:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        memres.copy(values, part)
    freed.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="past the end of its storage"):
        memres.copy(values, part)
    freed.untyped_storage().resize_(20)
    memres.copy(values, part)
    loss = (weights * values).sum()
    for wrong in [torch.ones(4), values]:
        with pytest.raises(ValueError):
            memres.copy(wrong, values)
    loss.backward(retain_graph=True)
    memres.copy(numpy.zeros(3, numpy.float32), values)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_copy_keeps_a_storage_that_is_replaced_meanwhile():
    tensor = torch.ones(64 * MIB)

    class Replacing(numpy.ndarray):
        @property
        def dtype(self):
            tensor.data = torch.zeros(1)
            return super().dtype

    target = numpy.zeros(64 * MIB, numpy.float32)
    memres.copy(tensor, target.view(Replacing))
    assert len(tensor) == 1 and target.all()


def test_a_download_into_some_fields_leaves_the_others_alone():
    source, target = numpy.full(MIB, 1, "i4,i4,i4"), numpy.full(MIB, 7, "i4,i4,i4")
    memres.DeviceBuffer(source, pool).copy_to_host(target[["f0", "f2"]])
    assert (target.view("i4").reshape(-1, 3) == [1, 7, 1]).all()


def test_both_share_a_device_buffer_by_either_protocol():
    for share in [
        torch.from_dlpack,
        cupy.from_dlpack,
        cupy.asarray,
        lambda buffer: torch.as_tensor(buffer, device="cuda"),
    ]:
        buffer, stream = memres.DeviceBuffer(b"abc", pool), cupy.cuda.Stream(non_blocking=True)
        array = share(buffer)
        assert bytes(array.tolist()) == b"abc"
        stall(stream)
        cupy.cuda.runtime.memsetAsync(array.__cuda_array_interface__["data"][0], ord("x"), 3, stream.ptr)
        assert buffer.tobytes() == b"xxx"
        del buffer
        pool.trim()
        assert bytes(array.tolist()) == b"xxx"


def test_a_pinned_array_may_be_dropped_while_it_is_uploaded():
    pinned, stream = memres.pinned_empty(MIB, numpy.uint8), cupy.cuda.Stream(non_blocking=True)
    assert torch.from_numpy(pinned).is_pinned()
    pinned[...], array = 1, cupy.empty(MIB, cupy.uint8)
    stall(stream)
    array.data.copy_from_host_async(ctypes.c_void_p(pinned.ctypes.data), MIB, stream)
    del pinned
    memres.pinned_empty(MIB, numpy.uint8)[...] = 2
    stream.synchronize()
    assert (array.get() == 1).all()


def test_pytorch_cannot_change_its_stack_or_be_hooked_late(python):
    memres.use_for_torch(pool)
    with pytest.raises(ValueError, match="another stack"):
        memres.use_for_torch(memres.stack("device"))
    script = "import memres, torch; torch.empty(1, device='cuda'); memres.use_for_torch()"
    assert "too late" in python("script.py", script=script, status=1).stderr


def test_each_rank_of_an_unchanged_job_has_its_own_log_and_exits_cleanly(python, tmp_path):
    script = """
        import cupy, torch
        kept = torch.empty(111, device="cuda"), cupy.empty(111)
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))) == 4
    """
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    python(*torchrun, "-m", "memres", "run", "--stack", "log(pool(device), path=job.csv)", "script.py", script=script)
    for rank in range(2):
        (log,) = tmp_path.glob(f"job-rank{rank}-*.csv")
        assert ",444," in log.read_text() and ",888," in log.read_text()


def test_a_forked_workers_log_is_whole(python, tmp_path):
    script = """
        import cupy, multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=cupy.empty, args=(111,))
        worker.start()
        worker.join()
    """
    python("-m", "memres", "run", "--stack", "log(pool(device), path=job.csv)", "script.py", script=script)
    (log,) = tmp_path.glob("job-*.csv")
    assert log.read_text().count(",888,") == 2
