# Every bash in a row's job reads this first, through BASH_ENV. It notes the commands that fail and
# those that go to the background, since a script can go on to exit 0 with its work undone.
# policy/failed_commands.py reads these events. Nothing here changes what a script does.

if [[ ${BASH_ENV-} != "$BASH_SOURCE" ]]; then
    export SWEEP_SITE_BASH_ENV=${BASH_ENV-} BASH_ENV=$BASH_SOURCE
elif [[ -r ${SWEEP_SITE_BASH_ENV-} && ! ${_sweep_depth-} ]]; then
    _sweep_depth=1  # That file may be another copy of this one, as in a container.
    . "$SWEEP_SITE_BASH_ENV"
    _sweep_depth= BASH_ENV=$BASH_SOURCE
fi

# After SIGTERM, the row's script exits 143 before any further command. Our EXIT trap is none.
if [[ $- != *c* && $(trap -p TERM) == *"'trap \"exit 143\" DEBUG'"* ]]; then
    trap '[[ $(trap -p EXIT) != *" -- "?:?" EXIT" ]] || trap - EXIT; trap "exit 143" DEBUG' TERM
fi

# Left alone are a shell that is watched already, an old bash, and our own helpers. So is
# `bash -c` with one command, which a trap would keep from replacing its shell.
[[ ${SWEEP_EVENTS-} && ! ${_sweep_depth-} ]] || return 0
((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)) || return 0
[[ $0 != sweep-task && ${0%/*} != "${SWEEP_GUARDS-/}" ]] || return 0
[[ ${BASH_EXECUTION_STRING-;} == *[$'\n;|&']* ]] || return 0

export SWEEP_DEPTH=$((${SWEEP_DEPTH-0} + 1))
_sweep_depth=$SWEEP_DEPTH _sweep_commands=() _sweep_places=() _sweep_codes=0 _sweep_began=0
_sweep_jobs=(${!-})

# Real scripts let these fail, and none of them is a row's work.
_sweep_is_housekeeping() {
    local words word
    read -ra words <<<"$1"
    for word in "${words[@]}"; do [[ $word == [A-Za-z_]*=* ]] || break; done
    # An assignment alone, whose value may have blanks in it.
    [[ $word == [A-Za-z_]*=* || ${words[0]} == [A-Za-z_]*=*[\(\`]* ]] && return
    [[ ${words[0]} == [A-Za-z_]*=[\"\']* && $1 == *[\"\'] && $1 != *[\"\']\ [!-]* ]] && return
    case ${word##*/} in
    \[ | \[\[ | \(\(* | : | true | false | test | for | case | select | echo | printf | read | let) ;;
    export | unset | local | declare | set | shopt | shift | trap | return | exit | break | continue) ;;
    cd | pushd | popd | . | source | type | which | hash | ulimit | umask | kill | pkill | jobs | disown) ;;
    module | ml | spack | pip | pip3 | git | *-smi | nvcc | scontrol | squeue | sinfo | sacct) ;;
    mkdir | rmdir | rm | cp | mv | ln | ls | chmod | touch | cat | du | df | find | rsync | tar) ;;
    grep | head | tail | cut | sort | wc | sed | awk | tee | curl | wget | hostname | date) ;;
    sleep | watch | top | ps | pgrep | free | lscpu | ibstat | diff | cmp | readlink | tensorboard) ;;
    command) [[ $1 == *"command -"[vV]* ]] ;;
    exec) [[ $1 == "exec "*([0-9])[\<\>\&{]* ]] ;;
    conda | mamba | micromamba) [[ $1 != *" run "* ]] ;;
    wandb) [[ $1 != *" agent "* && $1 != *" launch "* ]] ;;
    python*) [[ $1 == *python*([0-9.])" "@(-c|-m pip|-V|--version)* ]] ;;
    *) false ;;
    esac
}

_sweep_note() { echo "${*//$'\n'/ }" >>"$SWEEP_EVENTS"; }

