# Keeps a shell from hiding a failure that its text does not handle. Bash reads this file before a
# job's text, and it works through two traps, so that the text itself is never parsed or changed.
# docs/reference/shells.md has the rule.
#
# It must leave the text's own state alone. So it uses no =~, which would replace BASH_REMATCH, and
# keeps its variables in arrays, which `set -a` cannot export. It has been run in bash 4.4 and 5.2.

{ __flags=("$-") && set +x; } 2>/dev/null
__here=("${BASH_SOURCE[0]%/*}")
# `stop` at a failure, `note` it for the exit code, or `ignore` it.
__mode=(note) __usual=(note) __is_setup=("")
# The last command, and the whole of its pipe.
__seen=("") __last=("") __whole=("")
# Whether that pipe has a program, whether a reader leaves it early, and whether it goes on.
__is_work=("") __is_cut=("") __is_writer=("")
# Each has an exit code and a command: a failure that the next command may yet handle, and the
# first that none did.
__pending=() __failure=()
# The lines that take back what was changed for the last command.
__undo=("")
# The programs in the background, and the ids of those whose end says nothing, as after a `kill`.
__jobs=() __excused=(" ")
__last_job=("") __has_piped_job=("") __owns_exit=("$$")
# For the text's own traps: the exit code that they see, the command for which one is running,
# whether the text has asked for `set -E` or `set -T`, and whether a command of its own is next.
__status=(0) __in_trap=("") __inherited=("$__flags") __is_new_command=("")
# A command that runs a program's script, as the files of `activate` and `module` do not.
__runs_script=('*@(.py|.sh|python*([0-9.]) -m|torchrun|srun|mpirun|deepspeed|accelerate)?( *)')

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
  sstat unalias uptime whoami; do
  __tools[/$__each]=yes
done

