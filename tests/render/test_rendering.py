import pytest

from orchestrator import InputError, Sweep


def launch(sweep, idx=0):
    return sweep.script(idx).text.splitlines()[-1]


def refusal(sweep):
    with pytest.raises(InputError) as caught:
        sweep.submit(dry_run=True)
    return str(caught.value)


def test_numbers_render_as_trainers_want_them(sweep):
    sheet = 'a,b,c,d,e,Learning Rate,v\n1.00E+05,4.0,"1,024",007,1.3B,3.00E-04,1.10\n'
    names = "{{a}} {{b}} {{c}} {{d}} {{e}} {{e // 1000}} {{learning_rate}} {{v | text}} {{c / 2}}"
    assert (
        launch(sweep(sheet, f"command = 'x {names}'"))
        == "x 100000 4 1024 007 1.3B 1300000 0.0003 1.10 512"
    )


def test_values_build_on_each_other_and_win_over_the_sheet(sweep):
    config = """command = 'x {{ save }} {{ batch }} {{ tag }} {{ args | flags }}'
        [values]
        save = "{{ [iters // 5, batch] | max }}"
        batch = "{{ [batch, 8] | min }}"
        tag = "run-{{ idx }}-{{ iters / 2 }}"
        [args]
        lr = "{{ 1 / iters }}"
        bf16 = false
    """
    assert launch(sweep("iters,batch\n100,64\n", config)) == "x 20 8 run-0-50 --lr 0.01"


def test_setup_and_env_may_differ_by_row(sweep):
    made = sweep("a,b\n1,2\n3,4\n", "command = 'x'\nsetup = ['load {{ a }}']\n[env]\nB = '{{ b }}'")
    assert "export B=2\nload 1\n" in made.script(0).text
    assert "export B=4\nload 3\n" in made.script(1).text


def test_setup_sees_each_rows_own_resources(sweep, no_keeper):
    config = "command = 'x {{ n }}'\nsetup = ['use {{ sweep.resources.cpus }}']"
    made = sweep("n,cpus\n1,1\n2,2\n", config)
    made.submit()
    assert "use 1\n" in made.script(0).text
    assert "use 2\n" in made.script(1).text


def test_an_empty_cell_is_false_and_takes_a_default(sweep):
    config = "command = 'x {{ wd | default(0.1) }} {% if wd %}--decay{% endif %}'"
    assert launch(sweep("n,wd\n1,\n", config)).strip() == "x 0.1"


def test_a_command_cell_is_code_and_may_use_the_row(sweep):
    made = sweep("command,lr\necho ${#HOME} | wc,1\ntrain --lr {{ lr }},2\n", "")
    assert [launch(made, idx) for idx in (0, 1)] == ["echo ${#HOME} | wc", "train --lr 2"]


