# The part of failures.bash that sees a program fail in the background.

# Each background program as "PID COMMAND", the last $!, and whether any of them is a pipeline.
__jobs=() __last_job=("") __has_piped_job=("")
# The PIDs whose exit code is ignored, as after a `kill`, and the PIDs that a pkill may have hit.
__excused=(" ") __maybe_killed=(" ")
# By PID, the exit code that a loop has passed over.
__passed_over=()
__compound=('@(\(|\{|for|while|until|if)')

# Remembers the last command if it has put a program in the background.
__follow_jobs() {
  local _job
  __eval_unchecked '_job=$!'
  [[ $_job != "$__last_job" ]] || return 0
  if [[ $__last == *[\<\>]\(* ]]; then
    __excused=("$__excused$_job ")
  elif [[ $__is_work ]]; then
    __jobs+=("$_job $__whole")
    __tell_shim background
    [[ $__undo != *pipefail* ]] || __has_piped_job=(yes)
  elif [[ $(type -t -- "${__last%% *}") == file && $(jobs %% 2>&1) != *\ \ $__compound\ * ]]; then
    __excused=("$__excused$_job ")
  else # a group or a loop, which was not seen
    __jobs+=("$_job ... &")
  fi
  __last_job=("$_job")
}

# Waits for these PIDs and the known jobs, and notes a failure, which a bare `wait` would drop.
__await_jobs() {
  local _job _code
  for _job; do
    [[ " ${__jobs[*]-}" == *" $_job "* ]] || __jobs+=("$_job ... &")
  done
  for _job in ${__jobs[@]+"${__jobs[@]}"}; do
    _code=0
    builtin wait "${_job%% *}" 2>/dev/null || _code=$?
    ((_code)) || { __read_subshells; _code=${__passed_over[${_job%% *}]-0}; }
    ((_code)) || continue
    ! kill -0 "${_job%% *}" 2>/dev/null || return "$_code" # a trap has ended the wait
    if ((_code > 128 || _code < 0)); then # a trap may have come just as the job ended
      builtin wait "${_job%% *}" 2>/dev/null && continue
      _code=$?
      [[ $__maybe_killed != *" ${_job%% *} "* && $_code -gt 0 ]] || continue
    fi
    [[ $__excused != *" ${_job%% *} "* ]] || continue
    [[ $_code == @(127|130|143) ]] || ! __counts "$_job" ||
      __pending=("$_code" "${_job#* }" "$BASHPID")
    [[ ! ${__pending-} ]] || __note
  done
  __jobs=()
}

# Sets `__ids` to the processes that a kill or a wait names. Fails unless they are plain PIDs.
__find_ids() {
  local __words=${_command#* }
  __words=${__words%% [0-9\&][\<\>]*} __words=${__words%% [\<\>]*}
  [[ $__words != *[\(\`=]* && $__words != *\$?(\{)[@*0-9]* ]] || return
  __eval_unchecked "__ids=($__words)"
  [[ $_command != kill\ * || ${__ids-} != -[sn] ]] || __ids=("${__ids[@]:2}")
  local IFS=' '
  [[ $_command != kill\ * || ${__ids-} != -* ]] || __ids=("${__ids[@]:1}")
  [[ ${__ids[*]-} == +([0-9 ]) ]]
}

# Remembers the jobs that the text is about to kill, whose deaths are then no failures.
__follow_kill() {
  local __ids IFS=' '
  if [[ $_command == kill\ * ]] && __find_ids; then
    __excused=("$__excused${__ids[*]} ")
  else
    __ids=("$(jobs -pr)") __maybe_killed=("$__maybe_killed${__ids//$'\n'/ } ")
  fi
}

# Handles `wait PID...`, which returns only the last PID's code, and may name a killed job.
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
