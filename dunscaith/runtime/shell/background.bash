# The part of failures.bash that sees a program fail in the background.

# The programs there, each with its id, and the id of the last.
__jobs=() __last_job=("") __has_piped_job=("")
# The ids of those whose end says nothing, as after a `kill`, and of those that a pkill may mean.
__excused=(" ") __maybe_killed=(" ")
# By id, the exit code that a loop has passed over.
__passed_over=()
__compound=('@(\(|\{|for|while|until|if)')

# Remembers the last command if it has put a program in the background.
__follow_jobs() {
  local _job
  __loosely '_job=$!'
  [[ $_job != "$__last_job" ]] || return 0
  if [[ $__last == *[\<\>]\(* ]]; then
    __excused=("$__excused$_job ")
  elif [[ $__is_work ]]; then
    __jobs+=("$_job $__whole")
    [[ $__undo != *pipefail* ]] || __has_piped_job=(yes)
  elif [[ $(type -t -- "${__last%% *}") == file && $(jobs %% 2>&1) != *\ \ $__compound\ * ]]; then
    __excused=("$__excused$_job ")
  else # a group or a loop, which was not seen
    __jobs+=("$_job ... &")
  fi
  __last_job=("$_job")
}

# Notes the programs in the background that failed, of which `wait` says nothing. Takes their ids.
__await_jobs() {
  local _job _code
  for _job; do
    [[ " ${__jobs[*]-}" == *" $_job "* ]] || __jobs+=("$_job ... &")
  done
  for _job in ${__jobs[@]+"${__jobs[@]}"}; do
    _code=0
    builtin wait "${_job%% *}" 2>/dev/null || _code=$?
    ((_code)) || { __hear; _code=${__passed_over[${_job%% *}]-0}; }
    ((_code)) || continue
    ! kill -0 "${_job%% *}" 2>/dev/null || return "$_code" # a trap has ended the wait
    if ((_code > 128 || _code < 0)); then # a trap may have come just as the job ended
      builtin wait "${_job%% *}" 2>/dev/null && continue
      _code=$?
      [[ $__maybe_killed != *" ${_job%% *} "* && $_code -gt 0 ]] || continue
    fi
    [[ $__excused != *" ${_job%% *} "* ]] || continue
    [[ $_code == @(127|130|143) || $__mode == ignore ]] ||
      __pending=("$_code" "${_job#* }" "$BASHPID")
    [[ ! ${__pending-} ]] || __note
  done
  __jobs=()
}

# Sets `__ids` to the processes that a kill or a wait names. Fails unless they are plain.
__find_ids() {
  local __words=${_command#* }
  __words=${__words%% [0-9\&][\<\>]*} __words=${__words%% [\<\>]*}
  [[ $__words != *[\(\`=]* && $__words != *\$?(\{)[@*0-9]* ]] || return
  __loosely "__ids=($__words)"
  [[ $_command != kill\ * || ${__ids-} != -[sn] ]] || __ids=("${__ids[@]:2}")
  local IFS=' '
  [[ $_command != kill\ * || ${__ids-} != -* ]] || __ids=("${__ids[@]:1}")
  [[ ${__ids[*]-} == +([0-9 ]) ]]
}

__follow_kill() {
  local __ids IFS=' '
  if [[ $_command == kill\ * ]] && __find_ids; then
    __excused=("$__excused${__ids[*]} ")
  else
    __ids=("$(jobs -pr)") __maybe_killed=("$__maybe_killed${__ids//$'\n'/ } ")
  fi
}

# Sees to a wait with ids, which tells only of the last, and may be for one that was killed.
__follow_wait() {
  local __ids _each
  __find_ids || return 0
  [[ $__excused != *" ${__ids[-1]} "* ]] || __undo=("$__undo : excused;")
  [[ $__maybe_killed != *" ${__ids[-1]} "* ]] || __undo=("$__undo : maybe killed;")
  for _each in "${!__jobs[@]}"; do # the text gets this one's code, so a later wait passes it over
    [[ ${__jobs[_each]%% *} != "${__ids[-1]}" ]] || unset '__jobs[_each]'
  done
  ((${#__ids[@]} < 2)) ||
    __shadow wait 'local __jobs=(); __await_jobs "${@:1:$#-1}" && builtin wait "${!#}"'
}
