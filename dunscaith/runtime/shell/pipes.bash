# The part of failures.bash that sees a program fail in the middle of a pipeline.

# Whether the last command is in a pipeline, whether a reader such as `head` exits early from that
# pipeline, and whether another command follows in it.
__is_piped=("") __is_cut=("") __is_writer=("")
# The open descriptors that belong to no pipeline of the text.
__own_files=()
for __each in 3 4 5 6 7 8 9; do
  [[ ! -e /dev/fd/$__each ]] || __own_files[__each]=yes
done

# Turns pipefail on for a pipeline in which a program writes and no reader exits early.
__follow_pipe() {
  # While bash starts a pipe's members, it holds two ends of each one's output and one of its input.
  local _ends=0 _each
  for _each in 3 4 5 6 7 8 9; do
    if [[ $_command == @(exec*\ $_each[\<\>]*|*read\ *u?(\ )$_each?(\ *)|*\<\&$_each*) ]]; then
      __own_files[_each]=yes
    elif [[ ! -e /dev/fd/$_each ]]; then
      __own_files[_each]=
    elif [[ -p /dev/fd/$_each && ! ${__own_files[_each]-} ]]; then
      _ends=$((_ends + 1))
    fi
  done
  if ((_ends % 2 == 0)); then
    __is_work=("") __is_cut=("") __whole=("$_command")
  elif [[ $__is_writer ]]; then
    __whole=("$__whole | $_command")
  else # a group or a loop writes, which was not seen
    __is_work=(maybe) __is_cut=("") __whole=("... | $_command")
  fi
  [[ $__is_work == yes || ! $_is_work ]] || __is_work=("$_is_work")
  __is_writer=("") __is_piped=("${_ends#0}")
  if ((!_ends)); then
    [[ ! $__has_piped_job || $_command != wait?(\ *) || -o pipefail ]] || __set_pipefail
    return 0
  fi
  ((_ends < 2)) || __is_writer=(yes)
  ((_ends == 2)) || ! __leaves_early "$_plain" || __is_cut=(yes)
  [[ ! -o pipefail ]] || return 0
  [[ $_plain != yes?(\ *) ]] || __shadow yes 'command yes "$@" || :'
  if [[ $__is_writer && $_plain == ?(/+([a-z/]))?([ef])grep\ * ]]; then
    # To match nothing is no failure.
    __shadow "${_plain%% *}" "command ${_plain%% *} \"\$@\" || ((\$? == 1))"
  fi
  if [[ ! $__is_cut ]] && [[ $__is_work || $__mode$BASH_SUBSHELL${FUNCNAME[2]-} == stop0 ]]; then
    __set_pipefail
  fi
}

__set_pipefail() {
  set -o pipefail
  __undo=("$__undo set +o pipefail;")
}

# Succeeds for a reader that may exit before its input ends, so that its writer fails.
__leaves_early() {
  case $1 in
    head | head\ * | */head\ * | read | read\ * | true | : | cmp\ *) ;;
    grep\ * | [ef]grep\ * | /*grep\ *)
      set -- "${1%% -- *}"
      [[ "${1%%[\"\']*} ${1##*[\"\']}" == *\ -*([a-zA-Z])[qml]* ||
        $1 == *\ --@(quiet|silent|max-count)* ]]
      ;;
    sed\ *) [[ $1 == *[0-9/\;{]?(\ )[qQ]?(?(\ )[\;\}\'\"]*|\ [!/]*) ]] ;;
    awk\ * | [gm]awk\ *) [[ $1 == *[\ \{\;\)]exit[\ \}\;]* ]] ;;
    *) false ;;
  esac
}
