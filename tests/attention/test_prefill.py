"""The prefill kernels against float64: Hopper's, and the portable one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.attention import portable_parts, prefill, schedule, widening
from sdm_ops.common import accumulation
from sdm_ops.runtime.compile import run_nvrtc
from sdm_ops.runtime.launch import materialise
from sdm_ops.runtime.sources import expand_includes

from ..compare import LAYOUTS, assert_same_bits, relative_error, relayout
from ..conftest import HAS_GPU, kernels_for
from .oracle import CACHES, make_batch
from .test_attention import check, draw_options


def launches(path, monkeypatch):
    """Collects each launch's name, and the tensors of its arguments."""
    seen, original = {}, path.executor.launch

    def launch(step, tensors, addresses):
        original(step, tensors, addresses)
        seen[step.kernel.name] = {n: materialise(x, tensors) for n, x in step.arguments.items()}

    monkeypatch.setattr(path.executor, "launch", launch)
    return seen


@st.composite
def prompts(draw):
    counts = draw(st.lists(st.sampled_from([0, 1, 5, 33, 64, 97]), max_size=2))
    counts.insert(draw(st.integers(0, len(counts))), draw(st.sampled_from([65, 130, 200])))
    cached = st.sampled_from([0, 0, 1, 63, 128, 300, -3])
    return dict(
        lengths=[max(0, count + draw(cached)) for count in counts],
        queries=counts,
        padding=draw(st.sampled_from([0, 3])),
        page_size=draw(st.sampled_from([1, 3, 16, 64, 480])),
        flat=draw(st.booleans()),
        window_left=draw(st.sampled_from([-1, -1, 0, 3, 128, 150])),
        layout=draw(st.sampled_from(CACHES)),
        seed=draw(st.integers(0, 1000)),
    )


@pytest.mark.parametrize(
    ("dtype", "fp8", "index"),
    [(torch.bfloat16, False, torch.int32), (torch.float16, True, torch.int64)],
    ids=str,
)
@given(
    prompts(),
    st.sampled_from([(2, 2), (3, 1), (4, 1), (7, 1)]),
    st.sampled_from([(8, 8), (64, 40), (72, 128), (128, 128), (192, 128), (24, 200), (256, 256)]),
    st.sampled_from(LAYOUTS),
    st.data(),
)
def test_any_prompts(gpu_path, dtype, fp8, index, batch, heads, sizes, layout, data):
    types = dict(dtype=dtype, fp8=fp8, index=index, device=gpu_path.device)
    arguments, requests = make_batch(**batch, heads=heads, sizes=sizes, **types)
    arguments |= draw_options(data, arguments)
    for name, t in arguments.items():
        if torch.is_tensor(t) and "cache" not in name:
            arguments[name] = relayout(t, layout)
    check(arguments, requests)


@pytest.mark.parametrize("group", [48, 200])
def test_a_group_that_spans_several_tiles(gpu_path, group):
    check(*make_batch([70, 9], [5, 1], heads=(group, 1), sizes=(72, 8), device=gpu_path.device))


@pytest.mark.parametrize(("sizes", "fp8"), [((576, 512), True), ((328, 264), False)])
def test_latent_heads(kernels, sizes, fp8):
    shape = dict(heads=(24, 1), sizes=sizes, layout="latent", fp8=fp8, device=kernels.device)
    check(*make_batch([150, 3], [4, 1], **shape))