__is_tool() {
  local word=${1%% *}
  [[ ! $word || $word == '(('* ]] && return
  word=/${word##*/}
  [[ ${__tools[$word]-} ]] || return
  case $word in
    /conda | /mamba | /micromamba) [[ ${1#* } != run\ * ]] ;;
    /numactl) [[ $1 == *\ @(-[Hs]|--hardware|--show)?(\ [0-9\>]*) && $1 != *python* ]] ;;
    /xargs) [[ $1 != *@(python|.py|.sh)* ]] ;;
    /env | /command | /eval) [[ $1 != *\ * || ${1#* } == @(-[vV0]|[0-9\>])* ]] ;;
  esac
}

# Succeeds for a reader that may leave before its input ends, so that its writer fails.
__leaves_early() {
  case $1 in
    head | head\ * | */head\ * | read | read\ * | true | : | yes | yes\ * | cmp\ *) ;;
    *grep\ *) [[ $1 == *\ -*([a-zA-Z])[qml]* || $1 == *\ --@(quiet|silent|max-count)* ]] ;;
    sed\ *) [[ $1 == *[0-9/\;{\ ][qQ]?([\ \;\}\'\"]*) ]] ;;
    awk\ * | [gm]awk\ *) [[ $1 == *exit* ]] ;;
    *) false ;;
  esac
}

# Succeeds for the text itself, as against a file that it has sourced.
__is_own() { [[ $1 == @(|environment|main|/dev/fd/9|"$0") ]]; }

# Runs before each command. Takes the last exit code, the command's file, and the text's arguments.
__before() {
  local status=$1 file=$2 command=$BASH_COMMAND
  # Bash comes here for this file's own commands too, and again for one whose ERR trap is due.
  local seen=$__seen
  __seen=("$command") __is_new_command=("")
  [[ $file != "$__here"/*.bash && $command != "$__in_trap" ]] || return 0
  [[ $status == 0 || $command != "$seen" ]] || return 0
  __status=("$status") __in_trap=("") __is_new_command=(yes)
  # Bash sets a script's $0 only after it has read this file.
  [[ ! ${DISPATCH_TEXT_NAME+set} ]] || { BASH_ARGV0=$DISPATCH_TEXT_NAME && unset DISPATCH_TEXT_NAME; }
  eval "$__undo"
  __follow_jobs
  [[ ! ${__pending-} ]] || __settle
  [[ ! ${__failure-} || $__last != trap\ * ]] || __arm
  __undo=("") __last=("$command")

  # Variables that it sets do not say what a command is, but the substitution that fills one does.
  local plain=${command#exec } value=
  while [[ ${plain%%=*} == +([[:alnum:]_])?(+) && $plain == *=* ]]; do
    value=${plain#*=}
    __drop_word
  done
  if [[ $value && $plain == ?(?([0-9\&])[\<\>]*) ]]; then
    plain=
    [[ $value != ?(\")\$\([!\(]* ]] || plain=${value#*\(} plain=${plain%\)*}
  fi
  local is_work=yes is_own=yes
  __is_own "$file" || is_own=
  ! __is_tool "$plain" || is_work=
  # This is how a function such as `module` returns its answer.
  [[ $plain != false || ${FUNCNAME[1]-main} == main ]] || is_work=

  __follow_pipe
  [[ ! $is_work ]] || __pass_on "${@:3}"
  case $is_own$command in
    yesset\ *)
      [[ $command != set\ +@(*([a-z])e|o\ errexit)* ]] || __mode=(ignore)
      [[ $command != set\ -@(*([a-z])e|o\ errexit)* ]] || __mode=("$__usual")
      ;;
    yeswait) __shadow wait '__await_jobs $(jobs -p) || return; builtin wait' ;;
    yeswait\ *) __follow_wait ;;
    # The shell has to outlive the program to exit with an earlier failure's code.
    yesexec\ [!-\<\>\&0-9{]*)
      [[ ${__failure[2]-} != "$BASHPID" ]] || __shadow exec 'unset -f exec; "$@"; exit'
      ;;
  esac
  [[ $command != set\ @(-*([a-zA-Z])E|-*o\ errtrace)* ]] || __inherited=("${__inherited}E")
  [[ $command != set\ @(-*([a-zA-Z])T|-*o\ functrace)* ]] || __inherited=("${__inherited}T")
  if [[ $command == trap*\ @(ERR|DEBUG)?(\ *) ]]; then
    source "$__here/own_traps.bash" && __shadow trap '__set_trap "$@"'
  fi
  [[ $command != trap\ *\ @(EXIT|exit|0)?(\ *) ]] || __owns_exit=("$BASHPID")
  [[ $command != ?(p)kill?(all)\ * || $command == *\ -0\ * ]] || __follow_kill
  return 0
}

# Takes the first word off `plain`, with all that its quotes and substitutions hold.
__drop_word() {
  local open=. passed char
  while [[ $plain ]]; do
    passed=${plain%%[\\\'\"\`\(\)\{\}\ ]*}
    char=${plain:${#passed}:1} plain=${plain:${#passed}+1}
    case ${open: -1}$char in
      .\ ) return ;;
      \'\' | \"\" | \`\` | \(\) | \{\}) open=${open%?} ;;
      \'? | \"\') ;;
      ?\\) plain=${plain:1} ;;
      \"[\(\{]) [[ $passed != *\$ ]] || open+=$char ;;
      ?[\'\"\`\(\{]) open+=$char ;;
    esac
  done
}

# Sets `__ids` to the processes that a kill or a wait names. Fails unless they are plain.
__find_ids() {
  local __words=${command#* }
  __words=${__words%% [0-9\&][\<\>]*} __words=${__words%% [\<\>]*}
  [[ $__words != *[\(\`=]* && $__words != *\$?(\{)[@*0-9]* ]] || return
  eval "__ids=($__words)"
  [[ $command != kill\ * || ${__ids-} != -* ]] || __ids=("${__ids[@]:1}")
  [[ ${__ids[*]-} == +([0-9 ]) ]]
}

__follow_kill() {
  local __ids
  [[ $command == kill\ * ]] && __find_ids || __ids=("$(jobs -pr)")
  __excused=("$__excused${__ids[*]//$'\n'/ } ")
}

# Sees to a wait with ids, which tells only of the last, and may be for one that was killed.
__follow_wait() {
  local __ids
  __find_ids || return 0
  [[ $__excused != *" ${__ids[-1]} "* ]] || __undo=("$__undo : excused;")
  ((${#__ids[@]} < 2)) ||
    __shadow wait 'local __jobs=(); __await_jobs "${@:1:$#-1}" && builtin wait "${!#}"'
}

# Turns pipefail on for a pipe in which a program writes and no reader leaves early.
__follow_pipe() {
  # While bash starts a pipe's members, it holds two ends of each one's output and one of its input.
  local ends=0 each
  for each in 3 4 5 6 7 8 9; do
    if [[ $command == exec*\ $each[\<\>]* ]]; then
      __own_files[each]=yes
    elif [[ ! -e /dev/fd/$each ]]; then
      __own_files[each]=
    elif [[ -p /dev/fd/$each && ! ${__own_files[each]-} ]]; then
      ends=$((ends + 1))
    fi
  done
  if ((ends % 2 == 0)); then
    __is_work=("") __is_cut=("") __whole=("$command")
  elif [[ $__is_writer ]]; then
    __whole=("$__whole | $command")
  else # a group or a loop writes, which was not seen
    __is_work=(yes) __is_cut=("") __whole=("... | $command")
  fi
  __is_work=("${__is_work:-$is_work}") __is_writer=("")
  if ((!ends)); then
    [[ ! $__has_piped_job || $command != wait?(\ *) || -o pipefail ]] || __set_pipefail
    return 0
  fi
  ((ends < 2)) || __is_writer=(yes)
  if ((ends != 2)) || [[ $plain == yes* ]]; then ! __leaves_early "$plain" || __is_cut=(yes); fi
  [[ ! -o pipefail ]] || return 0
  if [[ $__is_writer && $plain == ?([ef])grep\ * ]]; then # to match nothing is no failure
    __shadow "${plain%% *}" "command ${plain%% *} \"\$@\" || ((\$? == 1))"
  fi
  if [[ ! $__is_cut ]] && [[ $__is_work || $__mode$BASH_SUBSHELL${FUNCNAME[2]-} == stop0 ]]; then
    __set_pipefail
  fi
}

__set_pipefail() {
  set -o pipefail
  __undo=("$__undo set +o pipefail;")
}

# Has a shell that the command starts hide no failure either.
__pass_on() {
  local - word=${plain%%[[:space:]]*} words=" $plain " first=
  set +u
  [[ $plain != *\$?(\{)[@*0-9]* ]] || words+="$* "
  [[ $word != +([[:alnum:]_./~\"\$\{\}-]) ]] || eval "word=$word"
  [[ $word != */* || ! -f $word || ! -x $word ]] || read -r -n 80 first <"$word"
  [[ $first == '#!'*sh?(\ *) || $words == *[/\ .]?(a|ba|da|z|k|c|tc)sh[\ \"\']* ]] || return 0
  if [[ $word == +([[:alnum:]_./-]) && $(type -t -- "$word") == file ]] &&
    [[ $first != '#!'*bash* && (${word##*/} != bash || $words == *\&*wait*) ]]; then
    if [[ $command != exec\ * ]]; then
      __shadow "$word" "__through_shell_sh $BASHPID $word \"\$@\""
    elif [[ ! ${__failure-} ]]; then
      __shadow exec '__through_shell_sh 0 "$@"'
    fi
  else
    export DISPATCH_BASH_ENV=${BASH_ENV-} BASH_ENV=$__here/failures.bash
    __undo=("$__undo __restore_bash_env;")
  fi
}

# Puts a function in a program's place for one command, unless the text has such a function.
__shadow() {
  declare -F "$1" >/dev/null && return
  eval "function $1 { { local -; set +x; } 2>/dev/null; $2; }"
  export -fn "$1"
  __undo=("$__undo unset -f $1;")
}

# Runs a command through shell.sh. In the background it stays the process that $! names.
__through_shell_sh() {
  [[ $1 == "$BASHPID" ]] || builtin exec "$BASH" -p "$__here/shell.sh" /dev/null "${@:2}"
  "$BASH" -p "$__here/shell.sh" /dev/null "${@:2}"
}

__restore_bash_env() {
  [[ ${DISPATCH_BASH_ENV+set} ]] || return 0
  BASH_ENV=$DISPATCH_BASH_ENV
  [[ $BASH_ENV ]] || unset BASH_ENV
  unset DISPATCH_BASH_ENV
}

# Remembers the last command if it has put a program in the background.
__follow_jobs() {
  local flags=$- job
  set +u
  job=$!
  [[ $flags != *u* ]] || set -u
  [[ $job != "$__last_job" ]] || return 0
  if [[ $__last == *[\<\>]\(* ]]; then
    __excused=("$__excused$job ")
  elif [[ $__is_work ]]; then
    __jobs+=("$job $__whole")
    [[ $__undo != *pipefail* ]] || __has_piped_job=(yes)
  elif [[ $(type -t -- "${__last%% *}") == file ]]; then
    __excused=("$__excused$job ")
  else # a group or a loop, which was not seen
    __jobs+=("$job ... &")
  fi
  __last_job=("$job")
}

# Notes the programs in the background that failed, of which `wait` says nothing. Takes their ids.
__await_jobs() {
  local job code
  for job; do
    [[ " ${__jobs[*]-}" == *" $job "* ]] || __jobs+=("$job ... &")
  done
  for job in ${__jobs[@]+"${__jobs[@]}"}; do
    builtin wait "${job%% *}" 2>/dev/null && continue
    code=$?
    ! kill -0 "${job%% *}" 2>/dev/null || return "$code" # a trap has ended the wait
    [[ $__excused != *" ${job%% *} "* ]] || continue
    [[ $code == @(127|130|143) || $__mode == ignore ]] || __pending=("$code" "${job#* }" "$BASHPID")
    [[ ! ${__pending-} ]] || __note
  done
  __jobs=()
}

# Runs after a command that failed where no `if`, `||` or `&&` tests it.
__failed() {
  local code=$1 file=$2 codes=$3 verdict= caller=${FUNCNAME[1]-}
  [[ $caller != __enter_err ]] || caller=${FUNCNAME[2]-}
  __seen=("") __status=("$code")
  [[ $__undo != *excused* && $__mode != ignore && ! $__in_trap ]] || return 0
  # shellcheck disable=SC2053  # it is a pattern
  __is_own "$file" || [[ $code != 127 && $__whole == $__runs_script && $file != "$__here"/* ]] ||
    return 0
  if [[ $code == 141 && $__undo == *pipefail* ]]; then # SIGPIPE: some reader left early
    __is_only_sigpipe=(yes)
    __arm
    return 0
  fi
  [[ ! $__is_work || ($__is_setup && $caller) ]] || verdict=note
  [[ $__last != ?([ef])grep\ * || $codes != *(0\ )1 ]] || verdict= # it only matched nothing
  [[ $__last != wait?(\ *) || $code != @(127|130|138|140|143) ]] || verdict=
  # Functions such as `module` and `conda activate` are not written to stop at a failure.
  if [[ $__mode == stop && ! $caller && ! -e ${DISPATCH_STOP_FILE-} ]]; then
    [[ $code == 1 && $__last == @(*=*\$\(*grep\ *|\(\(*++*) ]] || verdict=stop
  fi
  [[ ! $verdict ]] || __pending=("$code" "$__whole" "$BASHPID" "$verdict")
}

# Acts on the pending failure, unless the next command reads its exit code to act on it.
__settle() {
  if [[ $command == *@(\$\?|\$\{\?|PIPESTATUS)* && $command != @(echo|printf|return|trap)\ * ]] &&
    ! __is_only_printed; then
    __pending=()
  elif [[ ${__pending[3]} == stop ]]; then
    exit "$__pending"
  else
    __note
  fi
}

# Succeeds if the command keeps the exit code in a variable that the text does no more than print.
__is_only_printed() {
  local - name=${command#local } text=$__text part IFS=$';|&\n'
  [[ $name == +([[:alnum:]_])=?(\")@(\$\?|\$\{PIPESTATUS\[0\]\})?(\") ]] && __is_own "$file" || return
  [[ ${BASH_EXECUTION_STRING-} ]] || text=$(<"/proc/$$/fd/255") || return
  set -f
  for part in $text; do
    [[ " $part " == *[![:alnum:]_]"${name%%=*}"[![:alnum:]_=]* ]] || continue
    [[ $part == *([[:space:]]|then|else|do)@(echo|printf|local|\#)\ * ]] || return
  done
}

__note() {
  [[ ${__failure[2]-} == "$BASHPID" || ${__pending[2]} != "$BASHPID" ]] || {
    __failure=("${__pending[@]}")
    __arm
  }
  __pending=()
}

# Puts __finish before the text's own EXIT trap. That waits for a failure, since bash with an EXIT
# trap catches every signal, and the shim could not tell any more whether the text has a handler.
__arm() {
  local own=
  [[ $__owns_exit != "$BASHPID" ]] || own=$(builtin trap -p EXIT)
  [[ $own != *__finish* ]] || return 0
  eval "__own_exit=(${own:-. . :})"
  __owns_exit=("$BASHPID")
  builtin trap '{ __finish $?; } 9>&2 2>/dev/null' EXIT
}

__finish() {
  local code=$1
  builtin trap - DEBUG ERR
  set +ex
  exec 2>&9
  [[ $code != 141 || ! ${__is_only_sigpipe-} ]] || code=0
  if [[ $code == 0 && ${__failure[2]-} == "$BASHPID" ]]; then
    code=$__failure
    echo "dunscaith: exit code $code was not handled: ${__failure[1]}" >&2
  fi
  (exit "$code")
  eval "${__own_exit[2]}"
  exit "$code"
}

# By number, the open files that belong to no pipe of the text.
__own_files=()
for __each in 3 4 5 6 7 8 9; do
  [[ ! -e /dev/fd/$__each ]] || __own_files[__each]=yes
done
unset __each

if [[ ${DISPATCH_BASH_ENV+set} ]]; then
  __restore_bash_env
  if [[ ${DISPATCH_TEXT-} ]]; then # shell.sh has made a script of the text of a -c
    BASH_EXECUTION_STRING=$DISPATCH_TEXT __flags=("${__flags}c")
    unset DISPATCH_TEXT
  fi
  # Only a manifest's `run` is started with -E and no -e.
  [[ $__flags != *E*c* || $__flags == *e* ]] || __mode=(stop) __usual=(stop) __inherited=("")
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
[[ ${__text%$'\n'} != @(*[\;\|\($'\n']*|*@(source|.)\ *) ]] || trap "${__traps[ERR]}" ERR
trap "${__traps[DEBUG]}" DEBUG
[[ $__flags != *x* ]] || set -x
