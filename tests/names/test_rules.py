"""A `layers` rule is obeyed however the model is compiled, or the user is told."""

import gc
from unittest import mock

import peft
import pytest
import torch
from functorch.compile import aot_module, nop
from torch import nn
from torch._dynamo.utils import counters

import rmm_fx
from benchmarks import architectures
from rmm_fx import Policy, Reason, RMMWarning
from rmm_fx.backend import state
from tests.support.interfaces import rmm, warnings_over_steps
from tests.support.models import DEVICE, Block, Stack, after_a_break, mlp, randn, weights_of
from tests.support.statistics import noisy_names


def eagerly(model):
    def run(x):
        for block in model.layers:
            x = Block.forward(block, x)
        return x

    return run


def whole(model, options):
    return torch.compile(model, backend="rmm", options=options)


def in_a_function(model, options):
    return whole(lambda x: model(x) * 1, options)


def with_a_break_in_the_loop(model, options):
    model.call = after_a_break
    return whole(model, options)


def block_by_block(model, options):
    for block in model.layers:
        block.compile(backend="rmm", options=options)
    return model


def blocks_in_a_loop_of_the_user(model, options):
    blocks = [whole(block, options) for block in model.layers]
    return lambda x: nn.Sequential(*blocks)(x)


def with_functorch(model, options):
    return aot_module(model, nop, partition_fn=rmm_fx.partitioner(options["policy"]))


@pytest.mark.parametrize("index", [0, 10])
@pytest.mark.parametrize(
    "route",
    [
        whole,
        in_a_function,
        with_a_break_in_the_loop,
        block_by_block,
        blocks_in_a_loop_of_the_user,
        with_functorch,
    ],
)
def test_a_rule_for_one_block_is_obeyed(route, index):
    model = Stack(11)
    policy = Policy(min_rows=8, layers={f"layers.{index}.*": {"sketch": "exact"}})
    run = route(model, {"policy": policy, "compiler": "aot_eager"})
    counters.clear()
    for _ in range(2):
        noisy = noisy_names(model, run, randn(64, 16), reference=eagerly(model))
        assert weights_of(model) - noisy == {
            f"layers.{index}.up.weight",
            f"layers.{index}.down.weight",
        }
    assert counters["stats"]["unique_graphs"] <= 2


def test_a_policy_file_is_read_when_the_model_is_compiled(tmp_path):
    model, x, path = mlp(), randn(128, 16), tmp_path / "rmm.toml"
    runs = []
    for name in "14":
        Policy(layers={name: {"sketch": "exact"}}).save(path)
        runs.append(rmm(model, policy=str(path)))
    assert [noisy_names(model, run, x) for run in runs] == [{"4.weight"}, {"1.weight"}]


def test_layers_that_share_a_weight_follow_their_own_rules():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)).to(DEVICE)
    model[2].weight = model[0].weight
    report = rmm_fx.explain(
        model, randn(128, 16), policy=Policy(ratio=4, layers={"2": {"sketch": "dct"}})
    )
    assert [(layer.name, layer.sketch) for layer in report.layers] == [
        ("0", "countsketch"),
        ("2", "dct"),
    ]


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_rules_see_through_peft(prefix):
    model, batch = architectures.build("llama", DEVICE)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj"]))
    policy = Policy(layers={f"{prefix}model.layers.0.self_attn.q_proj": {"sketch": "exact"}})
    report = rmm_fx.explain(torch.compile(model, backend="rmm"), policy=policy, **batch)
    trainable = {
        layer.name: layer.sketched for layer in report.layers if layer.reason is not Reason.FROZEN
    }
    assert set(trainable) <= dict(model.named_modules()).keys()
    assert list(trainable.values()) == [False, False, True, True]


def test_a_head_stays_exact_unless_a_rule_matches_it():
    model, batch = architectures.build("llama", DEVICE, num_hidden_layers=1)
    heads = [
        rmm_fx.explain(model, policy=Policy(layers=rules), **batch).layers[-1]
        for rules in ({}, {"lm_head": {}})
    ]
    assert [(head.name, head.sketched) for head in heads] == [("lm_head", False), ("lm_head", True)]


@pytest.mark.parametrize("route", [whole, with_a_break_in_the_loop, block_by_block])
def test_a_rule_that_matches_nothing_is_reported_once_with_the_nearest_names(route):
    model = Stack(2)
    rules = {"*.dwn": {"ratio": 2}, "layers.1": {"ratio": 3}, "layers.1.up": {"ratio": 5}}
    unmatched, shadowed = warnings_over_steps(
        model, route(model, {"layers": rules, "compiler": "aot_eager"})
    )
    assert "'*.dwn' matches no" in unmatched
    assert "layers.0.down" in unmatched
    assert "'layers.1.up' has no effect" in shadowed


