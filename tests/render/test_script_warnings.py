"""What `submit` says of scripts that people really have, and the keys that mend them."""

import openpyxl
import pytest
import yaml

from orchestrator import Sweep
from orchestrator.backends.slurm.options import signal_in
from orchestrator.model.errors import InputError
from orchestrator.model.script import StopSignal
from orchestrator.render.script_warnings import argument_read


@pytest.fixture
def warnings(sweep, tmp_path):
    def of(script, config="", sheet="lr\n0.1\n0.00001\n"):
        (tmp_path / "t.sh").write_text(f"#!/bin/bash\n{script}\n")
        return sweep(sheet, f'template = "t.sh"\n{config}').submit(dry_run=True).warnings

    return of


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("train $1", "reads $1"),
        ("trap 'sbatch $0' USR1", "calls sbatch"),
        ("SUBMIT=/usr/bin/sbatch; $SUBMIT job", "calls sbatch"),
        ("echo train | sbatch", "calls sbatch"),
        ("train --seed $((SLURM_ARRAY_TASK_ID - 1))", "reads SLURM_ARRAY_TASK_ID"),
        ("#SBATCH -a 1-5", "--array is dropped"),
        ("cat >c.yaml <<EOF\nlr: {{ lr }}\nEOF", "{{ lr | yaml }}"),
        ("sed s/LR/{{ lr }}/ base.yml >c.yml", "{{ lr | yaml }}"),
        ("if true; then train", "syntax error"),
    ],
)
def test_a_fault_is_said_once_for_all_rows(warnings, script, said):
    (warning,) = warnings(script + "\ntrain {{ lr }}")
    assert said in warning
    assert "rows 0-1" in warning


@pytest.mark.parametrize(
    "script",
    [
        "# sbatch train.sbatch $1, with SLURM_ARRAY_TASK_ID",
        "echo 'start this with sbatch'\ncp train.sbatch copy",
        "echo lr: {{ lr | yaml }} >c.yaml",
        "train --config base.yaml",
        "echo lr: {{ lr }}",
        "shopt -s extglob\nls !(a|b)",
    ],
)
def test_a_sound_script_gets_no_warning(warnings, script):
    assert warnings(script + "\ntrain {{ lr }}") == []


def test_a_script_that_reads_no_column_is_told_so_until_it_has_arguments(warnings):
    said = warnings("train $1", sheet="lr\n0.1\n")
    assert ["$1" in each or "no column" in each for each in said] == [True, True]
    assert warnings("train $1", 'script_args = ["{{ lr }}"]') == []


@pytest.mark.parametrize(
    ("script", "read"),
    [
        ('echo "it\'s $2"', "$2"),
        ("LR=${1:-x}", "${1:-x}"),
        ('f() { g() { :; }; echo ${a} $1; }\ntrain "$@"', "$@"),
        ("while getopts a: x; do :; done", "getopts"),
        ("cat <<EOF\nit's ${10}\nEOF", "${10}"),
        ("function log {\n echo $1\n}\nf() ( echo $(date) $2 )", None),
        ("awk '{print $1}'; ip=\"$(hostname -I | awk '{print $1}')\" # $2", None),
        ("awk \"{print \\$1}\"; echo \\$1 ${#a[@]} ${a[@]}\ncat <<'EOF'\n$1\nEOF", None),
        ("set -- a b\necho $1", None),
    ],
)
def test_only_the_scripts_own_arguments_count(script, read):
    assert argument_read(script) == read


def test_a_script_gets_its_arguments_as_text_and_they_make_a_row_stale(local):
    (local.folder / "t.sh").write_text('#!/bin/bash\nprintf "<%s>" "$@"\n')
    config = 'template = "t.sh"\nscript_args = ["{{ name }}", "", 3, "{{ run_dir }}"]'
    local.write("name\n$(touch pwned) b\n", config)
    local.submit("--wait")
    assert f"<$(touch pwned) b><><3><{local.folder}/runs/s/idx_0-run1>" in local.log()
    assert not local.row()["stale"]
    (local.folder / "s.toml").write_text(config.replace("3", "4"))
    assert local.row()["stale"]


def test_arguments_for_a_command_are_refused(sweep):
    with pytest.raises(InputError, match="script_args is for your own script"):
        sweep("n\n1\n", 'command = "true"\nscript_args = [1]').submit(dry_run=True)


@pytest.mark.parametrize("cell", ["0.00001", "1.0e-5", "-3e-7", "2.5e-5", "0.0003", "8"])
def test_the_yaml_filter_gives_a_number(script_of, cell):
    script = script_of('command = "lr: {{ lr | yaml }}"', f"lr\n{cell}\n")
    assert yaml.safe_load(script.text.strip().splitlines()[-1]) == {"lr": float(cell)}


@pytest.mark.parametrize(
    ("line", "signal"),
    [
        ("--signal=SIGUSR1@90", StopSignal("USR1", seconds=90)),
        ("--signal B:usr2 # save", StopSignal("USR2", batch=True)),
        ("-N 2 --signal=RB:2@5", StopSignal("INT", batch=True, seconds=5)),
        ("--signal='R:TERM@600'", StopSignal("TERM", seconds=600)),
        ("--time=5", None),
    ],
)
def test_a_signal_is_read_as_sbatch_reads_it(line, signal):
    assert signal_in([line]) == signal


@pytest.mark.parametrize("signal", ["KILL", "USR3", "USR1@soon"])
def test_a_signal_that_cannot_be_handled_is_refused(sweep, signal):
    with pytest.raises(InputError, match=r"s\.toml: signal"):
        sweep("n\n1\n", f'command = "true"\nretry.signal = "{signal}"').submit(dry_run=True)


def test_submit_names_the_tab_and_a_key_picks_another(local):
    book, local.sheet = openpyxl.Workbook(), local.folder / "s.xlsx"
    book.active.title = "Old"
    for tab, lr in [(book.active, 0.1), (book.create_sheet("Current"), 0.2)]:
        tab.append(["lr", "width"])
        tab.append([lr, 8])
    book.save(local.sheet)
    config = local.folder / "s.toml"
    config.write_text('command = "echo lr {{ lr }}"')
    said = " ".join(local.submit("--dry-run").stdout.split())
    assert 'The tab "Old" was read' in said
    assert 'tab = "Current"' in said
    config.write_text('command = "echo lr {{ lr }}"\ntab = "Curent"')
    assert '"Old", "Current"' in local.submit(code=2).stderr
    config.write_text('command = "echo lr {{ lr }}"\ntab = "Current"')
    local.submit("--wait")
    Sweep(local.sheet).results()
    assert "lr 0.2" in local.log()
    old, current = (list(tab.values) for tab in openpyxl.load_workbook(local.sheet))
    assert old == [("lr", "width"), (0.1, 8)]
    assert "done" in current[1]
