"""In each of PyTorch's modes and wrappers, NVFP4Linear does what its dequantized nn.Linear does."""

import copy
import io

import pytest
import torch
from torch import distributed, func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from nvfp4_linear import NVFP4Error, NVFP4Experts, NVFP4Linear

MODES = []


def mode(run):
    MODES.append(run)
    return run


def gradients(y, model, x):
    return y, *torch.autograd.grad(y.float().sin().sum(), (x, *biases(model).values()))


def biases(model):
    return {name: p for name, p in model.named_parameters() if name.endswith("bias")}


def energy(model):
    return lambda x: model(x).sin().sum()


@mode
def backward(model, x):
    return gradients(model(x.requires_grad_()), model, x)


@mode
def output_changed_in_place(model, x):
    return gradients(model(x.requires_grad_()).mul_(2).relu_(), model, x)


@mode
def only_the_bias_needs_a_gradient(model, x):
    return torch.autograd.grad(model(x).add_(1).sum(), [*biases(model).values()])


@mode
def no_grad(model, x):
    with torch.no_grad():
        return model(x.requires_grad_()).relu_()


@mode
def inference_mode(model, x):
    with torch.inference_mode():
        return model(x).relu_()


@mode
def autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model(x.requires_grad_())
    return gradients(y, model, x)


