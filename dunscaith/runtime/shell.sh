#!/bin/sh
# shell.sh PIPE COMMAND...: becomes the command, such that its shell reads failures.bash first.
#
# sh cannot see a failure inside a pipe, so bash takes its place wherever there is one.

dunscaith_pipe=$1 dunscaith_line=
shift
if ! dunscaith_program=$(command -v "$1") || [ ! -x "$dunscaith_program" ]; then
  printf '%s cannot be run\n' "$1" >&2
  echo "absent 0 0" >"$dunscaith_pipe"
  exit 127
fi
case ${1##*/} in
  sh | dash) dunscaith_line='#!/bin/sh' dunscaith_program= ;;
  *) [ "$(head -c 2 "$dunscaith_program" 2>/dev/null | tr -d '\0')" != '#!' ] ||
    read -r dunscaith_line <"$dunscaith_program" ;;
esac

export DISPATCH_BASH_ENV="${BASH_ENV-}" BASH_ENV="${0%/*}/failures.bash"
case "$dunscaith_line " in
  *[/\ ]sh\ * | *[/\ ]dash\ *)
    shift
    # The flags of the script's first line, such as -e, and then the script.
    # shellcheck disable=SC2086
    set -- ${dunscaith_line#*sh} ${dunscaith_program:+"$dunscaith_program"} "$@"
    if command -v bash >/dev/null; then
      export DISPATCH_SHELL=sh
      exec bash "$@"
    fi
    exec /bin/sh "$@"
    ;;
esac
exec "$@"
