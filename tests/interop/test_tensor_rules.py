"""PyTorch's rules: version counters, gradients, and tensors that change or have no memory."""

import gc

import numpy as np
import pytest
from gates import eventually, new_stream, stalled, stalled_plugin
from machine import DEVICES, FAKE, GPU, PLACES, cuda, needs_gpu

import offload
from offload.fortran import Descriptor, assign
from offload.interop import tensors
from offload.interop.tensor_fields import FIELDS

ONES = np.ones((4, 6), "f4")
COUNT = 1 << 20  # so that a freed storage's pages are given back to the system


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def where(request):
    return request.param


def number_of(tensor):
    return GPU if tensor.is_cuda else -1


def on_a_queue(operation):
    def write(dst):
        with offload.Queue(number_of(dst)) as queue:
            operation(queue, dst)

    return write


def as_task(dst):
    assert offload.omp_target_memcpy_async(dst, ONES, 96, 0, 0, number_of(dst), -1) == 0
    offload.taskwait()


def by_mapping(dst):
    with offload.target_data(from_=[dst], device=GPU):
        offload.fill(offload.mapped(dst, GPU), 1)


def by_update(dst):
    with offload.target_data(alloc=[dst], device=GPU):
        offload.fill(offload.mapped(dst, GPU), 1)
        offload.target_update(from_=[dst], device=GPU)


WRITERS = {
    "copy": lambda dst: offload.copy(dst, ONES),
    "copy to a view": lambda dst: offload.copy(dst[:, :], memoryview(ONES)),
    "fill": lambda dst: offload.fill(dst, 1),
    "copy_indexed": lambda dst: offload.copy_indexed(dst, ONES, dst_index=[3, 2, 1, 0]),
    "plan": lambda dst: offload.plan([(dst[:2], ONES[:2]), (dst[2:], ONES[2:])])(),
    "omp_target_memcpy": lambda dst: offload.omp_target_memcpy(dst, ONES, 96, 0, 0, number_of(dst), -1),
    "task": as_task,
    "queued copy": on_a_queue(lambda queue, dst: queue.copy(dst, ONES)),
    "queued fill": on_a_queue(lambda queue, dst: queue.fill(dst, 1)),
    "queued plan": on_a_queue(lambda queue, dst: queue.run(offload.plan([(dst, ONES)]))),
    "memcpy2d": on_a_queue(lambda queue, dst: queue.memcpy2d(dst, 24, ONES, 24, 24, 4)),
    "fill2d": on_a_queue(lambda queue, dst: queue.fill2d(dst, 6, 1, 6, 4)),
    "assign": lambda dst: assign(dst, 1),
    "assign in element order": lambda dst: assign(dst, ONES.reshape(3, 8)),
    "assign to a reversed section": lambda dst: assign(Descriptor(dst).section((4, 1, -1), None), ONES),
    "target_data": by_mapping,
    "target_update": by_update,
}


def writers_for(where):
    return {name: write for name, write in WRITERS.items() if where == "cpu" or not name.startswith("target")}


def test_this_pytorch_is_read_from_compiled_code(torch):
    offload.to_host(torch.zeros(1))
    assert FIELDS.geometry_at and tensors.TORCH.tensor_class == id(torch.Tensor)


def test_backward_raises_after_any_write(torch, where):
    for name, write in writers_for(where).items():
        weight, x = torch.ones(4, 6, device=where, requires_grad=True), torch.zeros(4, 6, device=where)
        loss = (weight * x).sum()
        write(x)
        assert (x == 1).all(), name
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_reading_planning_and_refusals_leave_the_version_alone(torch, where):
    tensor = torch.zeros(4, 6, device=where)
    offload.to_host(tensor), offload.explain(tensor, ONES), offload.plan([(tensor, ONES)])
    offload.omp_target_is_accessible(tensor, 4, GPU)
    assert offload.omp_target_memcpy(tensor, ONES, 97, 0, 0, number_of(tensor), -1) != 0
    with pytest.raises(ValueError, match="broadcast"):
        offload.copy(tensor, ONES.T)
    assert tensor._version == 0


