"""Reading a rendered script as its launcher would."""

import shlex

FILES = ("train.py", "pretrain_gpt.py", "corpus.idx", "tokenizer.json")

PATHS = {
    "/path/to/Megatron-LM/pretrain_gpt.py": "pretrain_gpt.py",
    "/path/to/corpus_text_document": "corpus",
    "/path/to/tokenizer.json": "tokenizer.json",
}


def fill_in(config, values=""):
    """Put paths and further values into the file that `sweep init` wrote."""
    text = config.read_text().replace("\n[values]\n", f"\n[values]\n{values}\n")
    for placeholder, name in PATHS.items():
        text = text.replace(placeholder, name)
    config.write_text(text)
    for name in FILES:
        (config.parent / name).touch()


def arguments(text, script="train.py"):
    """The words that the script is given."""
    command = next(line for line in text.replace("\\\n", "").splitlines() if f" {script}" in line)
    words = shlex.split(command)
    return words[words.index(script) + 1 :]


def megatron_flags(text):
    """Each flag without its dashes, and its words as one text."""
    flags = {}
    for word in arguments(text, "pretrain_gpt.py"):
        if word.startswith("--"):
            assert word[2:] not in flags
            words = flags[word[2:]] = []
        else:
            words.append(word)
    return {flag: " ".join(words) for flag, words in flags.items()}
