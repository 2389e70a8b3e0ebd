# The part of failures.bash that keeps the hooks first on PYTHONPATH. node/hooks.py put them there.

# Runs before each command.
__keep_hooks() {
  local _hooks=${DISPATCH_HOOKS_PATH-} _word=${_plain%% *}
  [[ $_hooks && ! $__is_setup && ${PYTHONPATH+${PYTHONPATH@a}} != *r* ]] || return 0
  if [[ $_command == *PYTHONPATH* && $_is_work != yes ]]; then
    __show_own_path
  elif [[ $_is_work == yes && ${_command%"$_plain"} == ?(*\ )PYTHONPATH=* &&
    $_word == +([[:alnum:]_./-]) && $(type -t -- "$_word") == file ]]; then
    # An assignment before a program can be added to only from inside that command.
    __show_own_path
    __shadow "$_word" "__with_hooks $BASHPID $_word \"\$@\""
  elif [[ $_is_work && ${PYTHONPATH+x${PYTHONPATH@a}} == x ]]; then # which is not exported
    __undo=("$__undo export -n PYTHONPATH=${PYTHONPATH@Q};")
    export PYTHONPATH=$_hooks
  elif [[ $_is_work && ${PYTHONPATH-} != "$_hooks"?(:*) ]]; then
    export PYTHONPATH=$_hooks${PYTHONPATH:+:$PYTHONPATH}
  fi
}

# Lets the text see its own value, since an empty one that is joined to another means the directory.
__show_own_path() {
  case ${PYTHONPATH-} in
    "$_hooks") unset PYTHONPATH ;;
    "$_hooks":*) PYTHONPATH=${PYTHONPATH:${#_hooks}+1} ;;
  esac
}

# Runs a program with the hooks. In the background it stays the process that $! names.
__with_hooks() {
  local _path=$DISPATCH_HOOKS_PATH${PYTHONPATH:+:$PYTHONPATH}
  [[ $1 == "$BASHPID" ]] || PYTHONPATH=$_path builtin exec -- "${@:2}"
  PYTHONPATH=$_path command -- "${@:2}"
}
