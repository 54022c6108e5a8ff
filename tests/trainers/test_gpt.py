import math
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.trainers.processes import (
    STEPS,
    accelerate_launch,
    losses,
    started,
    stop_last_rank,
    torchrun,
    train,
)


@pytest.fixture(scope="module")
def finished_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("undisturbed")


@pytest.fixture(scope="module")
def undisturbed(finished_folder):
    return train("gpt", finished_folder)


def terminate_until_gone(process):
    with suppress(psutil.NoSuchProcess):
        while process.is_running():
            process.terminate()
            time.sleep(0.01)


def test_a_run_reports_its_start_every_step_and_its_results(undisturbed):
    start, first, *_, last = undisturbed
    assert start == {"step": 0, "total_steps": STEPS}
    assert [line["step"] for line in undisturbed] == list(range(STEPS + 1))
    assert first["train_loss"] == pytest.approx(math.log(256), abs=0.5)
    assert last["val_loss"] < 3.1
    assert (last["params"], last["non_embedding_params"]) == (10_944, 6_592)
    assert (last["tokens"], last["world_size"]) == (51_200, 1)
    assert last["tokens_per_second"] > 0
    assert last["peak_memory_mb"] > 100


def test_a_finished_run_reprints_its_final_line(undisturbed, finished_folder):
    assert train("gpt", finished_folder) == undisturbed[-1:]


def test_a_run_stopped_by_repeated_sigterms_resumes_exactly(undisturbed, tmp_path):
    with started("gpt", tmp_path) as trainer:
        trainer.read_until(step=5)
        trainer.process.terminate()
        with ThreadPoolExecutor() as pool:
            pool.submit(terminate_until_gone, trainer.process)
            stopped = trainer.finish()
    resumed = train("gpt", tmp_path)

    assert 5 <= stopped[-1]["step"] < STEPS
    assert resumed[0] == stopped[-1]
    assert losses(stopped, resumed) == losses(undisturbed)


def test_a_killed_run_resumes_exactly_past_a_half_written_checkpoint(undisturbed, tmp_path):
    with started("gpt", tmp_path, "--save-every 4") as trainer:
        trainer.read_until(step=10)
        trainer.process.kill()
        killed = trainer.finish(code=-signal.SIGKILL)
    (tmp_path / "partial").mkdir(exist_ok=True)
    (tmp_path / "partial" / "model.safetensors").write_bytes(b"cut sho")
    resumed = train("gpt", tmp_path)

    assert resumed[0]["step"] in range(8, STEPS, 4)
    assert losses(killed, resumed) == losses(undisturbed)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000000100"]


def test_sigterm_during_start_up_is_a_clean_stop(tmp_path):
    with started("gpt", tmp_path) as trainer:
        while not any("libtorch" in region.path for region in trainer.process.memory_maps()):
            time.sleep(0.01)
        trainer.process.terminate()
        assert trainer.finish()[-1] == {"step": 0, "total_steps": STEPS}


def test_two_ranks_give_the_losses_of_one(undisturbed, tmp_path):
    lines = train("gpt", tmp_path, launcher=torchrun(2))
    assert lines[-1]["world_size"] == 2
    assert losses(lines) == pytest.approx(losses(undisturbed), abs=1e-3)


def test_an_abort_in_the_interpreters_teardown_cannot_fail_a_finished_run(
    undisturbed, finished_folder, tmp_path
):
    # Gloo does this to about one rank in a hundred on a busy machine.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nclass Fuse:\n    __del__ = os.abort\nfuse = Fuse()\n"
    )
    assert train("gpt", finished_folder, env={"PYTHONPATH": str(tmp_path)}) == undisturbed[-1:]


@pytest.mark.slow
def test_accelerate_launch_forms_one_group(undisturbed, tmp_path):
    on_cpu = {"ACCELERATE_USE_CPU": "true"}
    lines = train("gpt", tmp_path, launcher=accelerate_launch(2), env=on_cpu)
    assert lines[-1]["world_size"] == 2
    assert losses(lines) == pytest.approx(losses(undisturbed), abs=1e-3)


@pytest.mark.slow
def test_four_ranks_stop_on_one_ranks_signal_and_resume_exactly(tmp_path):
    # With two ranks, the order in which gradients are added could not matter.
    whole = train("gpt", tmp_path / "whole", launcher=torchrun(4))
    stopped = stop_last_rank("gpt", tmp_path / "cut", "", ranks=4)
    resumed = train("gpt", tmp_path / "cut", launcher=torchrun(4))

    assert 5 <= resumed[0]["step"] == stopped[-1]["step"] < STEPS
    assert losses(stopped, resumed) == losses(whole)


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_ranks(undisturbed, tmp_path):
    stopped = stop_last_rank("gpt", tmp_path, "", ranks=2)
    resumed = train("gpt", tmp_path)
    assert losses(stopped, resumed) == pytest.approx(losses(undisturbed), abs=1e-3)


@pytest.mark.slow
def test_a_folder_of_another_recipe_is_refused(undisturbed, finished_folder, tmp_path, capfd):
    shutil.copytree(finished_folder, tmp_path, dirs_exist_ok=True)
    assert train("gpt", tmp_path, "--seed 7", code=2) == []
    assert "holds a run with --seed 0" in capfd.readouterr().err


@pytest.mark.slow
def test_a_diverged_run_fails_without_saving(tmp_path, capfd):
    lines = train("gpt", tmp_path, "--lr 1e30", code=1)
    assert math.isnan(lines[-1]["train_loss"])
    assert "The loss is nan" in capfd.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_width_that_the_heads_do_not_divide_is_refused_with_one_that_works(tmp_path, capfd):
    train("gpt", tmp_path, "--heads 3", code=2)
    assert "--width 16 is not a multiple of --heads (3). Use 18." in capfd.readouterr().err
