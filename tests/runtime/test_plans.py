"""Tensor specs, the checks of a launch's arguments, and the cache of plans."""

import concurrent.futures
import gc
import logging
import math
import re
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.blocksparse.softmax import SoftmaxProblem
from sdm_ops.memory.planners.long_chunks.matmul import triangular_matmul
from sdm_ops.memory.planners.long_chunks.records import RECORD_WORDS, ChunkShape
from sdm_ops.runtime import plan_cache
from sdm_ops.runtime.builder import PlanBuilder
from sdm_ops.runtime.compile import run_nvrtc
from sdm_ops.runtime.cuda_kernel import cuda_kernel, relaunch
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.launch import materialise
from sdm_ops.runtime.op import to_specs
from sdm_ops.runtime.plan import Allocate, Free, TorchStep
from sdm_ops.runtime.sources import expand_includes

from ..compare import assert_close, assert_same_bits

SHAPES = st.lists(st.integers(0, 4), max_size=4)
STEPS = st.sampled_from([1, 2])
SLICES = st.builds(slice, st.none() | st.integers(-3, 3), st.none() | st.integers(-3, 5), STEPS)


def spec_of(tensor):
    return to_specs([tensor], [])[0]


@given(SHAPES, st.data())
def test_a_view_of_a_spec_is_that_view_of_the_tensor(shape, data):
    base = torch.arange(math.prod(shape)).view(shape)
    order = data.draw(st.permutations(range(len(shape))))
    tensor, spec = base.permute(order), spec_of(base).permute(*order)
    index = [data.draw(SLICES | st.integers(-n, n - 1) if n else SLICES) for n in tensor.shape]
    cut = data.draw(st.integers(0, len(index)))
    index = (*index[:cut], None, ..., *index[cut + 1 :])
    tensor, spec = tensor[index], spec[index]
    assert torch.equal(materialise(spec, [base]), tensor)
    assert spec.is_contiguous() == tensor.is_contiguous()

    split = data.draw(st.integers(0, tensor.dim()))
    target = (math.prod(tensor.shape[:split]), 1, math.prod(tensor.shape[split:]))
    try:
        expected = tensor.view(target)
    except RuntimeError:
        assert spec.try_view(target) is None
    else:
        assert torch.equal(materialise(spec.view(*target), [base]), expected)
        assert torch.equal(materialise(spec.view(*target).view(*tensor.shape), [base]), tensor)


def softmax_arguments():
    x, table = spec_of(torch.empty(1, 1, 16, 16).half()), spec_of(torch.empty(4).int())
    return dict(
        y=x, x=x, row_starts=table, places=table, problem=SoftmaxProblem(1, 1, 0), scale=1.0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(more=1), r"has no \['more'\]"),
        (dict(x=spec_of(torch.empty(1, 1, 16, 16))), r"Strided<Value,3> x, got .*float32.*float16"),
        (dict(x=spec_of(torch.empty(16, 16).half())), "Strided<Value,3> x"),
        (dict(x=3), "Strided<Value,3> x, got 3"),
        (dict(row_starts=spec_of(torch.empty(4).long())), r"int\* row_starts"),
        (dict(places=spec_of(torch.empty(4).half())), r"BlockPlace\* places"),
        (dict(problem=ChunkShape(*range(6))), "SoftmaxProblem problem"),
        (dict(problem=(1, 1, 0)), "SoftmaxProblem problem"),
        (dict(problem=SoftmaxProblem(2**31, 1, 0)), "SoftmaxProblem problem"),
        (dict(problem=SoftmaxProblem(1.0, 1, 0)), "SoftmaxProblem problem"),
        (dict(scale=None), "float scale"),
    ],
    ids=str,
)
def test_a_wrong_argument_of_a_kernel_is_refused_when_it_is_planned(change, message):
    kernel = cuda_kernel(
        "blocksparse/softmax.cu", "blocksparse_softmax", Value=torch.half, BLOCK=16
    )
    launch = kernel(1, **softmax_arguments())
    with pytest.raises(TypeError, match=message):
        kernel(1, **softmax_arguments() | change)
    with pytest.raises(TypeError, match=next(iter(change))):
        relaunch(launch, **change)


def test_a_missing_argument_of_a_kernel_is_refused():
    kernel = cuda_kernel("blocksparse/reset_counter.cu", "reset_counter")
    with pytest.raises(TypeError, match=r"lacks \['counter'\]"):
        kernel(1)
    with pytest.raises(TypeError, match=r"triangular_matmul takes \['out', .*, got \['out'\]"):
        triangular_matmul(1, warps=4, stages=3, out=None)


