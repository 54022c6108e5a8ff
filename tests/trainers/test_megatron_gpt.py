import math
import shutil

import pytest

from tests.trainers.processes import STEPS, losses, stop_last_rank, torchrun, train


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """A one-rank run's early checkpoint, and the lines that it printed from there on."""
    folder = tmp_path_factory.mktemp("one_rank")
    stop_last_rank("megatron_gpt", folder / "early", "", ranks=1)
    shutil.copytree(folder / "early", folder / "whole")
    return folder / "early", train("megatron_gpt", folder / "whole", launcher=torchrun(1))


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        pytest.param("--pp 2", 2, id="pp2"),
        pytest.param("--tp 2", 2, id="tp2", marks=pytest.mark.slow),
        pytest.param("", 2, id="dp2", marks=pytest.mark.slow),
    ],
)
def test_ranks_stop_on_one_ranks_signal_and_resume_exactly(flags, ranks, tmp_path):
    whole = train("megatron_gpt", tmp_path / "whole", flags, torchrun(ranks))
    stopped = stop_last_rank("megatron_gpt", tmp_path / "cut", flags, ranks)
    resumed = train("megatron_gpt", tmp_path / "cut", flags, torchrun(ranks))

    assert 5 <= resumed[0]["step"] == stopped[-1]["step"] < STEPS
    assert losses(stopped, resumed) == losses(whole)
    assert whole[1]["train_loss"] == pytest.approx(math.log(256), abs=0.5)
    assert resumed[-1]["val_loss"] < 3.1
    assert resumed[-1]["world_size"] == ranks


@pytest.mark.slow
def test_all_three_parallelisms_continue_a_one_rank_run_with_its_losses(one_rank, tmp_path):
    early, expected = one_rank
    shutil.copytree(early, tmp_path, dirs_exist_ok=True)
    lines = train("megatron_gpt", tmp_path, "--tp 2 --pp 2", torchrun(8))

    assert lines[-1]["world_size"] == 8
    assert losses(lines) == pytest.approx(losses(expected), abs=1e-3)


@pytest.mark.slow
def test_a_checkpoint_holds_every_reported_parameter_with_both_its_moments(one_rank):
    from torch.distributed.checkpoint import FileSystemReader

    early, lines = one_rank
    (checkpoint,) = early.iterdir()
    stored = FileSystemReader(checkpoint).read_metadata().state_dict_metadata.values()
    numbers = sum(entry.size.numel() for entry in stored if hasattr(entry, "size"))
    assert numbers == 3 * lines[-1]["params"]


@pytest.mark.parametrize(
    ("flags", "ranks", "cure"),
    [
        ("--tp 2", 3, "World size 3 is not a multiple of --tp × --pp (2). Use 4."),
        ("--tp 4", 4, "--heads 2 is not a multiple of --tp (4). Use 4."),
        ("--pp 4", 4, "--layers 2 is not a multiple of --pp (4). Use 4."),
        ("--pp 2", 6, "--batch 32 is not a multiple of replicas × --pp (6). Use 36."),
    ],
)
def test_an_impossible_layout_is_refused_with_a_cure(flags, ranks, cure, tmp_path, capfd):
    train("megatron_gpt", tmp_path, flags, env={"WORLD_SIZE": str(ranks)}, code=2)
    assert cure in capfd.readouterr().err
