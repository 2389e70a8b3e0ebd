# Lets a text's own ERR and DEBUG traps run after those of failures.bash, which they would replace.
# That file reads this one when the text is about to set such a trap.

# Stands for the builtin `trap`.
__set_trap() {
  [[ $1 != -- ]] || shift
  if [[ $1 == -[lp]* || $1 == *__leave_trap* ]]; then # it shows a trap, or puts one back
    builtin trap "$@"
    return
  fi
  local action=- name depth
  (($# < 2)) || { action=$1 && shift; }
  __find_depth 3
  local own="then { __return_status && :; } 2>/dev/null; $action"$'\n'
  local leave='{ __leave_trap; } 2>/dev/null'
  for name; do
    if [[ $name != @(ERR|DEBUG) ]]; then
      builtin trap -- "$action" "$name" || return
    elif [[ $action == ?(-) || $action == "${__traps[$name]}" ]]; then
      builtin trap -- "${__traps[$name]}" "$name"
    elif [[ $name == ERR ]]; then
      builtin trap -- "if ${__traps[ERR]/__failed/__enter_err $depth}; $own fi; $leave" ERR
    else
      builtin trap -- "${__traps[DEBUG]}; if { __enter_debug $depth; } 2>/dev/null; $own $leave; fi" DEBUG
    fi
  done
}

# These two succeed where the text's trap is due. They take the depth at which it was set.
__enter_err() {
  __in_trap=("")
  __failed "${@:2}"
  __in_trap=("$BASH_COMMAND") __seen_in_trap=("")
  __is_due E "$1"
}

__enter_debug() {
  [[ $__is_new_command ]] && __is_due T "$1" || return
  __in_trap=("$BASH_COMMAND") __seen_in_trap=("$__seen")
}

__leave_trap() { __in_trap=("") __seen=("$__seen_in_trap"); }

# Our `set -ET` hands a trap down to functions and subshells, which the text may not have asked for.
__is_due() {
  local depth
  __find_depth 3
  [[ $__inherited == *$1* ]] || ((depth <= $2))
}

# Sets `depth` to the number of functions and subshells, but for so many functions of ours.
__find_depth() {
  local name
  depth=$BASH_SUBSHELL
  for name in "${FUNCNAME[@]:$1}"; do
    [[ $name == @(main|source) ]] || depth=$((depth + 1))
  done
}

__return_status() { return "$__status"; }
