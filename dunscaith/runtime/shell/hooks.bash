# The part of failures.bash that keeps the hooks first on PYTHONPATH. node/hooks.py put them there.

# Runs before each command.
__keep_hooks() {
  local _hooks=${DISPATCH_HOOKS_PATH-} _word=${_plain%% *}
  [[ $_hooks && ! $__is_setup && ${PYTHONPATH+${PYTHONPATH@a}} != *r* ]] || return 0
  if [[ $_command == *PYTHONPATH* && $_is_work != yes ]]; then
    # The text is to see its own value, since an empty one joined to another means the directory.
    [[ ${PYTHONPATH-} != "$_hooks"?(:*) ]] || PYTHONPATH=${PYTHONPATH:${#_hooks}+1}
  elif [[ $_is_work ]]; then
    __put_hooks_first
  fi
  # An assignment before a program can be undone only from inside that command.
  [[ $_is_work == yes && ${_command%"$_plain"} == ?(*\ )PYTHONPATH=* ]] || return 0
  [[ $_word == +([[:alnum:]_./-]) && $(type -t -- "$_word") == file ]] || return 0
  [[ $PYTHONPATH != "$_hooks"?(:*) ]] || PYTHONPATH=${PYTHONPATH:${#_hooks}+1}
  __shadow "$_word" "__with_hooks $BASHPID $_word \"\$@\""
}

__put_hooks_first() {
  [[ ${PYTHONPATH-} == "$DISPATCH_HOOKS_PATH"?(:*) ]] ||
    export PYTHONPATH=$DISPATCH_HOOKS_PATH${PYTHONPATH:+:$PYTHONPATH}
}

# Runs a program with the hooks. In the background it stays the process that $! names.
__with_hooks() {
  local _path=$DISPATCH_HOOKS_PATH${PYTHONPATH:+:$PYTHONPATH}
  [[ $1 == "$BASHPID" ]] || PYTHONPATH=$_path builtin exec -- "${@:2}"
  PYTHONPATH=$_path command -- "${@:2}"
}
