# Makes bash exit non-zero when a program fails and the user's code does not handle that.
# docs/reference/shells.md has the rule.
#
# Bash sources this file before the user's code, through BASH_ENV or from a setup's first line. That
# code is never rewritten. A DEBUG trap calls __before ahead of each command, an ERR trap calls
# __failed, and after a failure an EXIT trap calls __finish, which sets the exit code.
#
# In these files, the *text* is the user's script or -c string. A *tool* is a builtin or a small
# command such as grep, whose failure is passed over. Any other command is a *program*, or *work*.
#
#   pipes.bash       a program that fails in the middle of a pipeline
#   background.bash  a program that fails in the background
#   children.bash    subshells, and the shells that the text starts
#   own_traps.bash   the text's own traps
#   script.bash      a batch job's script, whose shim decides whether a failure has been made good
#   hooks.bash       keeps the hooks on PYTHONPATH, which the text may replace
#
# This must leave the text's own state alone. So it uses no =~, which would replace BASH_REMATCH,
# and keeps its variables in arrays, which `set -a` cannot export. A local's name has an underscore,
# since the text may make a plain one read-only. It has to work in bash 4.4 and later.

{ __flags=("$-") && set +x; } 2>/dev/null
__here=("${BASH_SOURCE[0]%/*}")
# What a failure leads to: `stop` there, `note` it for the exit code, or `ignore` it after `set +e`.
# __usual is the mode that `set -e` restores.
__mode=(note) __usual=(note) __is_setup=("")
# The last command, the whole of its pipeline, and the last command of a function of ours.
__last=("") __whole=("") __our_last=("")
# Whether that pipeline has a program: `yes`, or `maybe` if only a subshell can tell.
__is_work=("")
# The exit code of the last failure that the text read, which a function may go on to return.
__read_code=("")
# Each has an exit code and a command: a failure that the next command may yet handle, and the
# first that none did.
__pending=() __failure=()
# The commands that undo what was changed for the last command.
__undo=("")
# The process that has set the current EXIT trap, which a subshell sees but does not run.
__owns_exit=("$$")
# For the text's own traps: the exit code that they see, the depth at which one is running,
# whether the text has asked for `set -E` or `set -T`, and whether a command of its own is next.
__status=(0) __in_trap=("") __inherited=("$__flags") __is_new_command=("")
# Matches a command that runs a script or a launcher. Only these count in a sourced file, since the
# files behind `activate` and `module` run none.
__launchers=('torchrun|srun|mpirun|deepspeed|accelerate')
__runs_script=("*@(.py|.sh|python*([0-9.]) @(-m|[!-]*)|$__launchers)?( *)")

for __each in pipes background children script hooks; do
  source "$__here/$__each.bash" || return
done

# The builtins and the small tools, whose failure a healthy script often passes over.
declare -A __tools=()
for __each in . : '[' '[[' '((' alias break case cd continue declare echo eval exit export for \
  getopts hash let local mapfile popd printf pushd read readonly return select set shift shopt \
  source test trap true type ulimit umask unset awk basename cat chgrp chmod chown cmp command cp \
  cut date df diff dirname du egrep env fgrep find free getent git grep head hostname ibstat id \
  ifconfig ip kill killall ln ls lscpu lsof mkdir mv nvcc nvidia-smi pgrep ping pip pip3 pkill \
  printenv ps readlink rm rmdir rocm-smi sacct scontrol sed seq sinfo sleep sort squeue stat tail \
  tee touch tr uname uniq wc which xargs conda deactivate mamba micromamba ml module spack \
  disown expr gcc ibv_devinfo jobs ldd lsb_release lsblk lsmod lspci nproc numactl quota rev seff \
  clear realpath sstat tput unalias uptime whoami; do
  __tools[/$__each]=yes
done
unset __each