@pytest.mark.parametrize(
    ("sizes", "fp8"), [((512, 512), False), ((264, 320), True), ((64, 512), True)]
)
def test_wide_heads_take_the_prefill_kernel(kernels, monkeypatch, sizes, fp8):
    seen = launches(kernels, monkeypatch)
    check(*make_batch([700, 3], [40, 1], heads=(2, 1), sizes=sizes, fp8=fp8, device=kernels.device))
    assert "paged_prefill" in seen or not kernels.executor.card.is_hopper


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((128, 128), {}),
        ((64, 40), dict(window_left=300, softcap=3.0)),
        ((24, 200), dict(scale=0.9)),
    ],
    ids=str,
)
def test_batch_invariant_prefill_gives_the_bits_of_decoding(kernels, monkeypatch, sizes, options):
    monkeypatch.setattr(prefill, "_INVARIANT_SPEED_UP", 1000)
    shape = dict(heads=(8, 1), sizes=sizes, window_left=options.get("window_left", -1))
    arguments, requests = make_batch([800, 0, 70], [66, 1, 3], **shape, device=kernels.device)
    arguments |= options | dict(
        batch_invariant=True, v_scale=torch.tensor(0.3, device=kernels.device)
    )
    if options:
        arguments["sinks"] = torch.linspace(-3, 6, 8, device=kernels.device)
    seen = launches(kernels, monkeypatch)
    check(arguments, requests)
    prefilled = sdm_ops.paged_attention(**arguments)
    assert "paged_prefill" in seen or not kernels.executor.card.is_hopper

    tokens = [0, 33, 34, 65, 66, 69]
    lengths = arguments["seq_lens"].new_tensor([735, 768, 769, 800, 0, 70])
    alone = dict(q=arguments["q"][tokens], seq_lens=lengths, cu_seqlens_q=None)
    alone["page_table"] = arguments["page_table"][[0, 0, 0, 0, 1, 2]]
    for got, wanted in zip(prefilled, sdm_ops.paged_attention(**arguments | alone), strict=True):
        assert_same_bits(got[tokens], wanted)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_short_chunk_over_a_long_cache_is_split(gpu_path, monkeypatch, fp8):
    options = dict(heads=(4, 1), fp8=fp8, window_left=2500, device=gpu_path.device)
    arguments, requests = make_batch([2900, 40], [20, 1], **options)
    half, sinks = (
        torch.tensor(0.5, device=gpu_path.device),
        arguments["q"].new_tensor([0, 9, -9, 5]),
    )
    seen = launches(gpu_path, monkeypatch)
    check(arguments | dict(k_scale=3 * half, v_scale=half, softcap=2.0, sinks=sinks), requests)
    count, *tokens = seen["merge_attention"]["listed"].tolist()
    assert sorted(tokens[:count]) == list(range(20))


def test_the_longest_items_come_first(gpu_path, monkeypatch):
    lengths = [40, 300, 130, 1] + [0, 1] * 20
    options = dict(heads=(16, 2), sizes=(8, 8), device=gpu_path.device)
    seen = launches(gpu_path, monkeypatch)
    check(*make_batch(lengths, [40, 1, 16, 1] + [1] * 40, **options))
    listed = seen["schedule_prefill"]
    requests = listed["works"][: listed["queue"][0], 0]
    assert requests[:2].tolist() == [1, 2]


def test_more_bands_than_the_schedule_takes_at_once(kernels):
    lengths, queries = [1, 0, 600, 0] * 40 + [90], [1, 0, 0, 2] * 40 + [70]
    check(*make_batch(lengths, queries, heads=(1, 1), sizes=(8, 8), device=kernels.device))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(gpu_path, scale):
    arguments, requests = make_batch([150], [70], device=gpu_path.device)
    check(arguments | dict(k_scale=torch.tensor(scale, device=gpu_path.device)), requests)


@pytest.mark.parametrize("key", [-3e12, 3e12])
def test_huge_scores(gpu_path, key):
    arguments, _ = make_batch([200], [70], device=gpu_path.device)
    arguments["q"].fill_(1), arguments["k_cache"].fill_(key)
    arguments["v_cache"].mul_(0).add_(1)
    assert (sdm_ops.paged_attention(**arguments)[0] == 1).all()


def test_scores_that_keep_rising(gpu_path):
    arguments, requests = make_batch([500], [40], page_size=500, device=gpu_path.device)
    requests[0][0].copy_(torch.linspace(-9, 9, 500)[:, None, None])
    arguments["k_cache"][arguments["page_table"][0, 0]] = requests[0][0].to(gpu_path.device)
    arguments["q"].copy_(torch.tensor([1, 0.1, -1, 0.3])[:, None])
    check(arguments, requests)


def test_a_window_of_zero_gives_exactly_the_one_value(gpu_path):
    arguments, requests = make_batch([200], [150], window_left=0, device=gpu_path.device)
    values = requests[0][1][-150:].repeat_interleave(2, 1)
    assert_same_bits(sdm_ops.paged_attention(**arguments)[0], values)


@pytest.mark.parametrize("arch", ["sm_90", "sm_89", "sm_80"])
def test_an_e4m3_cache_keeps_16_bit_accuracy_and_its_nan(arch):
    with kernels_for(arch) as backend:
        arguments, requests = make_batch([300], [40], fp8=True, device=backend.device)
        assert relative_error(*check(arguments, requests)) <= 2e-3
        if HAS_GPU or arch != "sm_89":  # Triton's interpreter takes that NaN for a number
            arguments["k_cache"].view(torch.uint8)[arguments["page_table"][0, 0], 0, 0, 0] = 0xFF
            out, _ = sdm_ops.paged_attention(**arguments)
            assert out[:, :2].isnan().all() and out[:, 2:].isfinite().all()


