"""A stage's scores, in the layouts that lm-eval and lighteval write."""

import json
import math
import os
import sys
import tracemalloc
from importlib.util import find_spec

import pytest

from orchestrator.trainer_logs.score_files import note_files, written_since_retry
from orchestrator.trainer_logs.scores import MOST_BYTES, MOST_SCORES, scores_in_files, scores_in_log


def scores(folder, *documents):
    """The scores of these files, the last of which is the newest."""
    (folder / "model").mkdir()
    for age, document in enumerate(reversed(documents)):
        path = folder / f"model/results_2030-01-02T10-00-0{9 - age}.123456.json"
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


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "paths", ["{}.json", "model/{}/results.json", "{}/model/results_2030-01-02T10-00-00.5.json"]
)
def test_one_name_in_several_files_gets_a_column_for_each(tmp_path, paths, order):
    for age, (task, acc) in enumerate([("arc_easy", 0.75), ("mmlu", 0.25)][::order]):
        (path := tmp_path / paths.format(task)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"acc": acc, f"{task}_f1": 0.5}))
        os.utime(path, (1e9 + age,) * 2)
    named = {"arc_easy_acc": 0.75, "mmlu_acc": 0.25, "arc_easy_f1": 0.5, "mmlu_f1": 0.5}
    assert scores_in_files(tmp_path, "**/*.json") == named


def test_a_task_that_was_scored_with_other_shots_keeps_both_scores(tmp_path):
    documents = [
        {"results": {"piqa": {"acc,none": acc}}, "n-shot": {"piqa": shots}}
        for shots, acc in ((0, 0.5), (5, 0.75))
    ]
    assert scores(tmp_path, *documents) == {"0shot_piqa_acc": 0.5, "5shot_piqa_acc": 0.75}


@pytest.mark.parametrize("order", [1, -1])
def test_names_that_differ_only_in_punctuation_stay_apart(tmp_path, order):
    document = dict([("pass@1", 0.5), ("pass@1+", 0.25)][::order])
    assert scores(tmp_path, document) == {"pass_1": 0.5, "pass_1_2": 0.25}


def printed(folder, *records):
    (log := folder / "log").write_text("".join(f"{json.dumps(each)}\n" for each in records))
    return scores_in_log(log)


def test_lines_that_name_their_task_get_a_column_for_each(tmp_path):
    lines = [{"task": task, "acc": acc} for task, acc in (("piqa", 0), ("piqa", 0.75), ("mmlu", 1))]
    assert printed(tmp_path, *lines) == {"piqa_acc": 0.75, "mmlu_acc": 1}


def test_a_line_for_each_sample_does_not_crowd_out_the_score(tmp_path):
    samples = ({"name": f"sample {n}", "right": 1} for n in range(2 * MOST_SCORES))
    assert printed(tmp_path, *samples, {"acc": 0.5}) == {"acc": 0.5}


@pytest.mark.parametrize("last", [math.nan, math.inf, None])
def test_a_last_value_that_is_no_number_clears_a_score(tmp_path, last):
    records = {"ppl": 9, "acc": 0.5}, {"ppl": last}
    assert printed(tmp_path, *records) == scores(tmp_path, *records) == {"acc": 0.5}


def test_a_long_line_gives_the_scores_at_its_start_and_is_not_kept(tmp_path):
    line = {"acc": 0.5, "samples": [{"n": 1}] * 1_000_000, "late": 1}
    printed(tmp_path, line, {"f1": 0.25})
    tracemalloc.start()
    found = scores_in_log(tmp_path / "log"), scores_in_files(tmp_path, "log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == ({"acc": 0.5, "f1": 0.25},) * 2
    assert peak < 4_000_000


@pytest.mark.parametrize("skew", [-3600, 3600])
@pytest.mark.parametrize("left_a_note", [True, False])
def test_files_from_before_a_retry_are_known_whatever_the_clock(tmp_path, skew, left_a_note):
    def write(name, seconds):
        (path := tmp_path / name).write_text("{}")
        os.utime(path, (path.stat().st_mtime + skew + seconds,) * 2)
        return path

    old, again, note = write("old", 0), write("again", 0), tmp_path / "note"
    if left_a_note:
        note_files(note, tmp_path, [old, again])
    script, again, new = write("2.sh", 10), write("again", 20), write("new", 20)
    assert written_since_retry([old, again, new], tmp_path, note, [script]) == [again, new]


def with_stage(local, script, results="results = '*.json'"):
    (local.folder / "eval.sh").write_text(script)
    stage = f"[after.eval]\ncommand = 'bash eval.sh {{{{ stage_dir }}}}'\n{results}"
    local.write("n\n1\n", f"command = 'true {{{{ n }}}}'\n{stage}")
    local.submit("--wait", code=None)
    return local.row()["stages"]["eval"]


@pytest.mark.parametrize("results", ["results = '*.json'", ""])
def test_a_retried_stage_has_only_the_scores_that_it_wrote_itself(local, results):
    script = """case $SWEEP_ATTEMPT in
    1) echo '{"acc": 0.01}' | tee $1/first.json; exit 1;;
    2) echo '{"f1": 0.5}' | tee $1/second.json;;
    esac"""
    assert with_stage(local, script, results)["status"] == "failed"
    local.sweep("retry", 0, "--stage", "eval")
    for command in (["watch"], ["results", "--reparse"]):
        local.sweep(*command)
        stage = local.row()["stages"]["eval"]
        assert (stage["status"], stage["metrics"]) == ("done", {"f1": 0.5})
        assert not local.cells()[0].get("eval_acc")


def test_a_stage_that_continues_keeps_the_scores_of_its_earlier_attempt(local):
    script = """case $SWEEP_ATTEMPT in
    1) echo '{"acc": 0.75}' >$1/piqa.json
       echo 'RuntimeError: NCCL error: remote process exited'; exit 1;;
    2) echo '{"acc": 0.25}' >$1/mmlu.json;;
    esac"""
    stage = with_stage(local, script)
    assert (stage["attempts"], stage["metrics"]) == (2, {"piqa_acc": 0.75, "mmlu_acc": 0.25})


def test_a_file_that_is_too_large_fails_its_stage_and_is_named(local):
    script = f"""echo '{{"acc": 1}}' >$1/a.json; truncate -s {MOST_BYTES + 1} $1/b.json"""
    stage = with_stage(local, script)
    assert stage["status"] == "failed"
    assert "b.json is too large to read, at over 128 MB" in stage["error"]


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
