"""`apply` on traced and exported modules."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn import functional

import rmm_fx
from benchmarks import architectures
from rmm_fx import Policy, RMMWarning, demo
from rmm_fx.diagnostics.memory import saved_bytes
from tests.support.models import DEVICE, mlp, randn, weights_of
from tests.support.statistics import assert_sketches, assert_unbiased, close, noisy_names

SMALL = Policy(min_rows=8)


def symbolic(model, x):
    return fx.symbolic_trace(model)


def exported(model, x):
    return torch.export.export(model, (x,)).module()


both_tracers = pytest.mark.parametrize("trace", [symbolic, exported])


@both_tracers
@pytest.mark.parametrize("sketch", ["auto", "rademacher"])
def test_a_transformer_block_is_unbiased_and_saves_less(trace, sketch):
    model, x = demo.Block(64).to(DEVICE), randn(4, 64, 64, requires_grad=True)
    model.key.bias = None  # its exact gradient is zero, which leaves only rounding
    traced = trace(model, x)
    assert_sketches(model, rmm_fx.apply(traced, Policy(sketch, 2)), x, weights_of(model), draws=40)
    rewritten = rmm_fx.apply(traced, Policy(sketch))
    assert saved_bytes(model, lambda: rewritten(x)) < 0.8 * saved_bytes(model, lambda: model(x))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.a, self.b = nn.RMSNorm(16), nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        self.c, self.d = nn.Linear(16, 16), nn.Linear(16, 16)
        self.w = nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        h = self.norm(x)
        h = functional.silu(self.a(h)) * self.b(h)
        h = functional.relu(self.c(h), inplace=True)
        return self.d(h) @ self.w


@both_tracers
@pytest.mark.parametrize("policy", [SMALL, Policy(ratio=4, min_rows=8, rank=2), Policy(ratio=1)])
def test_gated_in_place_and_bare_weights(trace, policy):
    model, x = Mixed().to(DEVICE), randn(3, 160, 16)
    expected = weights_of(model) | {"w"} if policy.ratio != 1 else set()
    assert_sketches(model, rmm_fx.apply(trace(model, x), policy), x, expected, draws=60)


def test_calls_on_either_side_of_an_in_place_change_are_kept_apart():
    class Changing(Mixed):
        def forward(self, x):
            h = x + 1
            first = self.a(h)
            h.mul_(2)
            return first + self.c(h)

    model, x = Changing().to(DEVICE), randn(100, 16)
    assert close(rmm_fx.apply(fx.symbolic_trace(model), SMALL)(x), model(x))


def test_an_exported_roberta():
    model, batch = architectures.build("roberta", DEVICE)
    model.eval()
    rewritten = rmm_fx.apply(torch.export.export(model, (), batch).module())
    assert saved_bytes(model, lambda: rewritten(**batch)) < 0.8 * saved_bytes(
        model, lambda: model(**batch)
    )
    weight = model.roberta.encoder.layer[0].intermediate.dense.weight

    def gradient(run=rewritten):
        return torch.autograd.grad(run(**batch).loss, weight)[0]

    assert not torch.equal(gradient(), gradient())
    assert_unbiased(gradient, gradient(model), draws=30)


@both_tracers
def test_shares_parameters_keeps_keys_and_leaves_the_original(trace):
    model, x = mlp(), randn(128, 16)
    traced = trace(model, x)
    code = traced.code
    rewritten = rmm_fx.apply(traced, SMALL)
    assert isinstance(rewritten, fx.GraphModule)
    assert list(rewritten.state_dict()) == list(traced.state_dict())
    assert set(map(id, rewritten.parameters())) == set(map(id, model.parameters()))
    assert traced.code == code
    assert rmm_fx.apply(rewritten, SMALL).code == rewritten.code
    with pytest.raises(ValueError, match="already rewritten"):
        rmm_fx.apply(rewritten, Policy(ratio=2))


@both_tracers
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_copies_still_sketch(trace, duplicate):
    model, x = mlp(), randn(128, 16)
    twin = duplicate(rmm_fx.apply(trace(model, x), SMALL))
    assert twin.state_dict().keys() == model.state_dict().keys()
    model.load_state_dict(twin.state_dict(keep_vars=True), assign=True)
    assert noisy_names(model, twin, x) == weights_of(model)


@pytest.mark.parametrize(
    ("trace", "sketch", "backend"),
    [
        (symbolic, "auto", "inductor"),
        (symbolic, "countsketch", "inductor"),
        (exported, "dct", "aot_eager"),
    ],
)
def test_the_result_compiles(trace, sketch, backend):
    model, x = mlp(), randn(128, 16)
    compiled = torch.compile(
        rmm_fx.apply(trace(model, x), Policy(sketch, min_rows=8)), backend=backend, fullgraph=True
    )
    assert_sketches(model, compiled, x, weights_of(model))


def test_an_exported_module_refuses_a_mode_that_it_cannot_switch_to():
    rewritten = rmm_fx.apply(exported(mlp(dropout=0.5), randn(128, 16))).train()
    with pytest.raises(NotImplementedError, match="training mode"):
        rewritten.eval()


def test_rules_and_min_rows_are_obeyed():
    model = mlp()
    rewritten = rmm_fx.apply(fx.symbolic_trace(model), Policy(layers={"1": {"sketch": "exact"}}))
    assert noisy_names(model, rewritten, randn(128, 16)) == {"4.weight"}
    assert not noisy_names(model, rewritten, randn(64, 16))


def test_the_user_is_told_what_was_left_out():
    model = mlp()
    with pytest.warns(RMMWarning, match="'7' matches no"):
        rmm_fx.apply(fx.symbolic_trace(model), Policy(layers={"7": {}}))
    model[1].register_forward_hook(lambda *_: None)
    with pytest.warns(RMMWarning, match="stay exact: 1"):
        rmm_fx.apply(fx.symbolic_trace(model))
    with pytest.raises(ValueError, match=r"symbolic_trace.*torch\.export"):
        rmm_fx.apply(model)
    with pytest.raises(ValueError, match="memory_budget"):
        rmm_fx.apply(fx.symbolic_trace(model), Policy(memory_budget=0.5))


class Overwriting(Mixed):
    def forward(self, x):
        h = functional.gelu(self.a(x))
        h[:50] = 0
        return self.c(h)


class Scaling(Mixed):
    def forward(self, x):
        return self.a(x).sin() @ self.w.T + self.c(self.d(x) * x.size(-1) ** -0.5)


@pytest.mark.filterwarnings("ignore:.*some layers stay exact")
@pytest.mark.parametrize(
    ("kind", "trace", "expected"),
    [
        (Overwriting, exported, {"a.weight", "c.weight"}),
        (Scaling, symbolic, {"a.weight", "c.weight", "d.weight", "w"}),
        (Scaling, exported, {"a.weight", "c.weight", "d.weight", "w"}),
    ],
)
def test_writes_through_views_traced_scalars_and_transposed_weights(kind, trace, expected):
    model, x = kind().to(DEVICE), randn(100, 16)
    rewritten = rmm_fx.apply(trace(model, x), Policy("importance", min_rows=8))
    assert_sketches(model, rewritten, x, expected)


def test_input_gradients_can_be_differentiated_and_weight_gradients_refuse():
    model, x = mlp(), randn(128, 16, requires_grad=True)
    rewritten = rmm_fx.apply(fx.symbolic_trace(model), Policy(ratio=1))

    def second_order(run, of):
        (gradient,) = torch.autograd.grad(run(x).square().sum(), of, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), model[1].weight)[0]

    assert close(second_order(rewritten, x), second_order(model, x))
    with pytest.raises(RuntimeError, match="cannot differentiate a weight gradient"):
        second_order(rewritten, model[1].weight)


def test_one_traced_module_serves_any_number_of_rows():
    model = mlp(nn.Mish)
    rewritten = rmm_fx.apply(fx.symbolic_trace(model))
    for rows in (0, 1, 65, 1009):
        expected = weights_of(model) if rows > 64 else set()
        assert rewritten(randn(rows, 16)).shape == (rows, 16)
        assert not rows or noisy_names(model, rewritten, randn(rows, 16)) == expected
