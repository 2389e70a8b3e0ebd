# Lets a text's own traps run beside those of failures.bash, which they would replace.
# That file reads this one when the text is about to set such a trap.

# Replaces the builtin `trap`, and chains the text's ERR or DEBUG action behind ours.
__set_trap() {
  [[ ${1-} != -- ]] || shift
  if [[ ${1--p} == -[lp]* || $1 == *__leave_trap* ]]; then # it shows a trap, or puts one back
    builtin trap "$@"
    return
  fi
  local _action=- _name _depth
  (($# < 2)) || { _action=$1 && shift; }
  __find_depth 3
  local _own="then { __return_status && :; } 2>/dev/null; $_action"$'\n'
  local _leave='{ __leave_trap; } 2>/dev/null'
  for _name in "${@^^}"; do
    if [[ $_name == RETURN && $_action != ?(-) ]]; then
      builtin trap -- "case \${FUNCNAME-}:\$__inherited in __*) ;; ${FUNCNAME[2]-}:* | *:*T*) \
$_action"$'\n'";; esac" RETURN
    elif [[ $_name != @(ERR|DEBUG) ]]; then
      builtin trap -- "$_action" "$_name" || return
    elif [[ $_action == ?(-) || $_action == "${__traps[$_name]}" ]]; then
      builtin trap -- "${__traps[$_name]}" "$_name"
    elif [[ $_name == ERR ]]; then
      builtin trap -- "if ${__traps[ERR]/__failed/__enter_err $_depth}; $_own fi; $_leave" ERR
    else
      builtin trap -- "${__traps[DEBUG]}; if { __enter_debug $_depth; } 2>/dev/null; $_own $_leave; fi" DEBUG
    fi
  done
  [[ ${__failure[2]-} != "$BASHPID" ]] || __set_exit_trap
}

# __enter_err and __enter_debug succeed if the text's trap is due. $1 is the depth where it was set.
__enter_err() {
  __in_trap=("")
  __failed "${@:2}"
  __in_trap=("${#FUNCNAME[@]}")
  __is_due E "$1"
}

__enter_debug() {
  [[ $__is_new_command ]] && __is_due T "$1" || return
  __in_trap=("${#FUNCNAME[@]}")
}

__leave_trap() { __in_trap=(""); }

# Succeeds if the text's trap would run here without our `set -ET`, which makes functions and
# subshells inherit it. Takes the flag, E or T, and the depth at which the trap was set.
__is_due() {
  local _depth
  __find_depth 3
  [[ $__inherited == *$1* ]] || ((_depth <= $2))
}

# Sets `_depth` to the number of enclosing functions and subshells, less $1 functions of ours.
__find_depth() {
  local _name
  _depth=$BASH_SUBSHELL
  for _name in "${FUNCNAME[@]:$1}"; do
    [[ $_name == @(main|source) ]] || _depth=$((_depth + 1))
  done
}

__return_status() { return "$__status"; }