def test_a_parameter_is_a_source_and_under_no_grad_a_destination(torch, where):
    for name, write in writers_for(where).items():
        parameter = torch.nn.Parameter(torch.zeros(4, 6, device=where))
        if "omp" in name or name == "task":
            assert offload.omp_target_memset(parameter, 1, 4, number_of(parameter)) == 0
        else:
            with pytest.raises(TypeError, match="no_grad"):
                write(parameter)
        assert not offload.to_host(parameter).any()
        with torch.no_grad():
            write(parameter)
        assert offload.to_host(parameter).all() and parameter._version > 0, name


def test_an_inference_tensor_has_no_version_to_move(torch):
    with torch.inference_mode():
        tensor = torch.zeros(4, 6)
        offload.copy(tensor, ONES)
        offload.fill(tensor[0], 2)
    assert tensor.sum() == 30


def every_use_is_refused(tensor, error, message):
    result = np.zeros(tuple(tensor.shape), "f4")
    for use in (
        lambda: offload.to_host(tensor),
        lambda: offload.copy(result, tensor),
        lambda: offload.copy(tensor, result),
        lambda: offload.Queue(-1).copy(result, tensor),
        lambda: offload.plan([(result, tensor)]),
    ):
        with pytest.raises(error, match=message):
            use()


@pytest.mark.parametrize("nbytes", [0, 40])
def test_a_view_of_a_shrunken_storage_is_refused(torch, where, nbytes):
    view = torch.zeros(100, device=where)[2:]
    offload.to_host(view)
    view.untyped_storage().resize_(nbytes)
    every_use_is_refused(view, ValueError, "resized")
    assert offload.to_host(view[:0] if nbytes else torch.zeros(0)).size == 0


def test_tensors_without_memory_are_refused(torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    class Sharded(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)
        to_local = None

    every_use_is_refused(
        torch.Tensor._make_wrapper_subclass(Sharded, (4,), strides=(1,), storage_offset=2),
        TypeError,
        "to_local",
    )
    every_use_is_refused(FakeTensorMode().from_tensor(torch.zeros(8)[2:]), TypeError, "no memory")
    every_use_is_refused(torch._efficientzerotensor(8), TypeError, "no memory")
    every_use_is_refused(torch._to_functional_tensor(torch.zeros(8)[2:]), TypeError, "no memory")
    for transform in (torch.func.vmap, torch.func.grad):
        with torch.no_grad():
            transform(lambda x: (every_use_is_refused(x.detach(), TypeError, "no memory"), x.sum())[1])(
                torch.ones(3, 4)
            )


def test_a_dtensor_is_told_about_to_local(run_python, torch):
    script = """
        import offload, torch, torch.distributed as distributed, torch.testing._internal.distributed.fake_pg
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        distributed.init_process_group("fake", store=distributed.HashStore(), rank=0, world_size=1)
        sharded = DTensor.from_local(torch.ones(8), init_device_mesh("cpu", (1,)), [Shard(0)])
        try:
            offload.to_host(sharded[2:])
        except TypeError as error:
            print(error)
    """
    assert run_python(script) == "this DTensor has no memory of its own; pass `t.to_local()`"


@pytest.mark.parametrize("is_quick", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda w, flat: setattr(w, "data", flat[:4]),
        lambda w, flat: w.t_(),
        lambda w, flat: w.resize_(2, 4),
        lambda w, flat: setattr(w, "data", w.int()),
        lambda w, flat: w.untyped_storage().resize_(0),
    ],
)
def test_a_plan_notices_a_tensor_that_changed_in_place(torch, where, change, is_quick, monkeypatch):
    flat = torch.zeros(16, device=where)
    dst = flat.view(4, 4)
    offload.to_host(dst)
    if not is_quick:
        monkeypatch.setattr(tensors.TORCH, "tensor_class", 0)
    plan = offload.plan([(dst, np.ones(4, "f4"))])
    change(dst, flat)
    with pytest.raises(ValueError, match=r"make a new plan|resized"):
        plan()
    assert flat.untyped_storage().nbytes() == 0 or not flat.any()