def test_explain_reports_a_rule_that_matches_nothing():
    with pytest.warns(RMMWarning, match="'q_proj' matches no"):
        rmm_fx.explain(mlp(), randn(128, 16), policy=Policy(layers={"q_proj": {}}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_rows": 500}, "min_rows"),
        ({"layers": {"*": {"sketch": "exact"}}}, "policy says exact"),
    ],
)
def test_a_run_that_sketches_nothing_says_why_once(options, cause):
    model = mlp()
    (message,) = warnings_over_steps(model, rmm(model, dynamic=False, **options))
    assert "no layer is sketched" in message
    assert cause in message


def test_a_model_with_no_linear_layer_says_so():
    model = nn.LayerNorm(16).to(DEVICE)
    (message,) = warnings_over_steps(model, rmm(nn.Sequential(model)))
    assert "no linear layer" in message


def test_a_graph_with_no_linear_layer_is_no_fault_if_another_has_some():
    model = Stack(1)
    assert not warnings_over_steps(model, rmm(lambda x: after_a_break(model, x.sin())))


def test_layers_that_never_reach_the_backend_are_reported_once():
    model = Stack(2)
    model.layers[1].forward = torch.compiler.disable(model.layers[1].forward)
    (message,) = warnings_over_steps(model, rmm(model))
    assert "never reach the backend" in message
    assert "layers.1.up" in message
    assert "layers.0" not in message
    reasons = [layer.reason for layer in rmm_fx.explain(model, randn(128, 16)).layers]
    assert reasons == [None, None, Reason.NOT_REACHED, Reason.NOT_REACHED]


def test_a_torch_nn_class_compiled_in_place_is_sketched_or_says_why_not():
    """Older versions of Dynamo skip such a model whole."""
    model = mlp()
    model.compile(backend="rmm", options={"compiler": "aot_eager"})
    messages = warnings_over_steps(model, model)
    noisy = noisy_names(model, model, randn(128, 16), reference=model.forward)
    assert len(messages) == (0 if noisy else 1)
    assert all("use model = torch.compile(model" in message for message in messages)


def test_weights_that_are_not_parameters_are_reported():
    weight = randn(16, 16, requires_grad=True)
    (message,) = warnings_over_steps(nn.Identity(), rmm(lambda x: x @ weight))
    assert "nn.Parameter" in message


def test_a_rule_for_a_matrix_that_is_no_layer_is_reported():
    model = Stack(1, lambda block, x: block(x + block.table.sum(0)))
    model.layers[0].table = nn.Parameter(randn(4, 16))
    (message,) = warnings_over_steps(model, rmm(model, layers={"*.table": {"ratio": 2}}))
    assert "'*.table' matches no" in message


def test_a_second_model_that_reuses_a_graph_is_judged_by_itself():
    for _ in range(2):
        model = Stack(1)
        (message,) = warnings_over_steps(model, rmm(model, layers={"typo": {}}))
        assert "'typo' matches no" in message


@pytest.mark.parametrize("outer_namesake", [False, True])
def test_a_name_within_a_block_counts_only_if_the_model_has_no_such_name(outer_namesake):
    model = Stack(1)
    if outer_namesake:
        model.up = nn.Linear(16, 16)
    block_by_block(model, {"layers": {"up": {"sketch": "exact"}}, "compiler": "aot_eager"})
    noisy = noisy_names(model, model, randn(128, 16), reference=eagerly(model))
    assert ("layers.0.up.weight" in noisy) == outer_namesake


def test_asking_for_exact_gradients_is_no_cause_for_a_warning():
    model = mlp()
    assert not warnings_over_steps(model, rmm(model, sketch="exact"))


@pytest.mark.parametrize("route", [whole, block_by_block, blocks_in_a_loop_of_the_user])
def test_a_rule_is_obeyed_after_gc_freeze(route):
    model = Stack(2)
    run = route(model, {"layers": {"layers.1": {"sketch": "exact"}}, "compiler": "aot_eager"})
    gc.freeze()
    try:
        noisy = noisy_names(model, run, randn(128, 16), reference=eagerly(model))
    finally:
        gc.unfreeze()
    assert noisy == {"layers.0.up.weight", "layers.0.down.weight"}


@pytest.mark.parametrize(("rules", "walks"), [({}, 0), ({"layers.1": {"ratio": 2}}, 1)])
def test_the_heap_is_walked_once_and_only_for_rules(rules, walks, monkeypatch):
    counted = mock.Mock(wraps=state.every_module)
    monkeypatch.setattr(state, "every_module", counted)
    model = Stack(4)
    warnings_over_steps(model, block_by_block(model, {"layers": rules, "compiler": "aot_eager"}))
    assert counted.call_count == walks


def test_with_rules_a_weight_that_no_module_holds_is_an_error():
    weight = nn.Parameter(randn(16, 16))
    with pytest.raises(Exception, match=r"16 x 16 weight, because no nn\.Module holds it"):
        rmm(lambda x: x @ weight, layers={"up": {"ratio": 2}})(randn(128, 16))


def test_a_model_whose_wrapper_is_gone_before_backward_is_still_judged():
    model = mlp()
    loss = rmm(model, layers={"typo": {}})(randn(128, 16)).sum()
    gc.collect()
    with pytest.warns(RMMWarning, match="'typo' matches no .* nearest names are [14]"):
        loss.backward()
