"""A hit in the compile cache still warns, whatever has become of the stored report."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from rmm_fx import _torch
from rmm_fx.backend import partitioner, reports
from tests.support.interfaces import rmm, warnings_over_steps
from tests.support.models import DEVICE


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(_torch, "cache_directory", lambda: tmp_path)
    return tmp_path / "rmm_fx"


def compile_and_check():
    torch.compiler.reset()
    counters.clear()
    model = nn.Sequential(nn.Linear(16, 16, bias=False)).to(DEVICE)
    compiled = rmm(model, compiler="inductor", min_rows=500)
    (message,) = warnings_over_steps(model, compiled, lengths=[128])
    assert "min_rows" in message


def replace_by_a_file(folder):
    shutil.rmtree(folder)
    folder.touch()


def rewriting(change):
    return lambda folder: [path.write_bytes(change(path.read_bytes())) for path in folder.iterdir()]


DAMAGE = {
    "none": lambda _: None,
    "deleted": shutil.rmtree,
    "truncated": rewriting(lambda data: data[:40]),
    "not text": rewriting(lambda _: b"\xff\x00\x81"),
    "other data": rewriting(lambda _: b"[1]"),
    "cannot be written": replace_by_a_file,
}


@pytest.mark.xdist_group("reports")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_cache_hit_warns(folder, damage):
    compile_and_check()
    DAMAGE[damage](folder)
    compile_and_check()
    assert counters["aot_autograd"]["autograd_cache_hit"]


@pytest.mark.xdist_group("reports")
def test_a_report_has_the_mode_of_any_new_file_and_reads_back(folder):
    before = os.umask(0o022)
    try:
        compile_and_check()
    finally:
        os.umask(before)
    (path,) = folder.iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert reports.load(path.stem).report.layers[0].rows == 128


def test_every_source_file_is_in_the_cache_key():
    package = Path(partitioner.__file__).parents[1]
    walk = os.walk(package, followlinks=True)
    files = {Path(folder, name).resolve() for folder, _, names in walk for name in names}
    hashed = {path.resolve() for path in partitioner.source_files()}
    assert {path for path in files if path.suffix == ".py"} <= hashed