@pytest.mark.parametrize("window_left", [-1, 100])
def test_widening_long_prompts_beforehand_changes_no_bit(kernels, monkeypatch, window_left):
    """Of the three prompts, one is too short and one has too many keys for the scratch."""
    shape = dict(sizes=(72, 128), fp8=True, padding=2, window_left=window_left, flat=True)
    arguments, _ = make_batch([9, 0, 400, 170], [5, 0, 40, 70], **shape, device=kernels.device)
    arguments["page_table"][-1] = -5
    expected = sdm_ops.paged_attention(**arguments)
    monkeypatch.setattr(widening, "_MIN_ROWS", 60)
    monkeypatch.setattr(widening, "_SCRATCH_BYTES", 3 * 117 * 800)
    seen = launches(kernels, monkeypatch)
    got = sdm_ops.paged_attention(**arguments | dict(max_seqlen_q=71))  # which plans anew
    for a, b in zip(got, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert a[105:115].isnan().all() and a[:105].isfinite().all()
    if kernels.executor.card.is_hopper:
        listed = seen["schedule_prefill"]
        works = listed["works"][: listed["queue"][0]]
        assert set(works[works[:, -1] >= 0, 0].tolist()) == {3}


def test_a_bad_page_spoils_only_the_queries_that_see_it(gpu_path):
    arguments, _ = make_batch([100, 30], [100, 1], device=gpu_path.device)
    arguments["page_table"][0, 4] = -5
    for result in sdm_ops.paged_attention(**arguments):
        assert result[64:100].isnan().all() and result[[*range(64), 100]].isfinite().all()


@pytest.mark.parametrize(
    ("name", "index", "value", "spoiled"),
    [
        ("seq_lens", 0, 10**6, slice(70)),
        ("seq_lens", 1, -1, slice(70, 75)),
        ("cu_seqlens_q", 1, 71, slice(71)),
        ("cu_seqlens_q", 1, 80, slice(None)),
    ],
)
def test_bad_lengths_and_offsets_give_nan(gpu_path, name, index, value, spoiled):
    arguments, _ = make_batch([90, 30], [70, 5], padding=2, device=gpu_path.device)
    arguments[name][index] = value
    expected = torch.zeros(77, dtype=torch.bool)
    expected[spoiled] = True
    for result in sdm_ops.paged_attention(**arguments):
        assert (result.isnan().flatten(1).cpu() == expected[:, None]).all()


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_out_fills_the_callers_buffers_alone(gpu_path, layout):
    arguments, _ = make_batch([100, 0, 20], [70, 1, 1], padding=2, device=gpu_path.device)
    expected = sdm_ops.paged_attention(**arguments)
    out, lse = (relayout(torch.full_like(t, torch.nan), layout) for t in expected)
    sdm_ops.paged_attention_out(out, lse, **arguments)
    for got, wanted in zip((out, lse), expected, strict=True):
        assert_same_bits(got, wanted)
        assert (~(got if got._base is None else got._base).isnan()).sum() == got.numel()


@pytest.mark.parametrize(
    "shape",
    [
        dict(queries=[100, 2] * 3),
        dict(queries=None),
        dict(queries=None, heads=(72, 1), sizes=(264, 264), layout="latent"),
    ],
    ids=["prefill", "decode", "latent"],
)
def test_long_sums_are_taken_a_stretch_at_a_time(gpu_path, monkeypatch, shape):
    monkeypatch.setattr(accumulation, "MAX_STRETCH_BITS", 7)
    monkeypatch.setattr(schedule, "_MIN_SPLIT_KEYS", 10**6)
    arguments, requests = make_batch([500, 130] + [257, 1] * 2, **shape, device=gpu_path.device)
    sinks = torch.linspace(-3, 6, arguments["q"].shape[1], device=gpu_path.device)
    check(arguments | dict(scale=0.5, sinks=sinks), requests)


def test_the_portable_kernel_reads_the_work_items_of_the_source():
    fields = "request table_start token tokens position bad key_begin key_end splits split"
    fields = [*fields.split(), "first_part"]
    words = ", ".join(map(str, range(schedule.WORK_WORDS)))
    facts = [f"WORK.{name} == {getattr(portable_parts, name.upper()).value}" for name in fields]
    facts += [f"sizeof WORK == {4 * schedule.WORK_WORDS}"]
    facts += [f"BAND_TILES == {portable_parts.BAND_TILES.value}"]
    source = expand_includes("attention/prefill/work.cuh")
    source += f"constexpr TileWork WORK = {{{words}}};"
    assert run_nvrtc(source + "".join(f"static_assert({x});" for x in facts), "sm_90").cubin


def test_a_contiguous_cache_of_a_new_length_needs_no_new_kernel(gpu_path, monkeypatch):
    kernels = []
    monkeypatch.setattr(gpu_path.executor, "launch", lambda step, *_: kernels.append(step.kernel))
    for length in (100, 101):
        arguments, _ = make_batch([length], [70], page_size=length, device=gpu_path.device)
        sdm_ops.paged_attention(**arguments)
    assert len(kernels) == 2 * len(set(kernels)) > 0
