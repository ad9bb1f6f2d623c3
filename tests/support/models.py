"""Tiny models, and inputs for them."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mlp(activation=nn.GELU, width=16, dropout=0.0):
    return nn.Sequential(
        nn.LayerNorm(width),
        nn.Linear(width, 2 * width),
        activation(),
        nn.Dropout(dropout),
        nn.Linear(2 * width, width),
    ).to(DEVICE)


class Block(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    """`call(block, x)` runs each block."""

    def __init__(self, depth=3, call=lambda block, x: block(x), **block):
        super().__init__()
        self.layers = nn.ModuleList(Block(**block) for _ in range(depth))
        self.call = call
        self.to(DEVICE)

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


class Custom(nn.Module):
    """`function(self, x)`, with a linear layer and some bare weights to hand."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Linear(16, 16)
        self.w, self.experts = (
            nn.Parameter(torch.randn(16, 16) / 4),
            nn.Parameter(torch.randn(3, 16, 16) / 4),
        )
        self.register_buffer("mask", (torch.rand(16, 16) < 0.5).float())
        self.to(DEVICE)

    def forward(self, x):
        return self.function(self, x)


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


def after_a_break(block, x):
    torch._dynamo.graph_break()
    return block(x)


def randn(*shape, **keywords):
    return torch.randn(*shape, device=DEVICE, **keywords)


def weights_of(model):
    return {
        f"{name}.weight".lstrip(".")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    }


def loss_fn(model, batch):
    return model(batch).square().mean()


def rng_state():
    return torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()
