"""Telling secrets from settings, and masking them in text that is stored or passed on.

Stored rows hold masked values, which are masked again before they are compared with the sheet's.
So a pattern may be added here, but to remove one would make rows stale.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache

Label = Callable[[str], str]
"""From a secret to the text that stands in its place."""

_SECRET_NAME = (
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEB_?HOOK|HOOK_UR[LI]|CONN(ECTION)?_?STR|AUTHORIZATION"
    r"|(API|ACCESS|PRIVATE|WANDB)_?KEY|(API|ACCESS|AUTH)_?TOKEN"
    r"|(^|_)(DSN|JWT|COOKIES?|BEARER|CREDS)(_|$)"
)
# The keys of well-known services.
_TOKEN = (
    r"(?<![\w/.-])(?:hf_[a-z0-9]{30}|gh[pousr]_\w{30}|github_pat_|glpat-|xox[abp]-|sk-[\w-]{20}"
    r"|wandb_v1_|(?-i:AIza[\w-]{30}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.eyJ[\w-]+\.))[\w-]*"
)
_SECRET_VALUE = (
    r"://(?!git@)[^/\s]*@(?!sha256:)"  # A URL with a password or a token before its host.
    r"|://hooks\.|://\S*(webhook|hc-ping\.com/|/bot\d+:)"
    r"|[?&](\w*token|\w*key|sig|[\w-]*signature)=[^$\s]"
    r"|(password|secret|(api|account|access)[-_]?key)[\"']?[=:] ?[\"']?[^$\s\"']|;\s*pwd="
    rf"|PRIVATE KEY-----|\bbearer [\w.-]{{8}}|{_TOKEN}"
)
# These words name a secret in HF_TOKEN and DB_PASS, and a setting in EOS_TOKEN and NUM_PASS.
_AMBIGUOUS_NAME = r"TOKEN\d*(_|$)|(^|_)(KEY|(SSH|DB)?PASS|PWD?|PAT|AUTH|SAS)\d*(_|$)"
_TRAINING_WORD = (
    r"(^|_)(MAX|MIN|NUM|N|PER|LEN|LENGTH|SIZE|COUNT|LIMIT|BUDGET|DIM|HEADS?|RATE|RATIO|PROB|DROPOUT"
    r"|PAD|PADDING|EOS|BOS|EOT|EOD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|IMAGE|PREFIX|SUFFIX"
    r"|SORT|GROUP|SPLIT|CACHE|JSON|TEXT|LABEL|INPUT|OUTPUT|TARGET|PROMPT|RESPONSE|ANSWER|CONTENT"
    r"|COLUMN|FIELD|INDEX|METRIC|LOSS|REWARD|FORWARD|BACKWARD|FIRST|SECOND|SINGLE|MULTI|AT|TYPE"
    r"|MODE|LEVEL|ORDER|FORMAT|STRATEGY)(_|$)"
)
_SWITCH = r"|\d{1,2}|true|false|yes|no|on|off|none"
_NUMBER_OR_SPECIAL_TOKEN = r"-?\d{1,7}(\.\d+)?(e-?\d{1,2})?[kmbt]?|<\S{1,30}>|\[\w{1,20}\]"
_RANDOM_TEXT = r"(?<![a-z\d])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}"

# Each name or text that can hold a secret has one of these. Most have none, and are not searched.
_HINT = (
    r"key|token|secret|pass|pw|pat(?!h)|auth|cred|hook|conn|dsn|jwt|cookie|bearer|sas|sig|login"
    r"|://|hf_|gh._|glpat|xox|sk-|wandb_v1|aiza|a[ks]ia|eyj"
)
_WORD = r"(?![$(])[^\s\"'`;,&|)}\]]+"  # It is no $VARIABLE, nor the mask of a secret.
# Where a secret stands in a longer text. It is the pattern's first group.
_IN_TEXT = (
    r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))",
    r"://(?!git@)(?![$(])([^/\s$]+)@(?!sha256:)",
    rf"://(?:hooks\.[\w.-]+/|[^\s\"']{{0,200}}?(?:webhook\w*/|hc-ping\.com/|/bot(?=\d+:)))({_WORD})",
    rf"[?&](?:\w*token|\w*key|sig|[\w-]*signature)=({_WORD})",
    r"\b(?:bearer|authorization: *(?:basic|token)|wandb login(?: --\w+)*) +"
    rf"(?=[\w.=+/-]{{8}})(?!-)({_WORD})",
    f"({_TOKEN})",
)
# NAME=VALUE, --flag VALUE, "name": "VALUE" and Python's '--flag', 'VALUE'.
_NAMED = (
    r"(?<![\w.-])(?=(?P<flag>--?)?(?P<name>[a-z][\w.-]{1,60})"
    r"(?(flag)(?:=| +|[\"'], *)|(?: ?= ?|[\"']: *|(?P<prose>: )))"
    rf"(?:(?P<quote>[\"'])(?![$(])(?P<quoted>.{{1,4096}}?)(?P=quote)|(?!-)(?P<bare>{_WORD})))"
)
_LONG_RANDOM_WORD = r"(?<![\w/.-])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{32,}(?![\w/])"
_SHORTEST = 8  # Characters. A shorter value may be an ordinary word of a sentence.


def looks_secret(name: str, value: str) -> bool:
    """For a variable. In doubt the answer is yes."""
    return _has(_SECRET_VALUE, value) or _is_named_as_secret(name, value)


def holds_a_secret(value: str) -> bool:
    """Whatever its variable is called."""
    return _has(_SECRET_VALUE, value)


def digest(secret: str) -> str:
    """The label by which an edit of the secret still shows."""
    import hashlib

    return f"(digest {hashlib.sha256(secret.encode(errors='replace')).hexdigest()[:12]})"


def numbered() -> Label:
    """Labels that give nothing away, by which rows that differ in a secret are still told apart."""
    numbers: dict[str, int] = {}
    return lambda secret: f"(secret {numbers.setdefault(secret, len(numbers) + 1)})"


def masked(text: str, label: Label = digest, *, name: str = "") -> str:
    """The text with a label for each secret in it. `name` is that of its column or value."""
    if name and _may_name_a_secret(name) and _is_credential(name.removeprefix("env."), text):
        return label(text)
    for start, end in reversed(_spans(text)):
        text = text[:start] + label(text[start:end]) + text[end:]
    return text


def masked_values(values: Mapping[str, str]) -> dict[str, str]:
    """Most rows have no hint of a secret, which one search shows."""
    if not (_has_a_hint(" ".join(values.values())) or any(map(_may_name_a_secret, values))):
        return dict(values)
    return {name: _masked_value(name, text) for name, text in values.items()}


@lru_cache(maxsize=1 << 14)
def _masked_value(name: str, text: str) -> str:
    return text if name.endswith("(formula)") else masked(text, name=name.partition(" (")[0])


def secrets_in(text: str) -> list[str]:
    return [text[start:end] for start, end in _spans(text)]


def without(known: Collection[str], text: str, shortest: int = _SHORTEST) -> str:
    """The text without these secrets, nor the start of one where the text was cut off."""
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= shortest:
            text = text.replace(secret, "***")
            start = text.rfind(secret[:_SHORTEST])
            if start >= 0 and secret.startswith(text[start:]):
                text = text[:start] + "***"
    return text


def redacted(line: str, known: Collection[str] = (), shortest: int = _SHORTEST) -> str:
    """For a line of an error. The log has it whole, so any long random word goes too."""
    line = masked(without(known, line, shortest), lambda _: "***")
    return re.sub(_LONG_RANDOM_WORD, "***", line, flags=re.IGNORECASE)


def _spans(text: str) -> list[tuple[int, int]]:
    """Where the secrets are, in order. Those that overlap count as one."""
    if not _has_a_hint(text):
        return []
    found = [each.span(1) for shape in _IN_TEXT for each in re.finditer(shape, text, re.I)]
    for each in re.finditer(_NAMED, text, re.IGNORECASE):
        part = "quoted" if each["quote"] else "bare"
        is_plain_word = each["prose"] and not _has(r"\d", each[part])
        if not is_plain_word and _is_credential(each["name"], each[part]):
            found.append(each.span(part))
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _has_a_hint(text: str) -> bool:
    return bool(re.search(_HINT, text.lower()))


@lru_cache(maxsize=1 << 10)
def _may_name_a_secret(name: str) -> bool:
    words = re.sub(r"[. -]", "_", name)
    return _has_a_hint(name) and (_has(_SECRET_NAME, words) or _has(_AMBIGUOUS_NAME, words))


def _is_credential(name: str, value: str) -> bool:
    """A column or flag such as `data_key` is nearly always a setting, so its value must look it."""
    if value.startswith(("$", "(digest ", "***", "~", "./")) or _is(r"(/[a-z_][\w.-]*){2,}", value):
        return False
    words = re.sub(r"[.-]", "_", name)
    if not _is_named_as_secret(words, value):
        return False
    if name.isupper() or _has(_SECRET_NAME, words):
        return True
    return _is(r"(?=.*\d)(?=.*[a-z])[^\s/]{12,}", value)


def _is_named_as_secret(name: str, value: str) -> bool:
    if not (_has(_SECRET_NAME, name) or _has(_AMBIGUOUS_NAME, name)) or _is(_SWITCH, value):
        return False
    if _has(_SECRET_NAME, name) or _has(_RANDOM_TEXT, value):
        return True
    is_setting = _is(_NUMBER_OR_SPECIAL_TOKEN, value) and not _has("PASS|PW", name)
    return not (is_setting or _has(_TRAINING_WORD, name))


def _has(pattern: str, text: str) -> bool:
    return bool(re.search(pattern, text, re.IGNORECASE))


def _is(pattern: str, text: str) -> bool:
    return bool(re.fullmatch(pattern, text, re.IGNORECASE))