@mode
def second_derivative(model, x):
    [slope] = torch.autograd.grad(energy(model)(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


@mode
def batched_gradients(model, x):
    return torch.autograd.functional.jacobian(model, x[0, 0], vectorize=True)


@mode
def dual_tensors(model, x):
    with torch.no_grad(), forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


@mode
def jvp(model, x):
    return func.jvp(model, (x,), (x.cos(),))


@mode
def jvp_of_the_bias(model, x):
    held = biases(model)
    return func.jvp(lambda given: func.functional_call(model, given, x), (held,), (held,))


@mode
def compiled_jvp(model, x):
    return torch.compile(jvp, backend="aot_eager")(model, x)


@mode
def compiled_dual_tensors(model, x):
    return torch.compile(dual_tensors, backend="aot_eager")(model, x)


@mode
def jacobians(model, x):
    return func.jacrev(model)(x[0, 0]), func.jacfwd(model)(x[0, 0])


@mode
def hessians(model, x):
    nestings = (
        func.hessian,
        lambda f: func.jacrev(func.grad(f)),
        lambda f: func.jacfwd(func.jacfwd(f)),
    )
    return [nest(energy(model))(x[0, 0]) for nest in nestings]


@mode
def vmap(model, x):
    return gradients(func.vmap(model, in_dims=2)(x.requires_grad_().mT), model, x)


@mode
def gradient_of_each_sample(model, x):
    return func.vmap(func.grad(energy(model)))(x)


@mode
def ensemble(model, x):
    other = copy.deepcopy(model)
    other[0].bias.data += 1
    states = func.stack_module_state([model, other])
    return func.vmap(lambda state: func.functional_call(model, state, x))(states)


@mode
def functionalize(model, x):
    return func.functionalize(model)(x)


@mode
def checkpointing(model, x):
    return gradients(checkpoint(model, x.requires_grad_(), use_reentrant=False), model, x)


@mode
def reentrant_checkpointing(model, x):
    checkpoint(model, x.requires_grad_(), use_reentrant=True).sin().sum().backward()
    return x.grad, model[0].bias.grad


@mode
def saved_on_the_cpu(model, x):
    with torch.autograd.graph.save_on_cpu():
        return backward(model, x)


@mode
def compiled(model, x):
    traced = torch.compile(lambda x: model(x).relu_(), backend="aot_eager", fullgraph=True)
    return gradients(traced(x.requires_grad_()), model, x)


@mode
def exported(model, x):
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, file := io.BytesIO())
    loaded, x = torch.export.load(io.BytesIO(file.getvalue())).module(), x.repeat(2, 1, 1)
    return backward(loaded, x), jvp(loaded, x)


@mode
def traced(model, x):
    return torch.fx.symbolic_trace(model)(x), torch.jit.trace(model, x)(x[:1])


@mode
def nested(model, x):
    layouts = torch.jagged, torch.strided
    batches = (torch.nested.nested_tensor([x[0], x[1, :2]], layout=each) for each in layouts)
    return [model(batch).unbind() for batch in batches]


@mode
def sparse(model, x):
    return model(x[0].relu().to_sparse())


@mode
def data_parallel(model, x):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            wrapped(x).sin().sum().backward()
    finally:
        distributed.destroy_process_group()
    return [bias.grad for bias in biases(model).values()]


@mode
def offloaded(model, x):
    accelerate = pytest.importorskip("accelerate")
    twins = {each: copy.deepcopy(model).cpu() for each in (True, False)}
    hooked = [accelerate.cpu_offload(m, x.device, offload_buffers=b) for b, m in twins.items()]
    return [twin(x) for twin in hooked * 2]


@mode
def offloaded_to_disk(model, x):
    accelerate = pytest.importorskip("accelerate")
    return accelerate.disk_offload(model.cpu(), str(id(model)), x.device, offload_buffers=True)(x)


@pytest.mark.parametrize("run", MODES, ids=lambda run: run.__name__)
def test_it_does_what_a_linear_does(run, device, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dense = nn.Sequential(nn.Linear(72, 40), nn.Tanh(), nn.Linear(40, 24)).to(device)
    model = copy.deepcopy(dense)
    for at in 0, 2:
        model[at] = NVFP4Linear.from_linear(dense[at])
        dense[at].weight = nn.Parameter(model[at].dequantize(), requires_grad=False)
    x = torch.randn(2, 3, 72, device=device)
    found, expected = (torch.utils._pytree.tree_leaves(run(m, x.clone())) for m in (model, dense))
    # GPU kernels, like autocast, multiply in bfloat16.
    tolerance = 2e-2 if device == "cuda" or run is autocast else 1e-5
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.requires_grad == theirs.requires_grad
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.hopper
def test_an_offloaded_layer_runs_the_gpus_kernel():
    accelerate = pytest.importorskip("accelerate")
    layer, x = NVFP4Linear.from_linear(nn.Linear(72, 40)), torch.randn(3, 72, device="cuda")
    expected = copy.deepcopy(layer).cuda()(x)
    assert torch.equal(accelerate.cpu_offload(layer, "cuda", offload_buffers=True)(x), expected)


@pytest.fixture
def experts(device):
    floats = torch.randn(2, 32, 72, device=device), torch.randn(2, 72, 16, device=device)
    layer, ids = NVFP4Experts.from_floats(*floats), torch.ones(2, 3, 1, device=device).long()
    return lambda x: layer(x, ids, ids / 2)


@pytest.mark.parametrize("run", [jvp, dual_tensors, second_derivative])
def test_experts_refuse_the_derivatives_that_they_lack(experts, device, run):
    with pytest.raises(NVFP4Error, match="derivative"):
        run(experts, torch.randn(2, 3, 72, device=device))


def test_the_output_of_experts_may_be_changed_in_place(experts, device):
    x = torch.randn(2, 3, 72, device=device, requires_grad=True)
    changed, plain = experts(x).mul_(2).sum(), 2 * experts(x).sum()
    torch.testing.assert_close(torch.autograd.grad(changed, x), torch.autograd.grad(plain, x))


@pytest.mark.parametrize("biases", [(), (torch.ones(2, 32), torch.ones(2, 72))])
def test_offloading_leaves_experts_working(biases):
    layer = NVFP4Experts.from_floats(torch.randn(2, 32, 72), torch.randn(2, 72, 16), *biases)
    arguments = torch.randn(3, 72), torch.ones(3, 1).long(), torch.ones(3, 1)
    expected = layer(*arguments)
    pytest.importorskip("accelerate").cpu_offload(layer, "cpu", offload_buffers=True)
    assert torch.equal(layer(*arguments), expected)
