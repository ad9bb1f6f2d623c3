"""`apply` is right, or exact with the true reason, on what its graph does not show."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.modules import module as every_module

import rmm_fx
from rmm_fx import Policy, RMMWarning
from rmm_fx.diagnostics.memory import saved_bytes
from tests.support.interfaces import gradients
from tests.support.models import DEVICE, mlp, randn
from tests.support.statistics import assert_sketches, close, noisy_names


class Net(nn.Module):
    """`function(self, x)`, with some layers and a bare weight to hand."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.norm, self.rms = nn.LayerNorm(16), nn.RMSNorm(16)
        self.gelu, self.same, self.aside = nn.GELU(), nn.Identity(), nn.Identity()
        self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)
        self.w = nn.Parameter(torch.randn(16, 16) / 4)
        self.to(DEVICE)

    def forward(self, x):
        return self.function(self, x)


def applied(model, **policy):
    return rmm_fx.apply(fx.symbolic_trace(model), Policy(**{"ratio": 2, **policy}))


def through_modules(m, x):
    h = m.same(m.gelu(x))
    m.aside(h)
    return m.a(h)


def stretch_in_place(module, args):
    args[0].mul_(2)


HOOKS = {
    "forward": ("same", "register_forward_hook", lambda module, args, out: 2 * out + 1),
    "pre": ("same", "register_forward_pre_hook", lambda module, args: 2 * args[0] + 1),
    "producer": ("gelu", "register_forward_hook", lambda module, args, out: 2 * out + 1),
    "before the producer": ("gelu", "register_forward_pre_hook", lambda module, args: -args[0]),
    "backward": ("same", "register_full_backward_hook", lambda module, into, out: (2 * into[0],)),
    "in place, off the path": ("aside", "register_forward_pre_hook", stretch_in_place),
}


@pytest.mark.parametrize("case", HOOKS)
@pytest.mark.parametrize("late", [False, True])
def test_a_hook_before_a_layer_does_not_bias_it(case, late):
    name, register, hook = HOOKS[case]
    model = Net(through_modules)
    rewritten = applied(model) if late else None
    for module in filter(None, (model, rewritten)):
        getattr(module.get_submodule(name), register)(hook)
    assert_sketches(model, rewritten or applied(model), randn(256, 16), {"a.weight"}, draws=40)


def test_a_replaced_forward_is_not_looked_through():
    model = Net(through_modules)
    model.same.forward = torch.cos
    assert_sketches(model, applied(model), randn(256, 16), {"a.weight"}, draws=40)


