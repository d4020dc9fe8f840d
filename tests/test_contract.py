"""What is true of every op. Each test runs for every row of contracts.py."""

import collections
import concurrent.futures
import inspect
import io
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sdm_ops
from sdm_ops.runtime.backend import reference_ops
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.dtypes import E4M3
from sdm_ops.runtime.op import OPS
from sdm_ops.tools.examples import EXAMPLES
from sdm_ops.tools.inspect.plans import plans_of

from .compare import assert_close, assert_same_bits
from .contracts import CONTRACTS


@pytest.fixture(params=CONTRACTS)
def contract(request):
    torch._dynamo.reset()
    return CONTRACTS[request.param]


def make(contract, device, size=8, seed=0):
    arguments = tree_map_only(torch.Tensor, lambda t: t.to(device), contract.arguments(size, seed))
    for name in contract.differentiable:
        arguments[name].requires_grad_()
    return arguments


def tensors_of(arguments):
    return {name: t for name, t in arguments.items() if torch.is_tensor(t)}


def effects(contract, arguments, function=None, backward=True):
    """All that a call gives: its outputs, the mutated tensors and the gradients."""
    outputs = [
        t for t in tree_leaves((function or contract.overload)(**arguments)) if t is not None
    ]
    if contract.live:
        outputs[0] = outputs[0].where(contract.live(arguments), 0)
    live = [t for t in outputs if t.requires_grad and t.numel()]
    leaves = [arguments[name] for name in contract.differentiable]
    incoming = [torch.arange(t.numel(), device=t.device).cos().view(t.shape).to(t) for t in live]
    grads = torch.autograd.grad(live, leaves, incoming) if leaves and backward else ()
    return [t.detach() for t in (*outputs, *contract.state(arguments), *grads)]


def assert_as_eager(got, contract, device, size=8, seed=0):
    for a, b in zip(got, effects(contract, make(contract, device, size, seed)), strict=True):
        assert_same_bits(a, b)


class Caller(torch.nn.Module):
    """Takes the op's tensors, and holds its other arguments as constants."""

    def __init__(self, contract, arguments):
        super().__init__()
        self.function = getattr(sdm_ops, contract.op, None) or contract.overload
        self.takes_layout = "layout" in inspect.signature(self.function).parameters
        self.constants = {n: a for n, a in arguments.items() if not torch.is_tensor(a)}

    def forward(self, tensors):
        given = {**tensors, **self.constants}
        if self.takes_layout:
            given["layout"] = sdm_ops.BlockLayout._of([given.pop("index")], given.pop("sizes"))
        return self.function(**given)


def through(module):
    return lambda **arguments: module(tensors_of(arguments))


def test_every_registered_op_has_a_row(device):
    reached = {f"sdm::{contract.op}" for contract in CONTRACTS.values()}

    class Helpers(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.name().startswith("sdm::_"):
                reached.add(op.name())
            return op(*args, **kwargs or {})

    with Helpers():
        for contract in CONTRACTS.values():
            effects(contract, make(contract, device))
        layer, x = sdm_ops.SparseDeltaMemory(sdm_ops.MemoryConfig(8, 1, 64)), torch.ones(1, 1, 8)
        layer.step(x, layer.new_pool(1), torch.tensor([0]))
        # memory/test_compact.py compiles and captures these.
        reached |= {f"sdm::_compact_{name}" for name in ("write", "reset", "copy", "restore")}
        reached.add("sdm::_no_gradient")  # test_a_gradient_is_right_or_refused reaches it
        reached.add("sdm::_fp8_gemm_in_package")  # and test_workflows.py this, in AOTInductor
        reached.add("sdm::_is_first_pass")  # and memory/test_batch_norm.py this, when it compiles
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("sdm::")}
    assert registered == reached
    assert {n[5:] for n in registered if not n.startswith("sdm::_")} <= set(sdm_ops.__all__)
    assert {n for n in sdm_ops.__all__ if hasattr(torch.ops.sdm, n)} <= EXAMPLES.keys()


