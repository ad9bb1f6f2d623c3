"""Every snippet of the README and the docs, the example, and the command."""

import importlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from argparse import ArgumentParser

import accelerate
import pytest
import tokenizers
import transformers

import rmm_fx
from benchmarks import architectures
from rmm_fx import cli, demo
from rmm_fx.backend import options
from rmm_fx.sketches import table
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMOL, MINI = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def _offline_and_quick(tmp_path, monkeypatch):
    """A folder with a hub model's name takes its place, and no code is generated."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setitem(options.COMPILERS, "inductor", options.COMPILERS["aot_eager"])
    monkeypatch.setattr(table, "PROJECTIONS", dict(table.PROJECTIONS))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"?": 0, "#": 1, "text": 2, "the": 3}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for name, kind in [(SMOL, "llama"), (MINI, "bert")]:
        architectures.build(kind)[0].save_pretrained(name)
        special = {"pad_token": "?", **({"mask_token": "#"} if kind == "bert" else {})}
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, model_max_length=512, **special
        ).save_pretrained(name)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name
)
def test_python_snippets_run(page, tmp_path):
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page, "python")), encoding="utf-8")
    assert runpy.run_path(str(script))


def test_toml_snippets_load(tmp_path):
    for snippet in [snippet for page in PAGES for snippet in snippets(page, "toml")]:
        (tmp_path / "snippet.toml").write_text(snippet)
        assert rmm_fx.Policy.load(tmp_path / "snippet.toml") != rmm_fx.Policy()


def test_shell_snippets_parse(monkeypatch):
    """They install torch or run for an hour, so this stops once their arguments are accepted."""
    parse = ArgumentParser.parse_args
    for snippet in [snippet for page in PAGES for snippet in snippets(page, "sh")]:
        subprocess.run(["bash", "-n"], input=snippet, text=True, check=True)
        for module, arguments in re.findall(
            r"python -m (benchmarks\.\w+)(.*)", snippet.replace("\\\n", " ")
        ):
            monkeypatch.setattr(
                ArgumentParser,
                "parse_args",
                lambda self, given=arguments: sys.exit(parse(self, shlex.split(given)) and 0),
            )
            with pytest.raises(SystemExit) as stopped:
                importlib.import_module(module).main()
            assert stopped.value.code == 0, snippet


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_example_trains_on_varying_lengths_and_saves(tmp_path, monkeypatch, capsys):
    (tmp_path / "data").mkdir()
    rows = [
        {
            "sentence1": "the text " * (3 + n // 2 + 9 * (n == 0)),
            "sentence2": "text",
            "label": n % 2,
        }
        for n in range(64)
    ]
    for split in ("train", "validation"):
        (tmp_path / "data" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--data", "data", "--steps", "2"])
    runpy.run_path(str(ROOT / "examples" / "finetune.py"))
    assert "eval_accuracy" in capsys.readouterr().out
    assert (tmp_path / "mrpc-model" / "model.safetensors").exists()


@pytest.mark.parametrize(
    "model", [[], ["--model", SMOL], pytest.param(["--model", MINI], marks=pytest.mark.slow)]
)
def test_the_demo_compares_both_backends(model, monkeypatch, capsys):
    train = demo._train
    monkeypatch.setattr(
        demo,
        "_train",
        lambda task, batches, backend, options: train(
            task, batches, backend.replace("inductor", "aot_eager"), options
        ),
    )
    cli.main(["demo", "--steps", "2", *model])
    output = capsys.readouterr().out
    assert "importance" in output
    assert float(re.search(r"rmm saves (\S+)x", output)[1]) < 1
    assert len(re.findall(r"^(inductor|rmm) +\S+ MiB +\d+ ms +\d", output, re.M)) == 2


@pytest.mark.parametrize(
    ("arguments", "cxx", "message"),
    [
        (["--policy", "absent.toml"], "sh", "absent.toml"),
        ([], "absent++", "C++ compiler"),
        (["--steps", "1"], "sh", "2 or more"),
    ],
)
def test_the_command_names_what_is_wrong(arguments, cxx, message, monkeypatch, capsys):
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(SystemExit):
        cli.main(["demo", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("./absent", "no such folder"),
        ("runs/first/absent", "no such folder"),
        ("runs/absent", "no such folder, and the Hugging Face Hub gave no model"),
        ("runs", "has no config.json"),
        ("runs/weights.bin", "give the model's folder"),
    ],
)
def test_a_wrong_model_folder_takes_one_line(model, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "weights.bin").touch()
    with pytest.raises(SystemExit, match="1"):
        cli.main(["demo", "--model", model])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"rmm-fx: --model {model}: ")
    assert message in line


@pytest.mark.parametrize("module", ["torch", "torch._dynamo"])
def test_ctrl_c_takes_one_line(module):
    """It comes as `module` is imported: before the command starts, or once the demo runs."""
    script = f"""
import signal, sys, rmm_fx_command
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, arguments):
    if event == "import" and arguments[0].startswith("{module}"):
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
rmm_fx_command.main()
"""
    command = [sys.executable, "-c", script, "demo"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "rmm-fx: interrupted\n")
