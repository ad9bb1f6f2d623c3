"""What only a new process can show: imports, the entry point, and the compile cache."""

import json

from tests.support.processes import python

IMPORT = """
import os, sys, torch

def state():
    names = ["_dynamo", "_inductor", "_functorch"] if loaded else []
    configs = [getattr(torch, name).config.get_config_copy() for name in names]
    return repr([configs, dict(os.environ), torch.get_rng_state().tolist()])

loaded = False
before = state()
import rmm_fx
assert state() == before and "torch._dynamo" not in sys.modules

import torch._dynamo, torch._inductor.config, torch._functorch.config
torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2, 2))
model = torch.nn.Linear(4, 4)
loaded = True
with torch.random.fork_rng():
    before = state()
    torch.compile(model, backend="rmm", options={"compiler": "aot_eager"})(torch.ones(99, 4))
print(state() == before)
"""

CACHED = """
import json, sys, warnings, torch
from torch._dynamo.utils import counters

results = []
for options in json.loads(sys.argv[1]):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)), torch.eye(256)
    backend = "inductor" if options is None else "rmm"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = options and {**options, "center": False}
        torch.compile(model, backend=backend, options=options)(x).sum().backward()
    # With X = I, the gradient has a column that is not zero for each row that was drawn.
    rows = int(model[0].weight.grad.any(0).sum())
    told = sum("rmm-fx" in str(item.message) for item in caught)
    results.append([rows, told, counters["aot_autograd"]["autograd_cache_hit"]])
print(json.dumps(results))
"""


def test_importing_and_compiling_change_no_setting():
    assert python("-c", IMPORT).strip() == "True"


def test_a_warm_cache_gives_each_policy_its_own_graph_and_still_warns(tmp_path):
    sampled = {"sketch": "importance"}
    runs = [
        None,
        sampled,
        {**sampled, "ratio": 2},
        {**sampled, "layers": {"0": {"sketch": "exact"}}},
    ]

    def in_a_new_process(runs):
        output = python("-c", CACHED, json.dumps(runs), TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        return json.loads(output)

    assert in_a_new_process(runs) == [[256, 0, 0], [64, 0, 0], [128, 0, 0], [256, 1, 0]]
    assert in_a_new_process(runs[::-1]) == [[256, 1, 1], [128, 0, 1], [64, 0, 1], [256, 0, 1]]