def test_function_and_op_agree(contract, device):
    function = getattr(sdm_ops, contract.op, None)
    if function is None:
        pytest.skip("a helper op has no function")
    empty = inspect.Parameter.empty
    schema = contract.overload._schema.arguments
    declared = [(a.name, a.default_value if a.has_default_value() else empty) for a in schema]
    given = [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
    if ("layout", empty) in given:
        at = given.index(("layout", empty))
        given[at : at + 1] = [("index", empty), ("sizes", empty)]
    numbers = {torch.bfloat16: 15}  # as a schema gives a dtype
    assert [(name, numbers.get(default, default)) for name, default in given] == declared
    arguments = make(contract, device)
    got = effects(contract, arguments, through(Caller(contract, arguments)))
    assert_as_eager(got, contract, device)


def test_opcheck(contract, device):
    arguments = make(contract, device)
    tests = ["test_autograd_registration", "test_faketensor"]
    # PyTorch's schema test cannot compute with FP8, and the other compares unspecified rows.
    tests += ["test_schema"] * all(t.dtype != E4M3 for t in tensors_of(arguments).values())
    tests += ["test_aot_dispatch_dynamic"] * (not contract.live)
    results = torch.library.opcheck(contract.overload, (), arguments, test_utils=tests)
    assert set(results.values()) == {"SUCCESS"}


def test_fake_outputs_match_the_kernels(contract, kernels):
    arguments = make(contract, kernels.device)
    results = torch.library.opcheck(contract.overload, (), arguments, test_utils="test_faketensor")
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_once_for_all_sizes_and_copies_no_state(contract, device, monkeypatch):
    compiled = torch.compile(Caller(contract, make(contract, device)), fullgraph=True, dynamic=True)
    seen = set()
    if contract.mutated:
        op = OPS[contract.op]

        def spy(call, *arguments, body=op.body):
            seen.update(x.data_ptr() for x in arguments if type(x) is torch.Tensor)
            return body(call, *arguments)

        monkeypatch.setattr(op, "body", spy)
        monkeypatch.setenv("SDM_OPS_CHECK", "1")  # so that the body sees the tensors on a GPU too
    for size in (11, 7, 60):
        arguments = make(contract, device, size)
        seen.clear()
        with torch._dynamo.config.patch(error_on_recompile=size != 11):
            got = effects(contract, arguments, through(compiled))
        assert {arguments[name].data_ptr() for name in contract.mutated} <= seen
        assert_as_eager(got, contract, device, size)


@pytest.mark.parametrize("name", [name for name, c in CONTRACTS.items() if c.mutated])
def test_compiled_call_mutates_the_view_that_it_is_given(name, device):
    torch._dynamo.reset()
    contract = CONTRACTS[name]
    compiled = torch.compile(Caller(contract, make(contract, device)), fullgraph=True)
    for size, layer in ((8, 2), (9, 1), (9, 0)):
        arguments = make(contract, device, size)
        bases = {n: torch.stack([arguments[n]] * 3) for n in contract.mutated}
        views = {n: base[layer] for n, base in bases.items()}
        assert_as_eager(
            effects(contract, arguments | views, through(compiled)), contract, device, size
        )
        for n, base in bases.items():
            assert all(torch.equal(base[i], arguments[n]) for i in range(3) if i != layer)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(contract, device, strict):
    arguments = make(contract, device, 11)
    other = make(contract, device, 7)
    dims = {
        name: {
            d: torch.export.Dim.DYNAMIC
            for d in range(t.dim())
            if t.shape[d] != other[name].shape[d]
        }
        for name, t in tensors_of(arguments).items()
    }
    example = {name: t.detach() for name, t in tensors_of(arguments).items()}
    program = torch.export.export(
        Caller(contract, arguments), (example,), dynamic_shapes=(dims,), strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_as_eager(effects(contract, other, through(loaded)), contract, device, 7)


def test_compiles_under_a_default_device_on_inputs_that_require_grad(contract, device):
    """As a model in eval mode does outside `no_grad`. Nobody calls backward."""
    arguments = make(contract, device)
    for name, t in tensors_of(arguments).items():
        if t.is_floating_point() and t.dtype != E4M3 and name not in contract.mutated:
            t.requires_grad_()
    compiled = torch.compile(Caller(contract, arguments), fullgraph=True, backend="aot_eager")
    with torch.device(device):
        got = effects(contract, arguments, through(compiled), backward=False)
    expected = effects(contract, make(contract, device), backward=False)
    for a, b in zip(got, expected, strict=True):
        assert_same_bits(a, b)


def test_no_size_limit_becomes_a_guard(contract):
    """Sizes that depend on data cannot be guarded on at all."""
    arguments = make(contract, "cpu", 7)
    small, large = (tensors_of(make(contract, "cpu", size)) for size in (7, 11))
    mode = FakeTensorMode(shape_env=(shape_env := ShapeEnv()))
    unknown = collections.defaultdict(shape_env.create_unbacked_symint)
    with mode:
        fakes = {
            name: torch.empty(
                [
                    a if a == b else unknown[a]
                    for a, b in zip(t.shape, large[name].shape, strict=True)
                ],
                dtype=t.dtype,
            )
            for name, t in small.items()
        }
        contract.overload(**arguments | fakes)
    assert unknown and not shape_env.guards
    asserted = [a.expr for each in shape_env.deferred_runtime_asserts.values() for a in each]
    assert all(expression.lhs == 0 for expression in asserted)  # that sizes are not negative


def first_effect(contract, arguments, name):
    """The op as a function of one tensor, to its first float result or else what it writes."""

    def function(x):
        given = arguments | {n: arguments[n].clone() for n in contract.mutated}
        given[name] = x.clone() if name in contract.mutated else x
        results = [*tree_leaves(contract.overload(**given)), *map(given.get, contract.mutated)]
        result = next(t for t in results if t is not None and t.is_floating_point()).float()
        return result.where(contract.live(arguments), 0) if contract.live else result

    return function


def test_a_gradient_is_right_or_refused(contract, device):
    """Each way of differentiating gives what `backward` gives, or an error that names the op."""
    arguments = {
        n: t.detach() if torch.is_tensor(t) else t for n, t in make(contract, device).items()
    }
    title = OPS[contract.op].title if contract.op in OPS else contract.op
    for name, x in tensors_of(arguments).items():
        if not x.is_floating_point() or x.dtype == E4M3 or name in contract.mutated[1:]:
            continue
        function = first_effect(contract, arguments, name)

        def loss(x, function=function):
            return function(x).cos().sum() + x.sum()

        def by_backward(x, loss=loss):
            return torch.autograd.grad(loss(x := x.clone().requires_grad_()), x)[0]

        with pytest.raises(NotImplementedError, match=f"{title} has no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))
        if name in contract.differentiable:
            assert_same_bits(torch.func.grad(loss)(x), by_backward(x))
            continue
        for differentiate in (by_backward, torch.func.grad(loss)):
            with pytest.raises(RuntimeError, match=f"({title}|weight) has no autograd formula"):
                differentiate(x)


def test_a_second_derivative_is_right_or_refused(contract):
    """The ops that have one are linear in each input, so a central difference is exact."""
    arguments = make(contract, "cpu")
    for name in contract.differentiable:

        def size_of_gradient(x, name=name):
            loss = first_effect(contract, arguments, name)(x).square().sum() / 64  # for float16
            return torch.autograd.grad(loss, x, create_graph=True)[0].double().square().sum()

        x = arguments[name]
        try:
            (second,) = torch.autograd.grad(size_of_gradient(x), x)
        except RuntimeError as error:
            assert "has no autograd formula" in str(error)
            continue
        for direction in (second.sign(), second.sign() * (torch.rand(x.shape) < 0.5)):
            step = (direction * x.detach().abs().mean()).to(x.dtype)
            difference = (size_of_gradient(x + step) - size_of_gradient(x - step)) / 2
            assert float((second.double() * step).sum() / difference) == pytest.approx(1, abs=0.05)


def test_vmap_is_right_or_refused(contract, device):
    arguments = {
        n: t.detach() if torch.is_tensor(t) else t for n, t in make(contract, device).items()
    }
    floats = [n for n, t in tensors_of(arguments).items() if t.is_floating_point()]
    if not floats:
        pytest.skip("it takes no floats")
    name = min(floats, key=lambda n: n in contract.mutated)
    function = first_effect(contract, arguments, name)
    xs = torch.stack([arguments[name], make(contract, device, seed=2)[name].detach()])
    if contract.mutated:
        with pytest.raises(RuntimeError, match=contract.op):
            torch.vmap(function)(xs)
    else:
        assert_same_bits(torch.vmap(function)(xs), torch.stack([function(x) for x in xs]))


@pytest.mark.parametrize("name", [name for name, c in CONTRACTS.items() if c.mutated])
def test_an_input_that_lies_in_a_mutated_tensor_is_read_first(name, backend):
    contract = CONTRACTS[name]
    for source, x in tensors_of(make(contract, backend.device)).items():
        arguments = make(contract, backend.device)
        state = arguments[contract.mutated[0]].flatten()
        if source in contract.mutated or x.dtype != state.dtype or x.numel() > len(state):
            continue
        for inside in (state[: x.numel()], state[-x.numel() :]):
            arguments[source] = inside.view(x.shape).copy_(x)
            apart = tree_map_only(torch.Tensor, torch.clone, arguments)
            for a, b in zip(effects(contract, arguments), effects(contract, apart), strict=True):
                assert_same_bits(a, b)


def test_int64_indices_give_the_same_bits(contract, device):
    arguments = make(contract, device)
    for name, t in tensors_of(arguments).items():
        if t.dtype == torch.int32 and name not in contract.int32_only:
            arguments[name] = t.long()
    assert_as_eager(effects(contract, arguments), contract, device)


def test_autocast_changes_nothing(contract, device):
    with torch.autocast(device, torch.bfloat16):
        got = effects(contract, make(contract, device))
    assert_as_eager(got, contract, device)


def test_bits_repeat(contract, backend):
    # On a GPU, with many more blocks than SMs.
    size, repeats = (1500, 25) if backend.device == "cuda" else (8, 2)
    arguments = make(contract, backend.device, size)
    runs = [
        effects(contract, arguments | {n: arguments[n].clone() for n in contract.mutated})
        for _ in range(repeats)
    ]
    for run in runs:
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(run, runs[0], strict=True))


def test_new_sizes_build_no_kernels(contract):
    def kernels(sizes):
        def calls():
            for size in sizes:
                effects(contract._replace(live=None), make(contract, "meta", size))

        plans = plans_of(calls, KNOWN_CARDS["sm_90"])
        return {launch.kernel for _, plan in plans for launch in plan.launches()}

    warm = kernels([8, 160])
    assert warm and len(kernels(range(5, 155, 7)) - warm) <= contract.more_kernels


def test_a_plan_is_a_value_that_holds_no_tensor(contract):
    arguments, card = make(contract, "meta"), KNOWN_CARDS["sm_90"]
    first, second = (plans_of(lambda: contract.overload(**arguments), card) for _ in range(2))
    assert first == second
    ((_, plan),) = first
    assert all(launch.kernel.name in str(plan) for launch in plan.launches())
    assert not any(torch.is_tensor(leaf) for leaf in tree_leaves(plan))


def test_profilers_modes_and_subclasses_see_the_op(contract, backend):
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op.name())
            with torch._C._DisableTorchDispatch():
                args = tree_map_only(Subclass, lambda t: t.as_subclass(torch.Tensor), args)
            return op(*args, **kwargs or {})

    arguments = make(contract, backend.device)
    subclassed = tree_map_only(
        torch.Tensor, lambda t: torch.Tensor._make_subclass(Subclass, t), arguments
    )
    with torch.no_grad():
        contract.overload(**arguments)  # which leaves a plan to be found
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            contract.overload(**arguments)
        with Mode():
            contract.overload(**arguments)
        contract.overload(**subclassed)
    assert f"sdm::{contract.op}" in [event.name for event in profile.events()]
    assert [contract.op in name for name in seen if name.startswith("sdm::")] == [True, True]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_only_mutated_tensors_get_a_new_version(contract, backend, mode):
    arguments = make(contract, backend.device)
    for _ in range(2):
        before = {name: t._version for name, t in tensors_of(arguments).items()}
        with mode():
            contract.overload(**arguments)
        changed = [name for name, version in before.items() if arguments[name]._version > version]
        assert changed == contract.mutated


def bad_calls(contract, arguments):
    """Yields the name that the error should give, and the call."""
    for name, t in tensors_of(arguments).items():
        for bad in (t.to(torch.int16), t.sum() if name in contract.any_rank else t[(None,) * 3]):
            yield name, arguments | {name: bad}
        if len(tensors_of(arguments)) > 1 and t.is_cuda:
            yield "", arguments | {name: t.cpu()}
    for name, replace in contract.bad_arguments:
        yield name, arguments | replace(arguments)


def test_bad_arguments_are_refused_before_any_write(contract, device):
    arguments = make(contract, device)
    for name, call in bad_calls(contract, arguments):
        with pytest.raises(
            (ValueError, TypeError), match=rf"^\w+: expected {name}\b.*, got "
        ) as eager:
            contract.overload(**call)
        mode = FakeTensorMode(static_shapes=True)
        fakes = tree_map_only(torch.Tensor, lambda t, mode=mode: mode.from_tensor(t.detach()), call)
        with mode, pytest.raises(eager.type, match=re.escape(str(eager.value))):
            contract.overload(**fakes)
    for name in contract.mutated:
        assert_same_bits(arguments[name], make(contract, device)[name])


def with_bad_values(contract, device):
    for name, entry, value, affected in contract.bad_values:
        arguments = make(contract, device)
        arguments[name][entry] = value
        yield arguments, re.escape(f"{contract.op}: expected {name}{list(entry)} "), affected


def test_bad_index_values_raise_on_cpu_and_when_checking(contract, backend, monkeypatch):
    if backend.kernels:
        monkeypatch.setenv("SDM_OPS_CHECK", "1")
    assert_as_eager(effects(contract, make(contract, backend.device)), contract, backend.device)
    for arguments, message, _ in with_bad_values(contract, backend.device):
        with pytest.raises(ValueError, match=message):
            contract.overload(**arguments)
        for name in contract.mutated:
            assert_same_bits(arguments[name], make(contract, backend.device)[name])


def test_bad_index_values_give_nan_rows_in_the_kernels(contract, kernels):
    good = effects(contract, make(contract, kernels.device))
    for arguments, _, affected in with_bad_values(contract, kernels.device):
        got = effects(contract, arguments)
        expected = torch.zeros_like(got[0], dtype=torch.bool)
        expected[affected] = True
        assert torch.equal(got[0].isnan(), expected)
        state = [] if contract.overwrites else contract.mutated
        for name, usual in zip(state[::-1], good[::-1], strict=False):
            # Nothing is written that the good call leaves alone, and nothing at all if all is bad.
            before, after = make(contract, kernels.device)[name], arguments[name]
            allowed = (usual != before) & ~expected.all()
            assert after.isfinite().all() and not ((after != before) & ~allowed).any()


def test_kernels_agree_with_the_cpu_op(contract, kernels):
    got = effects(contract, make(contract, kernels.device, 30, seed=1))
    with reference_ops():
        expected = effects(contract, make(contract, "cpu", 30, seed=1))
    for a, b in zip(got, expected, strict=True):
        if a.dtype == E4M3 or not a.is_floating_point():
            assert_same_bits(a, b)
        else:
            assert_close(a, b, contract.accuracy)


def load(arguments, values):
    with torch.no_grad():
        for name, t in tensors_of(arguments).items():
            t.copy_(values[name])


@pytest.mark.gpu
def test_graph_replays_with_new_metadata(contract):
    arguments, graph = make(contract, "cuda", 60), torch.cuda.CUDAGraph()
    effects(contract, make(contract, "cuda", 60))
    with torch.cuda.graph(graph):
        got = effects(contract, arguments)
    effects(contract, make(contract, "cuda", 256))  # would outgrow any workspace
    torch.cuda.empty_cache()
    for seed in (1, 2, 3):
        load(arguments, contract.arguments(60, seed))
        graph.replay()
        assert_as_eager(got, contract, "cuda", 60, seed)


@pytest.mark.gpu
def test_reduce_overhead(contract):
    arguments = make(contract, "cuda")
    for name in contract.mutated:
        torch._dynamo.mark_static_address(arguments[name])
    compiled = torch.compile(Caller(contract, arguments), fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        load(arguments, contract.arguments(8, seed))
        assert_as_eager(effects(contract, arguments, through(compiled)), contract, "cuda", 8, seed)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_no_host_sync(contract):
    arguments = make(contract, "cuda", 60)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = effects(contract, arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_as_eager(got, contract, "cuda", 60)


@pytest.mark.gpu
def test_new_threads_on_their_own_streams_and_devices(contract):
    def work(seed):
        device = torch.device("cuda", seed % torch.cuda.device_count())
        arguments = make(contract, device, 300, seed)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
            got = effects(contract, arguments)
        torch.cuda.synchronize(device)
        return got

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for seed, got in enumerate(list(threads.map(work, range(4)))):
            assert_as_eager(got, contract, "cuda", 300, seed)


@pytest.mark.gpu
def test_float64_has_no_kernel(contract):
    arguments = make(contract, "cuda")
    if not any(t.is_floating_point() for t in tensors_of(arguments).values()):
        pytest.skip("it takes no floats")
    arguments |= {n: t.double() for n, t in tensors_of(arguments).items() if t.is_floating_point()}
    with pytest.raises(TypeError, match=r"on cuda to be .*, got torch\.float64"):
        contract.overload(**arguments)