@pytest.mark.parametrize("duplicate", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_hook_added_to_a_rewritten_layer_runs_until_it_is_removed(duplicate):
    model, x = mlp(), randn(128, 16)
    rewritten = duplicate(applied(model))
    model.load_state_dict(rewritten.state_dict(keep_vars=True), assign=True)
    handles = [
        module.get_submodule("4").register_forward_hook(lambda module, args, out: out.sin())
        for module in (model, rewritten)
    ]
    with torch.no_grad():
        assert close(rewritten(x), model(x))
    with pytest.warns(RMMWarning, match="stay exact: they have hooks"):
        assert noisy_names(model, rewritten, x) == {"1.weight"}
    for handle in handles:
        handle.remove()
    assert noisy_names(model, rewritten, x) == {"1.weight", "4.weight"}


def test_a_hook_on_every_module_runs_and_leaves_gradients_exact():
    def hook(module, args, out):
        return 2 * out + 1 if isinstance(module, nn.GELU | nn.Linear) else None

    model = mlp()
    rewritten = applied(model)
    with (
        every_module.register_module_forward_hook(hook),
        pytest.warns(RMMWarning, match="a hook on every module"),
    ):
        assert not noisy_names(model, rewritten, randn(128, 16))


class Recorder:
    def __init__(self):
        self.seen = []

    def record(self, module, args, kwargs, out):
        self.seen.append(out)


@pytest.mark.parametrize("export", [False, True])
def test_hooks_on_the_traced_module_and_inside_it_still_report_to_their_owner(export):
    model, x, recorder = mlp(), randn(128, 16), Recorder()
    traced = torch.export.export(model, (x,)).module() if export else fx.symbolic_trace(model)
    hooked = [traced] if export else [traced.get_submodule("2"), traced]
    for module in hooked:
        module.register_forward_hook(recorder.record, with_kwargs=True)
    out = rmm_fx.apply(traced)(x)
    assert len(recorder.seen) == len(hooked)
    assert recorder.seen[-1] is out


def test_the_only_layer_having_a_hook_is_the_reason_given():
    model = Net(through_modules)
    model.a.register_forward_hook(lambda *_: None)
    with pytest.warns(RMMWarning, match=r"stay exact: a \(they have hooks"):
        applied(model)


def assert_same_gradients(model, run, x, loss=lambda out: out.abs().square().sum()):
    found, exact = (
        torch.autograd.grad(loss(f(x)), [*model.parameters(), x][: None if x.requires_grad else -1])
        for f in (run, model)
    )
    torch.testing.assert_close(found, exact)


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("late", [False, True])
def test_complex_layers_are_exact_with_a_reason(late):
    model = nn.Sequential(nn.Linear(16, 16)).to(DEVICE)
    x = randn(128, 16, dtype=torch.cfloat, requires_grad=True)

    early = applied(model)
    model.to(x.dtype)
    with pytest.warns(RMMWarning, match="complex layers are not sketched"):
        assert_same_gradients(model, early if late else applied(model), x)
    assert_same_gradients(model, applied(model, ratio=1), x)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_fp64_is_rebuilt_in_fp64(norm):
    model = nn.Sequential(norm(16), nn.Linear(16, 16)).to(DEVICE, torch.float64)
    x = randn(128, 16, dtype=torch.float64)
    for scaled in (x + 1e8, 1e-5 * x):
        found, exact = (gradients(model, f, scaled) for f in (applied(model, ratio=1), model))
        torch.testing.assert_close(found, exact, rtol=1e-11, atol=1e-11)


def two_heads(m, x):
    h = m.norm(x.detach())
    return m.a(h), m.b(h)


@pytest.mark.parametrize("policy", [{}, {"sketch": "countsketch"}, {"ratio": 1}])
@pytest.mark.parametrize("export", [False, True])
def test_backward_through_one_head_leaves_the_other(policy, export):
    model, x = Net(lambda m, x: (m.a(x), m.b(x))), randn(256, 16)
    traced = torch.export.export(model, (x,)) if export else fx.symbolic_trace(model)
    first, second = rmm_fx.apply(traced, Policy(**policy))(x)
    first.sum().backward()
    assert model.b.weight.grad is None
    assert model.b.bias.grad is None
    before = model.a.weight.grad.clone()
    second.sum().backward()
    assert torch.equal(model.a.weight.grad, before)
    torch.testing.assert_close(model.b.bias.grad, torch.full_like(model.b.bias, 256))
    assert model.b.weight.grad.any()


@pytest.mark.parametrize("sketch", ["auto", "countsketch"])
def test_two_heads_are_unbiased_and_save_what_joined_layers_do(sketch):
    model, x = Net(two_heads), randn(256, 16)
    apart = applied(model, sketch=sketch)
    assert_sketches(
        model,
        lambda x: x + torch.sub(*apart(x)),
        x,
        {"a.weight", "b.weight"},
        reference=lambda x: x + torch.sub(*model(x)),
    )
    model.function = lambda m, x: torch.sub(*two_heads(m, x))
    joined = applied(model, sketch=sketch)
    assert saved_bytes(model, lambda: apart(x)) == saved_bytes(model, lambda: joined(x))


def test_a_detached_or_frozen_sibling_gets_no_gradient():
    model, x = Net(lambda m, x: m.a(x) * m.b(x).detach()), randn(256, 16)
    assert gradients(model, applied(model), x).keys() == gradients(model, model, x).keys()
    model.function = lambda m, x: (m.a(x), m.b(x))
    model.b.requires_grad_(False)
    assert [out.requires_grad for out in applied(model)(x)] == [True, False]


KEYWORDS = {
    "modules": (lambda m, x: m.a(input=m.same(input=m.gelu(input=x))), "a.weight"),
    "norm": (lambda m, x: m.a(m.norm(input=x)), "a.weight"),
    "rms": (lambda m, x: m.a(m.rms(x=x)), "a.weight"),
    "mul": (lambda m, x: m.a(torch.mul(other=x.sin(), input=x)), "a.weight"),
    "reshape": (lambda m, x: m.a(torch.reshape(shape=x.shape, input=m.gelu(x))), "a.weight"),
    "layer_norm": (
        lambda m, x: m.a(torch.layer_norm(weight=m.norm.weight, input=x, normalized_shape=[16])),
        "a.weight",
    ),
    "linear": (lambda m, x: functional.linear(weight=m.w, input=m.gelu(x)), "w"),
    "matmul": (lambda m, x: torch.matmul(other=torch.t(input=m.w), input=m.gelu(x)), "w"),
    "transpose": (lambda m, x: m.gelu(x).mm(mat2=m.w.transpose(dim0=0, dim1=1)), "w"),
    "addmm": (lambda m, x: torch.addmm(m.a.bias, mat2=m.w, mat1=m.gelu(x)), "w"),
}


@pytest.mark.filterwarnings("ignore:.*some layers stay exact")
@pytest.mark.parametrize("case", KEYWORDS)
def test_keyword_arguments_are_read(case):
    function, weight = KEYWORDS[case]
    model, x = Net(function), randn(256, 16, requires_grad=True)
    rewritten = applied(model)
    assert_sketches(model, rewritten, x, {weight}, draws=40)
    assert saved_bytes(model, lambda: rewritten(x)) < saved_bytes(model, lambda: model(x))


def test_a_scaled_addmm_is_not_taken_for_a_plain_one():
    model = Net(lambda m, x: m.a(torch.addmm(m.norm.bias, x, m.w, alpha=2)))
    assert noisy_names(model, applied(model), randn(256, 16)) == {"a.weight"}


def test_jagged_and_sparse_inputs_are_exact_with_a_reason():
    model = nn.Sequential(nn.Linear(16, 16)).to(DEVICE)
    rewritten = applied(model)
    jagged = torch.nested.nested_tensor([randn(100, 16), randn(70, 16)], layout=torch.jagged)
    with pytest.warns(RMMWarning, match="jagged or sparse"):
        assert_same_gradients(model, rewritten, jagged, lambda out: out.values().square().sum())
    with pytest.warns(RMMWarning, match="jagged or sparse"):
        assert_same_gradients(model, rewritten, randn(128, 16).relu().to_sparse())


def loss_of(module):
    return lambda weights, x: torch.func.functional_call(module, weights, (x,)).square().sum()


def dual(module, weights, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda module, weights, x: torch.func.grad(loss_of(module))(weights, x),
        lambda m, weights, x: torch.vmap(torch.func.grad(loss_of(m)), (None, 0))(weights, x),
        lambda module, weights, x: torch.func.jvp(module, (x,), (x,)),
        dual,
    ],
    ids=["grad", "vmap", "jvp", "dual"],
)
def test_function_transforms_are_exact_with_a_reason(transform):
    model, x = mlp(), randn(2, 128, 16)
    weights = dict(model.named_parameters())
    with pytest.warns(RMMWarning, match="under torch.func"):
        found = transform(applied(model), weights, x)
    torch.testing.assert_close(found, transform(model, weights, x))


@pytest.mark.parametrize("ratio", [1, 2])
def test_branches_and_hooks_compile_in_one_graph(ratio):
    model = Net(lambda m, x: (m.a(h := m.same(m.gelu(x))), m.b(h) * (h @ m.w)))
    twin, rewritten = copy.deepcopy(model), applied(model, ratio=ratio)
    for module in (twin, rewritten):
        module.same.register_forward_hook(lambda module, args, out: 2 * out + 1)
    twin.register_forward_hook(lambda module, args, out: torch.add(*out))
    compiled = torch.compile(
        lambda x: torch.add(*rewritten(x)), backend="aot_eager", fullgraph=True
    )
    expected = {"a.weight", "b.weight", "w"} if ratio > 1 else set()
    assert_sketches(model, compiled, randn(256, 16), expected, draws=40, reference=twin)
