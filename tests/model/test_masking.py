import pytest

from orchestrator.model.secrets import masked, masked_values, redacted

KEY = "hush0123456789abcdef"


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN=hush python train.py",
        "export DB_PW='hush hush'; python train.py",
        f"python train.py --hub_token {KEY} --lr 1",
        "python train.py --api-key=hush",
        f'python train.py --token "{KEY}"',
        f"python train.py logger.wandb.key={KEY}",
        f"wandb login --relogin {KEY} && python train.py",
        f"python train.py hf_{KEY}{KEY}",
        "git clone https://me:hush@example.org/a",
        "python train.py --data 'https://example.org/a?sv=1&sig=hush%3D'",
        "curl -d done https://hooks.example.org/services/T/B/hush",
        f"curl -H 'Authorization: Bearer {KEY}' example.org",
        f"Command '['login', '--token', '{KEY}']' returned non-zero exit status 1.",
        'train --config {"lr": 1, "password": "hush"}',
        f"ValueError: bad api_key: {KEY}",
    ],
)
def test_a_secret_is_masked_once_and_an_edit_of_it_still_shows(text):
    once = masked(text)
    assert "hush" not in once and once[:4] == text[:4]
    assert masked(once) == once != masked(text.replace("hush", "mute"))


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --eos_token '</s>' --max_tokens 2048 --data_key c4 --tokenizer gpt2-xl-v2",
        "HF_TOKEN=$(cat ~/.token) python train.py --token $HF_TOKEN --password-file /etc/my/pw",
        "python train.py --use_auth_token --lr 1 --json-keys text --sort_key=val_loss_at_1000",
        "git clone ssh://git@example.org/a; apptainer run docker://ubuntu@sha256:ab12",
        "KeyError: 'token'",
        "ValueError: password: required",
        "FileNotFoundError: /cache/snapshots/0123456789abcdef0123456789abcdef01234567/config.json",
    ],
)
def test_settings_and_ordinary_errors_stay_as_they_are(text):
    assert masked(text) == redacted(text) == text


def test_a_value_is_masked_whole_if_its_name_says_so():
    values = {"api_key": "hush", "hf_token (cell)": KEY, "env.DB_PASS": "hush", "data_key": "c4"}
    once = masked_values(values)
    assert [name for name in values if once[name] == values[name]] == ["data_key"]
    assert masked_values(once) == once


def test_an_error_loses_a_known_secret_also_where_the_line_is_cut_off():
    assert redacted(f"{KEY} is refused, and so is {KEY[:11]}", [KEY]) == (
        "*** is refused, and so is ***"
    )
    assert redacted(f"401 for {'0a' * 20}.") == "401 for ***."