# Succeeds if the command is a tool, and is not being used to run a program.
__is_tool() {
  local _word=${1%% *}
  [[ ! $_word || $_word == '(('* ]] && return
  _word=/${_word##*/}
  [[ ${__tools[$_word]-} ]] || return
  case $_word in
    /conda | /mamba | /micromamba) [[ ${1#* } != run\ * ]] ;;
    /numactl) [[ $1 == *\ @(-[Hs]|--hardware|--show)?(\ [0-9\>]*) && $1 != *python* ]] ;;
    /xargs) [[ $1 != *@(python|.py|.sh|$__launchers)* ]] ;;
    /env | /command | /eval) [[ $1 != *\ * || ${1#* } == @(-[vV0]|[0-9\>])* ]] ;;
  esac
}

# Succeeds if this BASH_SOURCE is the text itself, as against a file that it has sourced.
__is_own() { [[ $1 == @(|environment|main|"$0") ]]; }

# Runs before each command. Takes the last exit code, the command's file, and the text's arguments.
__before() {
  local _status=$1 _file=$2 _command=$BASH_COMMAND _reporters=
  # Bash comes here for this file's own commands too, and again for one whose ERR trap is due.
  __is_new_command=("")
  [[ $_file != "$__here"/*.bash ]] || __our_last=("$_command")
  [[ $_file != "$__here"/*.bash && (! $__in_trap || ${#FUNCNAME[@]} -lt $__in_trap) ]] || return 0
  [[ $_status == 0 || ($_command != "$__last" && $_command != "$__our_last") ]] || return 0
  __our_last=("")
  __status=("$_status") __in_trap=("") __is_new_command=(yes)
  [[ $_status == 0 || ${__pending-} ]] || ! __is_passed_over || __failed "$_status" "$_file" ""
  eval "$__undo"
  ((BASH_SUBSHELL)) || __read_subshells
  __follow_jobs
  [[ ! ${__pending-} || $_command == eval\ * ]] || __resolve_pending
  __undo=("") __last=("$_command")

  # Skip leading assignments to find the command. If there is none, use the last one's $(...).
  local _plain=${_command#exec } _value=
  while [[ ${_plain%%=*} == +([[:alnum:]_])?(+) && $_plain == *=* ]]; do
    _value=${_plain#*=}
    __drop_word
  done
  if [[ $_value && $_plain == ?(?([0-9\&])[\<\>]*) ]]; then
    _plain=
    [[ $_value != ?(\")\$\([!\(]* ]] || _plain=${_value#*\(} _plain=${_plain%\)*}
  fi
  local _is_work=yes _is_own=yes
  __is_own "$_file" || _is_own=
  ! __is_tool "$_plain" || _is_work=
  # This is how a function such as `module` returns its answer.
  [[ $_plain != false || ${FUNCNAME[1]-main} == main ]] || _is_work=
  if [[ $_plain == \(\ * ]] || { [[ $_is_work ]] && declare -F -- "${_plain%% *}" >/dev/null; }
  then
    _is_work=maybe
  fi

  __follow_pipe
  __follow_subshells
  [[ $_is_work ]] || __follow_writes
  [[ ! $_is_work ]] || { __follow_script && __watch_child_shell "${@:3}"; }
  __keep_hooks
  case $_is_own$_command in
    yesset\ *)
      [[ $_command != set\ +@(*([a-z])e|o\ errexit)* ]] || __mode=(ignore)
      [[ $_command != set\ -@(*([a-z])e|o\ errexit)* ]] || __mode=("$__usual")
      ;;
    yeswait | yeswait\ [\<\>]* | yeswait\ [0-9\&][\<\>]*)
      __shadow wait '{ __await_jobs || return; builtin wait; } 2>/dev/null'
      ;;
    yeswait\ *) __follow_wait ;;
    # The shell has to outlive the program to exit with an earlier failure's code.
    yesexec\ [!-\<\>\&0-9{]*)
      [[ ${__failure[2]-} != "$BASHPID" ]] || __shadow exec 'unset -f exec; "$@"; exit'
      ;;
  esac
  [[ $_command != set\ @(-*([a-zA-Z])E|-*o\ errtrace)* ]] || __inherited=("${__inherited}E")
  [[ $_command != set\ @(-*([a-zA-Z])T|-*o\ functrace)* ]] || __inherited=("${__inherited}T")
  if [[ $_command == trap\ * && ($_command == *\ @(ERR|err|DEBUG|RETURN)?(\ *) || ${__failure-}) ]]
  then
    source "$__here/own_traps.bash" && __shadow trap '{ __set_trap "$@"; } 2>/dev/null'
  fi
  [[ $_command != trap\ *\ @(EXIT|exit|0)?(\ *) ]] || __owns_exit=("$BASHPID")
  [[ $_command != @(?(p)kill?(all)\ |scancel\ |xargs\ *@(kill|scancel))* ||
    $_command == *\ -0\ * ]] || __follow_kill
  return 0
}

# Succeeds if the last program is a line of its own in the function that is still running. If that
# function is tested, as in `main || exit`, bash runs no ERR trap, yet the test sees only its end.
__is_passed_over() {
  [[ $__is_work == yes && ${FUNCNAME[2]-} ]] && __is_own "$_file" || return
  # A script's top level passes for a function at line 0. Bash 4.4 has that line under -c too.
  [[ ${BASH_LINENO[2]} != 0 || $- == *c* ]] || return
  [[ $(declare -f -- "${FUNCNAME[2]}") == *"  $__whole;"$'\n'* ]]
}

# Takes the first word off `_plain`, with all that its quotes and substitutions hold.
__drop_word() {
  local _open=. _passed _char
  while [[ $_plain ]]; do
    _passed=${_plain%%[\\\'\"\`\(\)\{\}\ ]*}
    _char=${_plain:${#_passed}:1} _plain=${_plain:${#_passed}+1}
    case ${_open: -1}$_char in
      .\ ) return ;;
      \'\' | \"\" | \`\` | \(\) | \{\}) _open=${_open%?} ;;
      \'? | \"\') ;;
      ?\\) _plain=${_plain:1} ;;
      \"[\(\{]) [[ $_passed != *\$ ]] || _open+=$_char ;;
      ?[\'\"\`\(\{]) _open+=$_char ;;
    esac
  done
}

# Evaluates code with globbing off and no error for an unset variable. Bash 4.4 has `local -`,
# but loses other options by it.
__eval_unchecked() {
  local _flags=$-
  set -f +u
  eval "$1"
  [[ $_flags == *f* ]] || set +f
  [[ $_flags != *u* ]] || set -u
}

# Defines the function $1 with the body $2 for one command, unless the text has such a function.
__shadow() {
  declare -F "$1" >/dev/null && return
  if [[ -o posix ]]; then # which allows no such function
    set +o posix
    __undo=("$__undo set -o posix;")
  fi
  # Under `set -e` the shell is to exit at the text's command, where the failure is seen.
  eval "function $1 { { $2; } || return \$?; }"
  export -fn "$1"
  __undo=("$__undo unset -f $1;")
}

# Runs after a command that failed where no `if`, `||` or `&&` tests it.
__failed() {
  local _code=$1 _file=$2 _codes=$3 _verdict= _caller=${FUNCNAME[1]-}
  [[ $_caller != __enter_err ]] || _caller=${FUNCNAME[2]-}
  __status=("$_code")
  [[ $__undo != *excused* && ! $__in_trap ]] && __counts "$__whole" || return 0
  [[ $__undo != *maybe\ killed* || $_code -le 128 ]] || return 0
  # shellcheck disable=SC2053  # it is a pattern
  __is_own "$_file" || [[ $_code != 127 && $__whole == $__runs_script && $_file != "$__here"/* ]] ||
    return 0
  if [[ $_code == 141 && $__undo == *pipefail* ]]; then # SIGPIPE: some reader left early
    __is_only_sigpipe=(yes)
    __set_exit_trap
    return 0
  fi
  ! __is_programs_failure || [[ $__is_setup && $_caller ]] || _verdict=note
  [[ $__last != ?([ef])grep\ * || $_codes != *(0\ )1 ]] || _verdict= # it only matched nothing
  [[ $__last != wait?(\ *) || $_code != @(127|130|138|140|143) ]] || _verdict=
  [[ ! $_verdict ]] || __tell_parent failed
  [[ ! $_verdict || $__last == wait?(\ *) ]] || __tell_shim "failed $__whole"
  # Functions such as `module` and `conda activate` are not written to stop at a failure.
  if [[ $__mode == stop && ! $_caller && ! -e ${DISPATCH_STOP_FILE-} ]]; then
    [[ $_code == 1 && $__last == @(*=*\$\(*grep\ *|\(\(*++*) ]] || _verdict=stop
  fi
  [[ $_verdict ]] || return 0
  __pending=("$_code" "$__whole" "$BASHPID" "$_verdict")
  # If this was the last command, an `exit 0` in the text's own EXIT trap would hide it.
  [[ $__owns_exit != "$BASHPID" || ! $(builtin trap -p EXIT) ]] || __set_exit_trap
}

# Succeeds if the failure, whose exit code is `_code`, can have been a program's.
__is_programs_failure() {
  if [[ $__last == return?(\ *) ]]; then
    [[ $_code == "$__read_code" ]]
  elif [[ $_code == 1 && $__last == *=*\$\(*grep\ * ]]; then
    [[ $__is_work ]] && __has_report failed
  else
    [[ $__is_work == yes ]] || { [[ $__is_work$__is_piped ]] && __has_report ran; }
  fi
}

# Acts on the pending failure, unless the next command reads its exit code to act on it.
__resolve_pending() {
  if [[ $_command == *@(\$\?|\$\{\?|PIPESTATUS)* || $_command == return ]] &&
    [[ $_command != @(@(echo|printf|trap)\ *|+([[:alnum:]_])\ \"+([[:alpha:]])?(:)\ *) ]] &&
    [[ $_command != return* || ${__pending[3]} != stop ]] && ! __is_only_printed; then
    __read_code=("$__pending") __pending=()
  elif [[ ${__pending[3]} == stop ]]; then
    __failure=("${__pending[@]}")
    __keep_exit_code
    builtin exit "$__pending"
  else
    __note
  fi
}

# Succeeds if the command keeps the exit code in a variable that the text does no more than print.
__is_only_printed() {
  local _name=${_command#local } _text _part _parts IFS=$';|&\n'
  [[ $_name == +([[:alnum:]_])=?(\")@(\$\?|\$\{PIPESTATUS\[0\]\})?(\") ]] || return
  __is_own "$_file" && __read_text || return
  __eval_unchecked '_parts=($_text)'
  for _part in "${_parts[@]}"; do
    [[ " $_part " == *[![:alnum:]_]"${_name%%=*}"[![:alnum:]_=]* ]] || continue
    [[ $_part == *([[:space:]]|then|else|do)@(echo|printf|local|\#)\ * ]] || return
  done
}

# Sets `_text` to the whole script or -c string.
__read_text() { _text=${BASH_EXECUTION_STRING-$(<"/proc/$$/fd/255")}; }

# Makes the pending failure this process's exit code, unless it has noted an earlier failure.
__note() {
  if __is_script; then
    __tell_shim "unhandled $__pending ${__pending[1]}"
  elif [[ ${__failure[2]-} != "$BASHPID" && ${__pending[2]} == "$BASHPID" ]]; then
    __failure=("${__pending[@]}")
    __set_exit_trap
    [[ ! $__is_listening ]] || __tell_parent "noted $__failure $BASHPID $!"
  fi
  __pending=()
}

# Puts __finish before the text's own EXIT trap. This is done only after a failure, since bash with
# an EXIT trap catches every signal, and the shim could not tell whether the text has a handler.
__set_exit_trap() {
  local _own=
  [[ $__owns_exit != "$BASHPID" ]] || _own=$(builtin trap -p EXIT)
  [[ $_own != *__finish* ]] || return 0
  eval "__own_exit=(${_own:-. . :})"
  __owns_exit=("$BASHPID")
  builtin trap '{ __finish $?; } 9>&2 2>/dev/null' EXIT
}

# Redefines `exit`, so that an `exit 0` in the text's own EXIT trap cannot hide the failure.
__keep_exit_code() {
  set +o posix
  exit() { builtin exit $((${1:-0} ? ${1:-0} : __failure)); }
}

# Runs at the exit: replaces code 0 with the noted failure's, and runs the text's own EXIT trap.
__finish() {
  local _code=$1
  builtin trap - DEBUG ERR
  set +eux
  exec 2>&9
  ((BASH_SUBSHELL)) || _status=$_code __read_subshells
  [[ $_code != 141 || ! ${__is_only_sigpipe-} ]] || _code=0
  if [[ $_code == 0 && ${__failure[2]-} == "$BASHPID" ]]; then
    _code=$__failure
    echo "dunscaith: exit code $_code was not handled: ${__failure[1]}" >&2
    __keep_exit_code
  elif [[ $_code != 0 && ${__own_exit[2]} != *\$\?* ]]; then
    [[ ! ${__pending-} ]] || __note
    [[ ${__failure[2]-} != "$BASHPID" ]] || __keep_exit_code
  fi
  (builtin exit "$_code")
  eval "${__own_exit[2]}"
  exit "$_code"
}

if [[ ${DISPATCH_BASH_ENV+set} ]]; then
  __restore_bash_env
  if [[ ${DISPATCH_TEXT-} ]]; then # shell.sh has made a script of the text of a -c
    BASH_EXECUTION_STRING=$DISPATCH_TEXT __flags=("${__flags}c")
    unset DISPATCH_TEXT
  fi
  # Only a manifest's `run` is started with -E and no -e.
  [[ $__flags != *E*c* || $__flags == *[eT]* ]] || __mode=(stop) __usual=(stop) __inherited=("")
  if [[ ${DISPATCH_SHELL-} ]]; then # as the sh that it stands for
    unset DISPATCH_SHELL
    shopt -s expand_aliases
    [[ /bin/sh -ef $BASH ]] || { shopt -s xpg_echo && set +B; }
  elif [[ -r ${BASH_ENV-} ]]; then
    source "$BASH_ENV"
  fi
else # the lines of a setup or a preparation have sourced this file
  __mode=(stop) __usual=(stop) __is_setup=(yes)
fi

set -ET
# With an ERR trap, bash would not become a text's only command, but stay as its parent.
__text=("${BASH_EXECUTION_STRING-;}")
__text=("${__text//\\$'\n'/}")
declare -A __traps=(
  [ERR]='{ __failed $? "${BASH_SOURCE[0]-}" "${PIPESTATUS[*]}" "$_"; } 2>/dev/null'
  [DEBUG]='{ __before $? "${BASH_SOURCE[0]-}" "$@" "$_" && : "$_"; } 2>/dev/null'
)
if [[ ${__text%$'\n'} == @(*[\;\|\($'\n']*|*@(source|.)\ *) ]]; then
  [[ $__is_setup ]] || __listen_to_subshells
  trap "${__traps[ERR]}" ERR
fi
trap "${__traps[DEBUG]}" DEBUG
[[ $__flags != *x* ]] || set -x
