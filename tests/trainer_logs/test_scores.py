"""A stage's scores, in the layouts that lm-eval and lighteval write."""

import json
import math
import os
import sys
from importlib.util import find_spec

import pytest

from orchestrator.trainer_logs.scores import MOST_SCORES, scores_in_files, scores_in_log


def scores(folder, *documents):
    """The scores of these files, the last of which is the newest."""
    (folder / "model").mkdir()
    for age, document in enumerate(reversed(documents)):
        path = folder / f"model/results_{age}.json"
        path.write_text(document if isinstance(document, str) else json.dumps(document))
        os.utime(path, (1e9 - age, 1e9 - age))
    return scores_in_files(folder, "**/results*.json")


def test_lm_evals_tasks_and_groups_give_scores_and_no_counts(tmp_path):
    results = {
        "hellaswag": {"alias": "h", "sample_len": 9, "acc,none": 0.3, "acc_stderr,none": "N/A"},
        "gsm8k": {"exact_match,strict-match": 0, "exact_match,flexible-extract": 0.1},
        "mmlu": {"acc,none": 0.25, "sample_len": 14, "sample_count": {"acc,none": 14}},
        "a_heading": {" ": " ", "alias": "a_heading"},
    }
    assert scores(tmp_path, {"results": results, "n-shot": {"gsm8k": 5}, "date": 1.7e9}) == {
        "hellaswag_acc": 0.3,
        "gsm8k_exact_match_strict_match": 0,
        "gsm8k_exact_match_flexible_extract": 0.1,
        "mmlu_acc": 0.25,
    }


@pytest.mark.parametrize("suite", ["", "leaderboard|"])
def test_lightevals_tasks_keep_their_shots_only_where_these_tell_them_apart(tmp_path, suite):
    results = {
        f"{suite}arc:easy|25": {"acc": 0.5, "acc_stderr": math.nan},
        f"{suite}mmlu:_average|5": {"acc": 0.3},
        f"{suite}gsm8k|0": {"em": 0.1},
        f"{suite}gsm8k|5": {"em": 0.2},
        "all": {"acc": 0.4},
    }
    assert scores(tmp_path, {"config_general": {"max_samples": 9}, "results": results}) == {
        "arc_easy_acc": 0.5,
        "mmlu_average_acc": 0.3,
        "gsm8k_0_em": 0.1,
        "gsm8k_5_em": 0.2,
        "all_acc": 0.4,
    }


def test_any_other_json_gives_its_finite_numbers(tmp_path):
    text = '{"ppl": 12, "wiki": {"bits/byte": 0.9}, "ok": true, "all": [1], "big": 1e999}'
    assert scores(tmp_path, text) == {"ppl": 12, "wiki_bits_byte": 0.9}


def test_the_newest_file_that_is_whole_wins(tmp_path):
    assert scores(tmp_path, {"a": 1, "b": 1}, {"a": 2}, '{"a": 3, "b') == {"a": 2, "b": 1}


@pytest.mark.parametrize("text", ["", "[1]", "[" * 100_000, '{"results": {}, "date": 1}'], ids=len)
def test_a_file_with_no_scores_gives_none(tmp_path, text):
    assert scores(tmp_path, text) == {}


def test_json_lines_are_read_behind_a_launchers_prefix(tmp_path):
    log = tmp_path / "out.jsonl"
    log.write_bytes(b'\xff {oops\n0: {"acc": 0.1, "f1": 0.3}\n[rank0]: {"acc": 0.2}\n')
    assert scores_in_log(log) == scores_in_files(tmp_path, "*.jsonl") == {"acc": 0.2, "f1": 0.3}


def test_a_flood_of_numbers_is_cut_off(tmp_path):
    assert len(scores(tmp_path, {f"n{n}": n for n in range(3 * MOST_SCORES)})) == MOST_SCORES


SAVE_A_TINY_MODEL = """
import sys
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

words = Tokenizer(models.WordLevel({"end": 0, "is": 1, "yes": 2, "no": 3}, unk_token="end"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(sys.argv[1])
shape = GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
GPT2LMHeadModel(shape).save_pretrained(sys.argv[1])
"""
TASK = {
    "task": "coin",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "coin.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}
GROUP = {"group": "toys", "task": ["coin"], "aggregate_metric_list": [{"metric": "acc"}]}
CONFIG = """
command = "{python} model.py {{{{ run_dir }}}}"

[env]
HF_HUB_OFFLINE = "1"
HF_DATASETS_OFFLINE = "1"
HF_HOME = "{folder}/hf"

[after.eval]
command = '''{python} -m lm_eval --model hf --model_args pretrained={{{{ run_dir }}}} \\
    --device cpu --include_path tasks --tasks toys --output_path {{{{ stage_dir }}}}'''
results = "**/results*.json"
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("lm_eval"), reason="`make test-slow` installs lm-eval")
def test_the_real_lm_eval_scores_a_row_into_the_sheet(local):
    # Whichever word the model prefers, it is right on one of each pair of questions.
    pair = [{"question": "is", "choices": ["yes", "no"], "answer": n} for n in (0, 1)]
    (local.folder / "coin.jsonl").write_text("".join(f"{json.dumps(q)}\n" for q in pair * 2))
    (local.folder / "model.py").write_text(SAVE_A_TINY_MODEL)
    (local.folder / "tasks").mkdir()
    (local.folder / "tasks/coin.yaml").write_text(json.dumps(TASK))
    (local.folder / "tasks/toys.yaml").write_text(json.dumps(GROUP))
    local.write("n\n0\n", CONFIG.format(python=sys.executable, folder=local.folder))
    local.submit("--wait")
    [line] = local.cells()
    scored = {name: cell for name, cell in line.items() if name.startswith("eval_")}
    errors = [float(scored.pop(f"eval_{task}_acc_stderr")) for task in ("coin", "toys")]
    assert scored == {"eval_status": "done", "eval_coin_acc": "0.5", "eval_toys_acc": "0.5"}
    assert errors == pytest.approx([0.2887] * 2, abs=1e-4)
