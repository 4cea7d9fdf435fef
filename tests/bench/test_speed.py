"""`bench speed` runs every case, and its figures add up. Nothing here asserts a time."""

import json
import subprocess
import sys

import pytest
import torch

from acclimate.bench.speed import CASES, floors
from acclimate.bench.speed.floors import Floor
from acclimate.bench.speed.timer import Timer
from acclimate.errors import AcclimateError


@pytest.fixture
def timer(tmp_path):
    return Timer(tmp_path, torch.device("cpu"), scale=1, seed=0)


def test_a_row_has_its_ratio_and_its_growth_over_a_tenth_of_the_input(timer):
    timer.note("predict", "Python", 10, 2.0, "inference", 4.0)
    timer.note("predict", "command", 10, 5.0)
    timer.note("predict", "Python", 100, 18.0, "inference", 40.0)
    assert [(row.get("ratio"), row.get("growth")) for row in timer.results] == [
        (0.5, None),
        (None, None),
        (0.45, 9),
    ]


def test_a_process_has_its_own_peak_and_a_failed_one_gives_no_figure(timer):
    small, large = (timer.spawn("-c", f"b'x' * {size}")[1] for size in (0, 10**8))
    assert small < 50 < 100 < large < 150
    with pytest.raises(AcclimateError, match="failed: no good"):
        timer.spawn("-c", "raise SystemExit('no good')")


def test_an_unknown_case_is_refused(cli):
    assert "Choose from script" in cli("bench", "speed", "--case", "all", status=2).stderr


@pytest.mark.parametrize("words", [["--help"], ["info", "model"]])
def test_help_and_info_import_no_heavy_library(cli, timm_folder, words):
    cli("init", timm_folder, "model")
    command = [sys.executable, "-X", "importtime", "-m", "acclimate", *words]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported and not imported & {"torch", "numpy", "PIL", "matplotlib", "huggingface_hub"}


@pytest.mark.slow
def test_predict_gives_the_labels_of_the_usual_script(cli, timm_folder, photos):
    options = "--model", timm_folder, "--images", photos, "--scale", 0.01, "--json"
    ordinary, large = json.loads(cli("bench", "speed", "--case", "script", *options).stdout)["results"]
    assert (ordinary["count"], large["count"], ordinary["agreement"]) == (12, 2, 1)
    assert ordinary["accuracy"] == ordinary["script_accuracy"] is not None


@pytest.mark.slow
def test_a_server_is_sent_every_file(timer, timm_folder, photos):
    timer.http(timm_folder, sorted(photos.rglob("*.png")), Floor("inference", 0.5))
    assert [(row["count"], row["floor_seconds"]) for row in timer.results] == [(12, 6)]


@pytest.mark.slow
@pytest.mark.parametrize("case", [name for name in CASES if name != "script"])
def test_every_case_runs_through_python_and_the_command_line(cli, monkeypatch, tmp_path, case):
    def spawn(self, *arguments):
        """In this process, which saves minutes of imports."""
        if arguments[0] == "-m":
            cli(*arguments[2:])
        return 1.0, 1.0

    monkeypatch.setattr(Timer, "spawn", spawn)
    monkeypatch.setattr(Timer, "http", lambda *arguments: None)
    monkeypatch.setattr(floors, "_SAMPLE_SECONDS", 0.001)
    monkeypatch.setattr(floors, "BATCH", 2)
    table = cli("bench", "speed", "--case", case, "--scale", 0.001).stdout
    results = json.loads((tmp_path / "acclimate-bench" / "speed.json").read_text())["results"]
    assert {row["interface"] for row in results} == {"Python", "command"}
    assert len(table.splitlines()) == 1 + len(results)
