# The part of failures.bash that follows a text into its subshells and the shells that it starts.

# Whether subshells can report on descriptor 254, what this subshell has written to it, what the
# parent has read from it, and whether the text has been searched for a loop in a pipeline.
__is_listening=("") __told=("") __reports=("") __has_read_text=("")

# Opens descriptor 254. A subshell's exit code does not say whether a program or a tool failed, so
# each subshell reports there: `ran`, `failed`, or `noted` with the code.
__listen_to_subshells() {
  { exec 254<> <(:); } 2>/dev/null && __is_listening=(yes) __last_job=("$!")
}

# Runs before each command. In a subshell it reports a program, and in the parent it sets the EXIT
# trap where a report could otherwise go unread.
__follow_subshells() {
  local _text
  if ((BASH_SUBSHELL)); then
    [[ $_is_work != yes ]] || __tell_parent ran
  elif [[ $__is_piped && $_is_work == maybe && $BASH_VERSINFO -lt 5 ]]; then
    __set_exit_trap # there a function in a pipe runs no EXIT trap, as a loop never does
  elif [[ $__is_piped && ! $__has_read_text ]]; then
    # If a pipeline with a loop is the text's last command, nothing else would read its report.
    __has_read_text=(yes)
    __read_text && [[ ${_text##*$'\n'} == *done* ]] &&
      [[ $_text == *@(\|*( )while|done*( )\|)* ]] && __set_exit_trap
  elif [[ ! $__is_piped && $_plain != \(\ * ]]; then
    __reports=("")
  fi
}

# Writes each report once. The pipe must not fill, so nested subshells write only `ran`, and
# that only into an empty pipe.
__tell_parent() {
  [[ $__is_listening && $BASH_SUBSHELL != 0 && $__told != *" $BASHPID$1"* ]] || return 0
  __told=("$__told $BASHPID$1")
  ((BASH_SUBSHELL == 1)) || { [[ $1 == ran ]] && ! read -t 0 -u 254; } || return 0
  [[ $1 != ran || $BASH_SUBSHELL != 1 ]] || set -- "ran 0 $BASHPID"
  echo "$1" >&254
}

# Reads the subshells' reports. A loop's subshell runs no EXIT trap, and so cannot exit with
# the code of a failure that it has noted. It was in the background if $! has changed since.
__read_subshells() {
  local _word _code _id _job IFS=' '
  [[ $__is_listening && $BASH_SUBSHELL == 0 ]] || return 0
  while read -t 0 -u 254 && read -r -u 254 _word _code _id _job; do
    __reports=("$__reports$_word")
    [[ $_word != ran || ! ${_reporters+set} ]] || _reporters+=" $_id"
    [[ $_word != noted ]] || __passed_over[_id]=$_code
    if [[ $_word == noted && $_job == "$!" && ${_status-} == 0 && ! ${__failure-}$__is_cut ]]; then
      __failure=("$_code" "a program in a loop" "$BASHPID")
      __set_exit_trap
    fi
  done
}

# Succeeds if a subshell has reported $1 since the command began. Only the top shell can know.
__has_report() {
  [[ $__is_listening && $BASH_SUBSHELL == 0 ]] || { [[ $__is_work ]]; return; }
  _status=$_code __read_subshells
  [[ $__reports == *$1* ]]
}

# If the command may start a shell, applies these checks there too, by BASH_ENV or by shell.sh.
# The list of shells is WATCHED_SHELLS of node/shell.py.
__watch_child_shell() {
  local _word=${_plain%%[[:space:]]*} _words=" $_plain " _first= _parts
  [[ $_plain != *\$?(\{)[@*0-9]* ]] || _words+="$* "
  [[ $_word != +([[:alnum:]_./~\"\$\{\}-]) || $_word == *\$?(\{)[1-9]* ]] ||
    __eval_unchecked "_word=$_word"
  [[ $_word != */* || ! -f $_word || ! -x $_word ]] || read -r -n 80 _first <"$_word"
  local _each=$_plain _line IFS=' '
  while [[ $_each == *\$* ]]; do # a variable may hold the shell or the script
    _each=${_each#*\$} _each=${_each#\{} _line=${_each%%[![:alnum:]_]*}[*]
    [[ $_line != [[:alpha:]_]* ]] || _words+="${!_line-} "
  done
  __eval_unchecked '_parts=(${_words//\"/})'
  for _each in "${_parts[@]}"; do # and a script's name may have no ending
    [[ $_each == */* && -f $_each && -x $_each ]] && read -r -n 80 _line <"$_each" || continue
    [[ $_line != '#!'*sh?(\ *) ]] || _words+='sh '
  done
  [[ $_first == '#!'*sh?(\ *) || $_word == ?(\")\$\(* ||
    $_words == *[/\ .]@(sh|bash|dash|zsh|ksh|ash|csh|tcsh)[\ \"\']* ]] || return 0
  if [[ $_word == +([[:alnum:]_./-]) && $(type -t -- "$_word") == file ]] &&
    [[ $_first != '#!'*bash* && (${_word##*/} != bash || $_words == *\&*wait*) ]]; then
    if [[ $_command != exec\ * ]]; then
      __shadow "$_word" "__through_shell_sh $BASHPID $_word \"\$@\""
    elif [[ ! ${__failure-} ]]; then
      __shadow exec '__through_shell_sh 0 "$@"'
    fi
  else
    export DISPATCH_BASH_ENV=${BASH_ENV-} BASH_ENV=$__here/failures.bash
    __undo=("$__undo __restore_bash_env;")
  fi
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
