"""The `rmm-fx` command."""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Sequence

from rmm_fx.demo import run_demo
from rmm_fx.policy import as_policy


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="rmm-fx")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="train a model with Inductor and with rmm, and compare")
    demo.add_argument(
        "--model", metavar="NAME", help="a Hugging Face language model, or its folder"
    )
    demo.add_argument("--steps", type=int, help="training steps for each backend")
    demo.add_argument("--policy", metavar="FILE", help="a policy file, in TOML or JSON")
    arguments = parser.parse_args(argv)

    if arguments.steps is not None and arguments.steps < 2:
        demo.error("--steps must be 2 or more: the first step compiles, and is not timed")
    compiler = os.environ.get("CXX", "cl" if os.name == "nt" else "g++")
    if not shutil.which(compiler):
        parser.exit(
            1,
            f"rmm-fx: Inductor needs a C++ compiler, and {compiler} was not found. Install "
            "one, or set CXX.\n",
        )
    try:
        run_demo(arguments.model, arguments.steps, as_policy(arguments.policy))
    except (ValueError, OSError) as error:
        parser.exit(1, f"rmm-fx: {' '.join(str(error).split())}\n")
