from tests.trainer_logs.reading import read


def test_torchtitan_ends_when_it_says_so():
    progress = read(
        "root - INFO - Training starts at step 1, with total steps 25 (warmup 2)",
        "root - INFO - step: 10  loss:  7.1000  memory:  1.39GiB(1.46%)  wps: 9,001  mfu: 1%",
        "root - INFO - step: 20  loss: -1.0000  memory:  1.39GiB(1.46%)  wps: 9,002  mfu: 1%",
        "root - INFO - Training completed",
    ).progress
    assert (progress.finished, progress.step, progress.train_loss) == (True, 25, 7.1)


def test_torchtitan_that_ran_out_of_data_has_not_ended_though_it_says_so():
    progress = read(
        "root - INFO - Training starts at step 1, with total steps 100 (warmup 2)",
        "root - INFO - step:  1  loss:  7.1000  memory:  1.39GiB(1.46%)  tps: 9,001  mfu: 1%",
        "root - WARNING - Ran out of data; last step was canceled.",
        "root - INFO - Training completed",
    ).progress
    assert (progress.finished, progress.step) == (False, 1)
