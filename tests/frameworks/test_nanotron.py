from tests.trainer_logs.reading import read


def test_nanotrons_last_checkpoint_names_a_last_step_that_it_did_not_log():
    saved = "[WARNING|DP=0]: Saving checkpoint at checkpoints/100"
    progress = read(
        "[INFO|DP=0]: Total number of parameters: 1.71B (3264.19MiB)",
        "[INFO|DP=0]: iteration: 91 / 100 | tokens_per_sec: 1.2M | lm_loss: 2.5 | eta: 0:00:09",
        saved,
    ).progress
    assert (progress.step, progress.total_steps, progress.train_loss) == (100, 100, 2.5)
    assert progress.metrics == {"params": 1.71e9, "tokens_per_second": 1.2e6}
    assert read(saved).progress.step is None
