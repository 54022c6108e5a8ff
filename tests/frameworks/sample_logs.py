"""Short logs in the manner of each trainer, by "framework/variant", with what they should give.

The figures are the step, the target, the two losses, and whether training is known to have ended.
The latest training loss is always written as 2.5, so that a test can put a NaN in its place.
"""

FAIRSEQ = "2030-01-01 10:00:00 | INFO | "
OLMO = "2030-01-01 10:00:01.000\tn1:0\tolmo.train:900\tINFO\t"
NEMO = "Training epoch {}, iteration {}/99 | lr: 1e-05 | global_step: {} | reduced_train_loss: {}"

LOGS = {
    "nanogpt/last step between two lines": (
        (25, 25, 2.5, 3.1, True),
        """max_iters = 600000 # a comment
Overriding: max_iters = 25
step 0: train loss 4.2, val loss 3.1
iter 10: loss 3.0, time 41.20ms, mfu -100.00%
iter 20: loss 2.5, time 41.20ms, mfu 2.31%""",
    ),
    "nanogpt/stopped short": (
        (20, 1000, 2.5, None, False),
        "max_iters = 1_000\niter 10: loss 3.0, time 41.20ms\niter 20: loss 2.5, time 41.20ms",
    ),
    "modded-nanogpt/2024": (
        (2, 2, 2.5, 3.1, False),
        """step:1/2 train_loss:3.0 train_time:90ms step_avg:nanms
step:2/2 train_loss:2.5 train_time:180ms step_avg:nanms
step:2/2 val_loss:3.1 train_time:180ms step_avg:nanms""",
    ),
    "nanochat/a second stage without a target": (
        (1, None, 2.5, None, False),
        """step 00000/00002 (0.00%) | loss: 9.0 | lrm: 1.00 | dt: 5.00ms | tok/sec: 65,536
step 00001/00002 (50.00%) | loss: 8.0 | grad norm: 1.0 | lrm: 1.00 | tok/sec: 65,536
Step 00002 | Validation bpb: 1.9
step 00000 (0.00%) | loss: 3.0 | lrm: 1.00 | dt: 5.00ms | tok/sec: 65,536
step 00001 (99.00%) | loss: 2.5 | lrm: 1.00 | dt: 5.00ms | tok/sec: 65,536""",
    ),
    "llm.c/cuda": (
        (2, 2, 2.5, 3.1, False),
        """step    1/2 | loss 3.0 (+nanz)| norm 9.1 (+nanz)| lr 6.00e-04 | 3.10 ms | 540 tok/s
step    2/2 | loss 2.5 (-1.20z)| norm 9.1 (+0.10z)| lr 6.00e-04 | 3.10 ms | 540 tok/s
val loss 3.1""",
    ),
    "llm.c/fp32": ((7, 74, 2.5, None, False), "step    7/74: train loss 2.5 (80.1 ms, 510 tok/s)"),
    "llm.c/python": (
        (7, 10, 2.5, None, False),
        "step    7/10 | train loss 2.5 | norm 3.1 | lr 1.00e-04 | (80.10 ms | 510 tok/s)",
    ),
    "llm.c/cpu": ((7, None, 2.5, None, False), "step 7: train loss 2.5 (took 1300.1 ms)"),
    "llm.c/main.log": ((7, None, 2.5, 3.1, False), "s:7 trl:2.5 lr:0.0006 norm:9.1\ns:8 tel:3.1"),
    "nemo/second epoch": (
        (51, 99, 2.5, 3.1, False),
        f"{NEMO.format(0, 50, 50, 3)}\nValidation: iteration 1/2\n"
        f"{NEMO.format(1, 0, 51, 2.5)} | val_loss: 3.1",
    ),
    "lightning/nemo 1": (
        (10, None, 2.5, None, True),
        """`Trainer.fit` stopped: `max_steps=10` reached.
Epoch 0: : 100%|████| 10/10 [07:57<00:00, reduced_train_loss=2.5, global_step=9.000]""",
    ),
    "lightning/1.x": (
        (205, None, 2.5, 3.1, False),
        "GPU available: True, used: True\n"
        "Epoch 2:   5%|▌   | 5/100 [00:01<00:19,  5.00it/s, loss=2.5, v_num=3, val_loss=3.1]",
    ),
    "lightning/a stream of unknown length": (
        (45, None, 2.5, None, False),
        """GPU available: True (cuda), used: True
Epoch 0: |          | 40/? [00:01<00:00, 31.00it/s, v_num=0, train/loss=3.0]
Epoch 1: |          | 5/? [00:01<00:00, 31.00it/s, v_num=0, train/loss=2.5]""",
    ),
    "litgpt/pretrain": (
        (8, None, 2.5, 3.1, True),
        """Epoch 1 | iter 2 step 1 | loss train: 3.0, val: n/a | iter time: 31.35 ms (step)
iter 8: val loss 3.3012, val time: 10.00 ms
Epoch 1 | iter 16 step 8 | loss train: 2.5, val: 3.301 | iter time: 28.05 ms (step)
Final evaluation | val loss: 3.1 | val ppl: 22.198""",
    ),
    "litgpt/2023": (
        (2, None, 2.5, 3.1, False),
        """iter 16 step 2: loss 2.5, iter time: 99.00ms (optimizer.step)
step 16: val loss 3.1, val time: 10.00ms""",
    ),
    "fairseq/text": (
        (32, None, 2.5, 3.1, True),
        f"""{FAIRSEQ}train_inner | epoch 001:  30 / 32 loss=2.5, nll_loss=1.2, num_updates=30
{FAIRSEQ}valid | epoch 001 | valid on 'valid' subset | loss 3.1 | ppl 9 | num_updates 32
{FAIRSEQ}test | epoch 001 | valid on 'test' subset | loss 3.7 | ppl 9 | num_updates 32
{FAIRSEQ}train | epoch 001 | loss 6.0 | ppl 64 | num_updates 32 | lr 0.0005
{FAIRSEQ}fairseq_cli.train | done training in 31.0 seconds""",
    ),
    "fairseq/only epochs, 2019": (
        (64, None, 2.5, None, False),
        "| epoch 001 | loss 3.0 | num_updates 32\n| epoch 002 | loss 2.5 | num_updates 64",
    ),
    "fairseq/json": (
        (32, None, 2.5, 3.1, False),
        """[10:00][train_inner][INFO] - {"epoch": 1, "loss": "2.5", "num_updates": "30"}
[10:00][valid][INFO] - {"epoch": 1, "valid_loss": "3.1", "valid_num_updates": "32"}
[10:00][train][INFO] - {"epoch": 1, "train_loss": "6.0", "train_num_updates": "32"}""",
    ),
    "olmo/canceled": (
        (3, 900, 2.5, 3.1, False),
        f"""{OLMO}[step=2/900,epoch=0]
{OLMO}Run canceled due to time limit, stopping in 1 more steps...
{OLMO}[step=3/900,epoch=0]
    train/CrossEntropyLoss=2.5
{OLMO}[eval_step=1/2]
    eval/c4_en-validation/CrossEntropyLoss=3.1
{OLMO}Training complete""",
    ),
    "olmo/core": (
        (25, 25, 2.5, None, True),
        """INFO [step=10/25,epoch=1,eta=5h11m]
    train/CE loss=3.0
INFO [step=20/25,epoch=1,eta=5h11m]
    train/CE loss=2.5
INFO Training complete""",
    ),
    "composer/batches": (
        (20, 20, 2.5, 3.1, False),
        """[batch=20/20]:
\t Train time/batch: 19
\t Train loss/train/total: 2.5
[Eval batch=2/2] Eval on eval/c4 data:
\t Eval metrics/eval/c4/LanguageCrossEntropy: 3.1""",
    ),
    "composer/epochs": (
        (105, None, 2.5, None, False),
        "[epoch=2][batch=5/100]:\n\t Train time/batch: 104\n\t Train loss/train/total: 2.5",
    ),
    "composer/bar": (
        (5, 10, 2.5, None, False),
        "train           50%|██  | 5/10 [00:01<00:01,  3.00ba/s, loss/train/total=2.5]",
    ),
    "maxtext/2025": (
        (9, 50, 2.5, 3.1, False),
        """Config param steps: 50
Config param eval_steps: 4
completed step: 9, seconds: 0.5, TFLOP/s/device: 10.0, total_weights: 4096, loss: 2.5
eval metrics after step: 9, loss=3.1, total_weights=4096.0""",
    ),
    "maxtext/2024": (
        (9, None, 2.5, 3.1, False),
        """completed step: 9, seconds: 0.5, TFLOP/s: 10.0, loss: 2.5
average loss after step=9: eval_step_count=4, eval_loss=3.1, total_weights=4096.0""",
    ),
    "lingua/stopped short": (
        (20, 100, 2.5, None, False),
        """                    steps: 100
0: INFO    30-01-01 10:00:00 - 0:00:09 - step: 10  acc: 0  loss:     3.0  grad: 1.0e+00
0: INFO    30-01-01 10:00:00 - 0:00:19 - step: 20  acc: 0  loss:     2.5  grad: 1.0e+00""",
    ),
    "open_lm/second epoch": (
        (1200, None, 2.5, 3.1, True),
        "INFO | Train Epoch: 1 [ 200/1000 (20%)] Loss: 2.5 Data (t): 0.001 "
        """Batch (t): 0.500, 131072./s, 16384.0/s/gpu LR: 0.003000
evaluation loss: 3.1
INFO | Model has seen the desired number of tokens. Ending training.""",
    ),
}