def test_the_sizes_of_records_are_those_of_the_source():
    asserts = (f"static_assert(sizeof({name}) == {4 * n});" for name, n in RECORD_WORDS.items())
    macros = "#define WRITES 32\n#define READS 32\n#define TASK_ENTRIES 64\n"
    source = macros + expand_includes("memory/long_chunks/hot_runs.cuh") + "".join(asserts)
    assert run_nvrtc(source, "sm_90").cubin


def test_scratch_lives_from_its_first_use_to_its_last():
    plan = PlanBuilder(KNOWN_CARDS["sm_90"], torch.device("cpu"), 0)
    out, _unused, second, first = (plan.empty((4,), torch.float32) for _ in range(4))
    plan.call(torch.Tensor.zero_, first)
    plan.copy(second, first)
    plan.copy(out, second)
    steps = [(type(step), getattr(step, "buffer", None)) for step in plan.finish(out).steps]
    work = (TorchStep, None)
    assert steps == [(Allocate, 3), work, (Allocate, 2), work, (Free, 3), (Allocate, 0), work]


def merge(device, tokens, size=8):
    outs = torch.randn(2, tokens, 1, size, device=device)
    out, _ = sdm_ops.merge_attention(outs, torch.zeros_like(outs[..., 0]))
    assert_close(out, outs.double().mean(0))
    return outs


def test_a_call_is_planned_once_and_logged(kernels, caplog):
    with caplog.at_level(logging.DEBUG, "sdm_ops"):
        for tokens in (3, 3, 4, 3):
            merge(kernels.device, tokens)
    planned = re.findall(r"planned merge_attention\(%0:float32\[2, (\d), 1, 8\]", caplog.text)
    assert planned == ["3", "4"] and "merge_attention<<<" in caplog.text


def test_the_cache_is_bounded_and_keeps_no_tensor_alive(kernels, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_STEPS", 20)
    references = [weakref.ref(merge(kernels.device, tokens)) for tokens in range(1, 30)]
    gc.collect()
    assert 0 < kernels.executor.plans.steps <= 20 and len(kernels.executor.plans) < 10
    assert [reference() for reference in references] == [None] * 29


def test_a_plan_follows_the_address_and_not_the_storage_offset(kernels):
    """DLPack makes a tensor with an offset of 0 at any address."""
    aligned = torch.randn(2 * 3 * 8 + 1, device=kernels.device)
    outs = torch.from_dlpack(aligned[1:]).view(2, 3, 1, 8)
    assert outs.storage_offset() == 0 and outs.data_ptr() % 16
    lses = torch.zeros_like(outs[..., 0])
    expected = sdm_ops.merge_attention(outs.clone(), lses)[0]
    assert_same_bits(sdm_ops.merge_attention(outs, lses)[0], expected)

    cache = torch.from_dlpack(torch.zeros(17, device=kernels.device).half()[1:]).view(2, 1, 1, 8)
    rows, slots = cache[0].clone(), torch.zeros(1, device=kernels.device).int()
    with pytest.raises(ValueError, match=r"k_cache .* rows that start at multiples of 8"):
        sdm_ops.append_kv(cache, cache, rows, rows, slots)


@pytest.mark.gpu
def test_threads_on_their_own_streams_share_one_plan():
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = torch.full((2, 3, 1, 8), float(seed), device="cuda")
            lses = torch.zeros_like(outs[..., 0])
            results = [sdm_ops.merge_attention(outs, lses)[0] for _ in range(3000)]
            return torch.stack(results).unique().tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[0], [1], [2], [3]]


@pytest.mark.gpu
def test_a_green_context_stays_current_and_keeps_its_stream():
    from cuda.bindings import driver
    from torch.cuda.green_contexts import GreenContext

    merge("cuda", 5)
    green = GreenContext.create(16, 0)
    green.set_context()
    try:
        context = int(driver.cuCtxGetCurrent()[1])
        for size in (8, 6):  # a kernel that is loaded already, and one that is not
            torch.cuda._sleep(20_000_000)  # a launch on another stream would overtake its input
            merge("cuda", 5, size)
        assert int(driver.cuCtxGetCurrent()[1]) == context
    finally:
        green.pop_context()
