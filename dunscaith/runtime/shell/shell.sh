#!/bin/sh
# shell.sh PIPE COMMAND...: execs the command, and makes the shell that it starts hide no failure.
#
# Bash reads failures.bash first, and takes the place of sh, which cannot see into a pipe. Any other
# shell is told to stop at its first failure. The shim puts this before a command that may start a
# shell. Variables have a prefix, so that they replace none of the job's.

dunscaith_pipe=$1
shift

# Sets dunscaith_line to the shell that an argument starts, with its flags, and dunscaith_script to
# the argument's file if it is a script. Fails if the argument starts no shell.
find_shell() {
  dunscaith_script= dunscaith_line=$1
  if ! is_shell "$1"; then
    dunscaith_script=$(command -v -- "$1") && [ -f "$dunscaith_script" ] &&
      read -r dunscaith_line 2>/dev/null <"$dunscaith_script" || return
    [ "${dunscaith_line#'#!'}" != "$dunscaith_line" ] || return
    # shellcheck disable=SC2086
    set -- ${dunscaith_line#??}
    [ "${1##*/}" != env ] || shift
    [ "${1-}" != -S ] || shift
    dunscaith_line=$*
    is_shell "${1-}"
  fi
}

# The list is WATCHED_SHELLS of node/shell.py.
is_shell() {
  case ${1##*/} in sh | bash | dash | zsh | ksh | ash | csh | tcsh) ;; *) false ;; esac
}

# Succeeds for a program that runs its arguments, or for its option, variable or duration.
is_wrapper_argument() {
  case ${1##*/} in
    env | nice | ionice | nohup | setsid | stdbuf | time | timeout | numactl | taskset | srun) ;;
    flock | conda | mamba | micromamba | uv | pixi | poetry | pipenv | run) ;;
    *) case $1 in -* | *=*) ;; *[!0-9.,smhd-]* | [!0-9]*) false ;; esac ;;
  esac
}

# Sets dunscaith_at to the position of the shell among the arguments, or to 0.
locate_shell() {
  dunscaith_at=0 dunscaith_line= dunscaith_previous= dunscaith_is_program=yes
  while [ $# -gt 0 ]; do
    dunscaith_at=$((dunscaith_at + 1))
    case ${dunscaith_previous##*/} in -[npusC] | --name | --prefix | flock) ;; *)
      if ! is_wrapper_argument "$1"; then
        # Behind a wrapper that is not known, only `sh -c` or `sh x.sh` is surely a command.
        case $dunscaith_is_program:${2-} in
          yes:*) find_shell "$1" && return ;;
          :-c | :-[!-]*c | :*.sh) is_shell "$1" && find_shell "$1" && return ;;
        esac
        case ${1##*/} in python* | *.py | ssh | pdsh) break ;; esac
        dunscaith_is_program=
      fi
      ;;
    esac
    dunscaith_previous=$1
    shift
  done
  dunscaith_at=0
}

# Execs a wrapper such as `env`, with this script inserted before its shell. The wrapper may enter
# a container that cannot see this file.
# Unlike dash, bash passes exported functions on, such as `module`.
exec_wrapper() {
  case ${dunscaith_shell##*/} in
    bash) dunscaith_shell="$dunscaith_shell -p" ;;
    *) dunscaith_shell=/bin/sh ;;
  esac
  dunscaith_line='[ -r "$0" ] || exec "$@"; exec '$dunscaith_shell' "$0" /dev/null "$@"'
  for dunscaith_word; do
    shift
    # shellcheck disable=SC2086
    [ $((dunscaith_at -= 1)) != 0 ] || set -- "$@" $dunscaith_shell -c "$dunscaith_line" "$0"
    set -- "$@" "$dunscaith_word"
  done
  exec "$@"
}

# Execs bash. Under -c, bash forgets a job in the background as soon as it has ended, so code that
# waits for one is passed as a script instead.
exec_bash() {
  case ${2-}:${3-}:${4-} in
    *\$0* | *\$\{0*) exec "$@" ;; # a script would have another name
    -c:*[!\&\<\>\|]\&[!\&\>]*wait*:* | -[!-]*c:*[!\&\<\>\|]\&[!\&\>]*wait*:*) ;;
    -E:-c:*[!\&\<\>\|]\&[!\&\>]*wait*) set -- "$1" -Ec "$4" ;;
    *) exec "$@" ;;
  esac
  export DISPATCH_TEXT="$3"
  dunscaith_line="$1 ${2%c}"
  shift $(($# < 4 ? 3 : 4))
  # shellcheck disable=SC2086
  exec $dunscaith_line /dev/fd/9 "$@" 9<<TEXT
$DISPATCH_TEXT
TEXT
}

if ! dunscaith_script=$(command -v "$1") || [ ! -x "$dunscaith_script" ]; then
  printf '%s cannot be run\n' "$1" >&2
  echo "absent 0 0" >"$dunscaith_pipe"
  exit 127
fi
locate_shell "$@"
dunscaith_shell=${dunscaith_line%% *}
[ "$dunscaith_at" -le 1 ] || exec_wrapper "$@"

case $dunscaith_at:/${dunscaith_shell##*/} in
  0:* | */bash) dunscaith_flags= ;;
  */*csh) dunscaith_flags=-e ;;
  */[zk]sh) dunscaith_flags='-e -o pipefail' ;;
  *)
    dunscaith_flags=-e
    if command -v bash >/dev/null; then
      export DISPATCH_SHELL=sh
      dunscaith_flags= dunscaith_shell=bash
    elif "$dunscaith_shell" -o pipefail -c : 2>/dev/null; then
      dunscaith_flags='-e -o pipefail'
    fi
    ;;
esac
if [ "$dunscaith_flags${DISPATCH_SHELL-}" ]; then
  shift
  # The flags of the script's first line, such as -u, and then the script.
  # shellcheck disable=SC2086
  set -- "$dunscaith_shell" $dunscaith_flags ${dunscaith_line#"${dunscaith_line%% *}"} \
    ${dunscaith_script:+"$dunscaith_script"} "$@"
fi
[ ! "$dunscaith_flags" ] || exec "$@"
export DISPATCH_BASH_ENV="${BASH_ENV-}" BASH_ENV="${0%/*}/failures.bash"
[ "${1##*/}" != bash ] || exec_bash "$@"
exec "$@"
