"""Which of a graph's inputs are weights, and which are data."""

import torch

import rmm_fx
from tests.support.interfaces import rmm
from tests.support.models import DEVICE, Custom, randn
from tests.support.statistics import noisy_names

LAYER = {"layer.weight"}


def test_an_effect_token_does_not_shift_the_inputs():
    model = Custom(lambda m, x: m.layer(x.sin()) @ torch.linalg.cholesky(m.covariance))
    model.register_buffer("covariance", 2 * torch.eye(16, device=DEVICE))
    assert noisy_names(model, rmm(model), randn(256, 16)) == LAYER


def test_a_weight_made_of_several_tensors_does_not_shift_the_inputs():
    from torch.testing._internal.two_tensor import TwoTensor

    model = Custom(lambda m, x: m.layer(x * m.first.a[0]).sin() @ m.w)
    model.first = torch.nn.Parameter(TwoTensor(randn(2, 16), randn(2, 16)), requires_grad=False)
    compiled = rmm(model, layers={"layer": {"sketch": "exact"}})
    assert noisy_names(model, compiled, randn(256, 16)) == {"w"}


def test_a_batch_at_a_static_address_is_data():
    model, x = Custom(lambda m, x: m.layer(x)), randn(256, 16)
    torch._dynamo.mark_static_address(x)
    compiled = rmm(model)
    assert noisy_names(model, lambda y: compiled(x) + y, x, lambda y: model(x) + y) == LAYER


def test_a_buffer_as_the_models_input_is_data():
    model = Custom(lambda m, x: m.layer(m.data) + x)
    model.register_buffer("data", randn(256, 16))
    assert noisy_names(model, rmm(model), randn(256, 16)) == LAYER


def test_noise_made_in_the_graph_is_data():
    model = Custom(lambda m, x: m.layer(torch.randn(256, 16, device=x.device)) + x)
    assert rmm_fx.explain(model, randn(256, 16)).layers[0].sketched