def test_every_fault_is_listed_at_once_and_each_kind_once(sweep, tmp_path):
    sheet = "lr,seed,cpus,notes\n1,1,1,#REF!\n,1,many,\n,,1,\n#REF!,1,1,\n"
    message = refusal(sweep(sheet, "command = 'x {{ lr }} {{ seed }}'"))
    assert message.startswith("s.csv: 3 rows cannot run (1-3)")
    assert "row 1: cpus is 'many'" in message
    assert message.count("column lr is empty") == 1
    assert "Likewise row 2" in message
    assert "row 2: column seed is empty" in message
    assert "row 3: column lr: #REF!" in message
    assert not (tmp_path / ".sweep").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("command = 'x {{ learning_rat }}'", "Did you mean 'learning_rate'?"),
        ("comand = 'x'", "s.toml: unknown key 'comand'. Did you mean 'command'?"),
        ("command = 'x'\n[slurm]\ngpus = 1", "It belongs at [resources]"),
        ("command = 'x'\n[retry]\nhang_after = 'soon'", "retry.hang_after: 'soon' is not a length"),
        ("command = 'x'\n[local]\njobs = 'two'", "local.jobs: Expected `int`"),
        ("command = 'x", "s.toml is not valid TOML"),
        ("command = 'x {{ a'", "line 1"),
        ("command = 'x'\ntuning = ['learning_rat']", "Did you mean 'learning_rate'?"),
        ("command = '{{ a }}'\n[values]\na = '{{ b }}'\nb = '{{ a }}'", "depend on each other"),
        (
            "command = '{{ a }}'\n[values]\na = '{{ 1 / 0 }}'",
            "a cannot be worked out: division by zero",
        ),
        ("command = '{{ python.__class__.__mro__ }}'", "unsafe"),
        ("template = 'nowhere.j2'", "there is no template 'nowhere.j2'"),
        ("", "does not say what to run"),
        ("[values]\ncommand = 'x'", "It belongs at the top"),
        ("command = 'x {learning_rate}'", "write {{ learning_rate }}"),
        ("command = 'x'\nbackend = 'LOCAL'", "The choices are auto, slurm, local"),
        ("command = 'x'\n[resources]\ntime = 20:00:00", "Put it in quotes"),
        ("command = 'x'\n[resources]\nmem = 64", "Write 64G or 64M"),
        ("command = 'x'\nrun_root = '$UNSET_HERE/x'", "$UNSET_HERE, which is not set"),
    ],
)
def test_a_faulty_config_gets_the_place_and_the_cure(sweep, config, message):
    assert message in refusal(sweep("learning_rate\n1\n", config))


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("idx,command\n3,a\n3,b\n", "line 2, column idx: '3' is in more than one row"),
        ("idx,command\nfirst,a\n", "line 2, column idx: 'first' is not a whole number"),
        ("command,time\na,0.5\n", "could be days, hours or minutes"),
        ("command,gpus\na,2\n", "this machine has 0"),
    ],
)
def test_a_faulty_sheet_gets_the_place_and_the_cure(sweep, sheet, message):
    assert message in refusal(sweep(sheet, ""))


def test_where_picks_rows_by_their_values(sweep):
    made = sweep("size,opt,wd\n1.3B,adam,\n16M,adam,0.1\n2B,sgd,0.1\n", "command = 'x {{ size }}'")

    def picked(where):
        return made.submit(where=where, dry_run=True).started

    assert picked("size > 1e9 and opt == 'adam'") == [0]
    assert picked("wd > 0") == [1, 2]
    with pytest.raises(InputError, match="Did you mean 'size'"):
        picked("sise > 1")


@pytest.mark.parametrize("name", ["run_dir", "sweep", "self", "none", "true"])
def test_a_column_that_a_template_cannot_reach_is_refused_only_where_it_seems_read(sweep, name):
    sheet = f"n,{name}\n1,mine\n"
    assert f"column {name}: " in refusal(sweep(sheet, f"command = 'x {{{{ {name} }}}}'"))
    assert sweep(sheet, "command = 'x {{ n }}'").submit(dry_run=True).started == [0]


def test_where_passes_over_an_empty_cell_and_names_a_sum_that_cannot_be_done(sweep):
    made = sweep("n,m\n2,1\n,1\n1,0\n", "command = 'x'")
    assert [row.idx for row in made.status(where="n > 1").rows] == [0]
    with pytest.raises(InputError, match="division by zero, where m is 0"):
        made.status(where="1 / m > 0")


def test_a_command_in_a_message_can_be_pasted(sweep, tmp_path):
    (tmp_path / "my runs.csv").write_text("n\n1\n")
    assert "`sweep init 'my runs.csv'`" in refusal(Sweep(tmp_path / "my runs.csv"))


@pytest.mark.parametrize(
    ("command", "refused"),
    [
        ("nohup python train.py >log 2>&1 &", True),
        ("python train.py & echo started; disown", True),
        ("python train.py & wait", False),
        ("nvidia-smi dmon & python train.py 2>&1", False),
        ("python train.py && echo trained", False),
        ("python train.py  # was: train.py &", False),
    ],
)
def test_a_command_that_leaves_its_work_in_the_background_is_refused(sweep, command, refused):
    faults = sweep("n\n1\n", f"command = '{command}'").script(0).faults
    assert ["ends in &" in fault for fault in faults] == [True] * refused