# _sweep_failed HOW CODE INDEX: the command at that index of the recent ones has failed.
_sweep_failed() {
    local command=${_sweep_commands[$3]}
    # SIGPIPE ends the first command in `yes | head`. A job may have been ended by its own script.
    [[ $2 == 141 || $command == wait* && $2 == @(127|129|130|143) ]] && return
    if [[ $command == @(cd|.|source|module\ load|ml|*conda\ activate|*mamba\ activate)\ * ]]; then
        set -- "$1-setup" "$2" "$3"
    elif _sweep_is_housekeeping "$command"; then
        return
    fi
    # In a step, srun has yet to write the command's last lines to the log.
    [[ ${SLURM_STEP_ID-} == [0-9]* && ${_sweep_places[$3]} != 0 ]] && sleep 0.3
    _sweep_note failed $_sweep_depth "$1" "$2" $(wc -c <"$SWEEP_LOG") "${_sweep_places[$3]}" "$command"
}

# It runs before each command, with the exit codes of the pipeline before that.
_sweep_before() {
    local - IFS=$' \t\n' codes index count=${#_sweep_commands[@]} how=tested
    set +eux
    [[ ${FUNCNAME[1]} == @(wait|_sweep_*) ]] && return 0
    # Before the later commands of a pipeline, bash gives the same codes again.
    if [[ $1 != "$_sweep_codes" && $1 == *[1-9]* ]]; then
        codes=($1)
        ((${#codes[@]} > 1)) && how=unnoticed
        if [[ $BASH_COMMAND == @(true|:) ]]; then
            _sweep_note forgiven $_sweep_depth $_sweep_began $(wc -c <"$SWEEP_LOG")
        elif ((${#codes[@]} <= count)); then
            for index in "${!codes[@]}"; do
                ((codes[index])) && _sweep_failed $how ${codes[index]} $((count - ${#codes[@]} + index))
            done
        fi
    fi
    _sweep_codes=$1
    [[ ${BASH_SOURCE[1]-$0} == "$0" ]] || set -- "$1" 0
    if [[ $! && $! != "${_sweep_jobs[*]: -1}" ]]; then
        _sweep_jobs+=($!)
        ((count)) && ! _sweep_is_housekeeping "${_sweep_commands[-1]}" &&
            _sweep_note background $_sweep_depth
    fi
    # Within another trap, bash names the last command again.
    ((count)) && [[ $BASH_COMMAND == "${_sweep_commands[-1]}" ]] && return 0
    if [[ $BASH_COMMAND == python* ]] || ! _sweep_is_housekeeping "$BASH_COMMAND"; then
        [[ -s $SWEEP_EVENTS ]] && _sweep_note foreground $_sweep_depth
        [[ $2 == 0 ]] || _sweep_began=$(wc -c <"$SWEEP_LOG")
    fi
    ((count > 16)) && _sweep_commands=("${_sweep_commands[@]:8}") _sweep_places=("${_sweep_places[@]:8}")
    _sweep_commands+=("$BASH_COMMAND") _sweep_places+=("$2")
    return 0
}

# It runs after a command that failed with no `if`, `&&` or `||` to look at that.
_sweep_unnoticed() {
    local - IFS=$' \t\n'
    set +eux
    [[ ${FUNCNAME[1]} == wait || $2 == *\ * ]] || _sweep_failed unnoticed "$1" -1
    return 0
}

# A bare `wait` returns 0 whatever became of the jobs, so this one asks after each of them.
wait() {
    { local -; set +x; } 2>/dev/null
    if (($#)); then builtin wait "$@"; return; fi
    local job code
    for job in $(jobs -p) $(for job in "${_sweep_jobs[@]}"; do kill -0 "$job" 2>/dev/null || echo "$job"; done); do
        builtin wait "$job" 2>/dev/null && continue || code=$?
        if kill -0 "$job" 2>/dev/null; then return "$code"; fi  # A trapped signal ended the wait.
        _sweep_unnoticed_job "$code" 2>/dev/null
    done
    _sweep_jobs=(${!-})
    builtin wait
}

_sweep_unnoticed_job() {
    local - _sweep_commands=(wait) _sweep_places=(1)
    set +eux
    _sweep_failed unnoticed "$1" 0
    return 0
}

set -T
((_sweep_depth > 1)) || set -E
[[ $(trap -p EXIT) ]] || trap : EXIT  # So that the script's last command is looked at too.
trap '{ _sweep_unnoticed $? "${PIPESTATUS[*]}" "$_"; } 2>/dev/null' ERR
trap '{ _sweep_before "${PIPESTATUS[*]}" $LINENO "$_"; } 2>/dev/null' DEBUG