def held_behind_other_work(queue):
    queue.fill(offload.empty(1, "u1", **PLACES["opaque"]), 0)


def submit_as(kind, queue, dst, src):
    if kind == "task":
        slow = offload.empty(1, "u1", **PLACES["opaque"])
        offload.omp_target_memset_async(slow, 0, 1, slow.device, depobj_list=[offload.depobj("out", "turn")])
        devices = (-1, number_of(src))
        offload.omp_target_memcpy_async(
            dst, src, dst.nbytes, 0, 0, *devices, depobj_list=[offload.depobj("in", "turn")]
        )
        return offload.taskwait
    held_behind_other_work(queue)
    return (queue.copy(dst, src) if kind == "copy" else queue.run(offload.plan([(dst, src)]))).wait


@pytest.mark.parametrize("kind", ["copy", "plan", "task"])
def test_queued_work_holds_the_storage_that_a_tensor_had(torch, where, kind):
    src, result = torch.full((COUNT,), 3.0, device=where), np.zeros(COUNT, "f4")
    with offload.Queue(number_of(src)) as queue:
        with stalled_plugin():
            wait = submit_as(kind, queue, result, src)
            src.data = torch.empty(0, device=where)
            successor = torch.full((COUNT,), 9.0, device=where)
        wait()
    assert (result == 3).all() and (successor == 9).all()


@pytest.mark.parametrize("kind", ["copy", "plan", "task"])
def test_a_storage_that_is_resized_under_waiting_work_is_an_error(torch, where, kind):
    src, result = torch.full((COUNT,), 3.0, device=where), np.zeros(COUNT, "f4")
    with offload.Queue(number_of(src)) as queue:
        with stalled_plugin():
            wait = submit_as(kind, queue, result, src)
            src.untyped_storage().resize_(0)
        with pytest.raises(offload.OffloadError, match="storage was resized"):
            wait()
    assert not result.any()


@pytest.mark.parametrize("is_callers_stream", [False, True])
def test_the_allocator_keeps_a_resized_storage_for_work_on_a_stream(torch_on_gpu, is_callers_stream):
    torch, result, stream = torch_on_gpu, offload.empty(COUNT, "f4", **PLACES["pinned"]), new_stream()
    src = torch.full((COUNT,), 3.0, device="cuda")
    torch.cuda.synchronize()
    with offload.Queue(GPU, stream=stream if is_callers_stream else None) as queue, stalled(stream):
        queue.copy(result, src, depends_on=offload.Queue(stream=stream).barrier())
        src.untyped_storage().resize_(0)
        successor = torch.full((COUNT,), 9.0, device="cuda")
        assert (successor == 9).all()
    assert (result == 3).all()


@needs_gpu
def test_the_allocator_is_never_told_of_a_stream_that_may_be_destroyed(torch_on_gpu):
    tensor, stream = torch_on_gpu.ones(COUNT, device="cuda"), new_stream()
    for handle in (stream, None):
        with offload.Queue(GPU, stream=handle) as queue:
            queue.fill(tensor, 2)
    assert cuda("cuStreamDestroy_v2", stream) == 0
    del tensor, queue
    assert torch_on_gpu.ones(COUNT, device="cuda").sum() == COUNT


def test_a_pinned_storage_that_is_resized_under_a_stream_is_an_error(torch_on_gpu):
    src, dst = torch_on_gpu.full((COUNT,), 3.0, pin_memory=True), offload.empty(COUNT, "f4", device=GPU)
    with offload.Queue(stream=(stream := new_stream())) as queue:
        with stalled(stream):
            event = queue.copy(dst, src)
            src.untyped_storage().resize_(0)
        with pytest.raises(offload.OffloadError, match="storage was resized"):
            event.wait()


