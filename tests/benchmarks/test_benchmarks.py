"""The speed benchmark's tables and refusals, and the GPU command's logic, on the CPU."""

import sys

import pytest
import torch

from benchmarks import gpu, results, speed, timing


def record(variant, **more):
    figures = {
        "peak_bytes": 2**30,
        "saved_bytes": 100,
        "first_step_seconds": 11,
        "step_seconds": [1],
    }
    return {"run": "now", "workload": "llama", "variant": variant, **figures, **more}


def test_the_table_shows_the_predicted_peak_over_the_measured():
    records = [record("inductor"), record("rmm", peak_bytes=2**29, predicted_peak_bytes=5 * 2**27)]
    header, *rows = speed.table(records)
    inductor, ours = (dict(zip(header, row, strict=True)) for row in rows)
    assert (inductor["predicted peak"], ours["predicted peak"]) == ("", "1.25")
    assert ours["less by"] == "2.00x"
    assert "launches" not in header


def test_a_record_without_inductors_keeps_its_own_figures():
    assert speed.table([record("rmm")]) == [
        ["workload", "variant", "step, ms", "peak"],
        ["llama", "rmm", "1000.0", "1.00 GiB"],
    ]


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [(speed, ["llama", "--device", "simulated"], "CUDA build of torch"), (gpu, [], "no GPU")],
)
def test_a_command_says_what_it_lacks(command, arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
    with pytest.raises(SystemExit):
        command.main()
    assert message in capsys.readouterr().err


def test_the_gpu_command_keeps_the_waves_that_finish(tmp_path, monkeypatch):
    def measure(jobs, *_):
        return [record(variant, workload=name) for name, variant in jobs if variant != "broken"]

    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    path, waves = tmp_path / "figures.jsonl", [{"llama": ["rmm", "broken"]}, {"vit": []}]
    assert gpu.run_figures(waves, "cpu", path, 1e9) == [("llama", "broken")]
    assert [row["workload"] for row in results.read(path)] == ["llama", "llama", "vit"]
    assert len(gpu.run_figures(waves, "cpu", path, 0)) == 4


def test_jobs_that_run_out_of_time_are_stopped():
    assert timing.measure([("llama", "inductor")], "cpu", 1, 1, seconds=0) == []
    assert not timing.multiprocessing.active_children()


def test_the_gpu_command_counts_outcomes(tmp_path):
    tests = tmp_path / "test_two.py"
    tests.write_text("def test_good():\n    pass\ndef test_bad():\n    assert False\n")
    arguments = [str(tests), "-n", "1"]
    found = gpu.run_tests(arguments, tmp_path / "log", 1e5)
    assert found == {"exit_status": 1, "passed": 1, "failed": 1}
    assert not gpu.succeeded({"gpu_tests": found, "missing_figures": [], "other_tests": found})
    assert gpu.run_tests(arguments, tmp_path / "log", 0) == {"exit_status": None}
