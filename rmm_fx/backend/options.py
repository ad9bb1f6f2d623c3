"""Sort the `options` of `torch.compile` into a policy, a compiler and Inductor's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rmm_fx import _torch
from rmm_fx.policy import POLICY_KEYS, Policy, as_policy, check_choice, check_keys

COMPILERS = {"inductor": _torch.compile_with_inductor, "aot_eager": _torch.compile_without_codegen}
_OWN_KEYS = (*POLICY_KEYS, "policy", "mode", "compiler")


@dataclass(frozen=True)
class Options:
    policy: Policy
    compiler: str
    inductor: dict[str, Any]

    def as_keywords(self) -> dict[str, Any]:
        """Arguments for the backend that mean the same, and are equal wherever that is so."""
        return {"options": {"policy": self.policy, "compiler": self.compiler, **self.inductor}}


def parse_options(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    given = {str(key).replace("-", "_"): value for key, value in (options or {}).items()}
    check_keys(given, _OWN_KEYS, also=_torch.inductor_option_names())
    if "custom_partitioner_fn" in given:
        raise ValueError("custom_partitioner_fn cannot be set: the rmm backend is a partitioner")

    base = as_policy(given.pop("policy", None))
    policy = base.under({key: given.pop(key) for key in POLICY_KEYS if key in given})

    compiler = check_choice("compiler", given.pop("compiler", "inductor"), list(COMPILERS))
    mode = check_choice("mode", given.pop("mode", mode) or "default", _torch.inductor_modes())
    try:
        return Options(policy, compiler, _torch.inductor_config(mode, given))
    except RuntimeError as error:
        raise ValueError(f"wrong Inductor option: {error}") from None