def test_a_storage_may_be_resized_once_its_copy_is_known_to_be_over(torch_on_gpu):
    src, dst = torch_on_gpu.full((COUNT,), 3.0, pin_memory=True), offload.empty(COUNT, "f4", device=GPU)
    with offload.Queue(GPU) as queue:
        assert eventually(queue.copy(dst, src).done)
        src.untyped_storage().resize_(0)
    assert (offload.to_host(dst) == 3).all()


@pytest.mark.parametrize(
    "change", [lambda t: setattr(t, "data", t.clone()), lambda t: t.untyped_storage().resize_(0)]
)
def test_a_mapped_tensor_that_is_given_other_memory_is_not_copied_back(torch, change):
    tensor, device = torch.zeros(COUNT), DEVICES["host-device"]
    address = tensor.data_ptr()
    with (
        pytest.raises(ValueError, match=r"other memory|resized"),
        offload.target_data(tofrom=[tensor], device=device),
    ):
        change(tensor)
    assert not offload.omp_target_is_present(address, device)


def test_a_mapping_holds_its_storage_and_lapses_when_that_is_resized(torch):
    tensor, device = torch.full((COUNT,), 2.0), DEVICES["host-device"]
    address, storage = (
        tensor.data_ptr(),
        torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()),
    )
    offload.target_enter_data(to=[tensor], device=device)
    tensor.data = torch.empty(0)
    gc.collect()
    assert not storage.expired() and offload.omp_target_is_present(address, device)
    offload.target_exit_data(release=[offload.from_pointer(address, COUNT, "f4", device=-1)], device=device)
    assert storage.expired()

    tensor = torch.zeros(COUNT)
    address = tensor.data_ptr()
    offload.target_enter_data(to=[tensor], device=device)
    tensor.untyped_storage().resize_(0)
    assert not offload.omp_target_is_present(address, device)


def test_a_reversed_section_holds_its_storage_and_notices_a_resize(torch, where):
    tensor = torch.arange(COUNT, device=where)
    section, alias = Descriptor(tensor).section((3, 1, -1)), tensor.detach()
    tensor.data = torch.empty(0, dtype=tensor.dtype, device=where)
    assert offload.to_host(section.array).tolist() == [2, 1, 0]
    alias.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized"):
        assign(section, 0)


def test_pytorch_is_not_handed_negative_strides(torch):
    array = offload.to_device(ONES, device=DEVICES["host-device"] if FAKE else GPU)
    with pytest.raises(BufferError, match="negative strides"):
        torch.from_dlpack(array[::-1])
    assert torch.from_dlpack(array[::-1][:1]).sum() == 6


@pytest.mark.parametrize("reads_fields", [True, False])
def test_what_is_remembered_of_one_tensor_is_not_taken_for_anothers(torch, where, reads_fields, monkeypatch):
    plain, result = (
        torch.arange(4, device=where) * (1 + 2j),
        torch.zeros(4, dtype=torch.complex64, device=where),
    )
    offload.copy(result, plain)
    if not reads_fields:
        monkeypatch.setattr(FIELDS, "geometry_at", 0)
    offload.copy(result, plain)
    for lazy in (plain.conj(), plain._neg_view()):
        with pytest.raises(TypeError, match="lazily"):
            offload.copy(result, lazy)
    with pytest.raises(TypeError, match="float64"):
        offload.copy(result, plain.view(torch.float64))
    with pytest.raises(TypeError, match="requires grad"):
        offload.copy(result.clone().requires_grad_(), plain)
    for _ in range(2):
        shared_until_written = torch._lazy_clone(result)
        offload.copy(shared_until_written, torch.zeros_like(plain))
        assert result.equal(plain) and not shared_until_written.any()
    for rank in (0, 5, 6):
        src = torch.rand((3,) * rank + (2,), device=where).permute(*range(rank, -1, -1))[1]
        dst = torch.empty(src.shape, device=where)
        offload.copy(dst, src)
        assert dst.equal(src)
