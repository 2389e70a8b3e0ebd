# The part of failures.bash that sees a program fail in the background.

# Each background program as "PID COMMAND", the last $!, and whether any of them is a pipeline.
__jobs=() __last_job=("") __has_piped_job=("")
# The PIDs whose exit code is ignored, as after a `kill`, and the PIDs that a pkill may have hit.
__excused=(" ") __maybe_killed=(" ")
# By PID, the exit code that a loop has passed over.
__passed_over=()
# The PIDs of the jobs that bash listed when $! last changed.
__listed=(" ")

# Remembers the jobs that have started since the last command. A group, a loop or a list with `&&`
# goes into the background with no DEBUG trap, so there may be several.
__follow_jobs() {
  local _job _rest _entry _id _ids=" " IFS=' '
  __eval_unchecked '_job=$!'
  [[ $_job != "$__last_job" ]] || return 0
  _rest=$'\n'$(jobs -l)
  while [[ $_rest == *$'\n['[0-9]*\]* ]]; do
    _rest=${_rest#*$'\n['[0-9]*\]?} _entry=${_rest%%$'\n['[0-9]*}
    _id=${_entry%%$'\n'*}
    [[ $_entry != *$'\n'*\ \ \|\ * ]] || _id=${_entry%  | *} _id=${_id##*$'\n'} # a pipeline's last
    _id=${_id#"${_id%%[0-9]*}"} _id=${_id%%[!0-9]*} _ids+="$_id "
    [[ $__listed == *" $_id "* ]] || __add_job "$_id" "${_entry% &}"
  done
  # A group that has ended may be known only by its report. From 5.0 on, bash keeps no exit code of
  # one that ran in the foreground, so it does no harm to wait for that too.
  for _id in $_reporters; do
    [[ $BASH_VERSINFO -lt 5 || "$__listed$_ids$_job " == *" $_id "* ]] || __jobs+=("$_id ... &")
  done
  __last_job=("$_job") __listed=("$_ids")
  [[ $_ids != *" $_job "* ]] || return 0
  # Bash lists no job that it has forgotten, and no pipeline that it is still starting.
  if [[ $__is_writer ]] || __is_followed_by_ampersand; then
    __add_job "$_job" "  $__last"
  elif [[ $__last == *[\<\>]\(* ]]; then
    __excused=("$__excused$_job ")
  else
    __add_job "$_job" ""
  fi
}

# Takes a job's PID and its text. Only a job that is surely the last command can be a tool.
__add_job() {
  if [[ $__is_work ]]; then
    __jobs+=("$1 $__whole")
    __tell_shim background
    [[ $__undo != *pipefail* ]] || __has_piped_job=(yes)
  elif [[ $2 == *\ ?(\|)\ "$__last" ]]; then
    __excused=("$__excused$1 ")
  else
    __jobs+=("$1 ... &")
  fi
}

# Succeeds if the text puts the last command in the background, however it spaces the words.
__is_followed_by_ampersand() {
  local _text
  __read_text && [[ ${_text//[[:space:]\\]/}. == *"${__last//[[:space:]\\]/}&"[!\&\>]* ]]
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
