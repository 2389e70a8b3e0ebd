#!/bin/sh
# The first process in an image. It sets the job's variables, which travel under other names so
# that the image's own cannot replace them, and tells the shim that the image has started.

dunscaith_pipe=$DISPATCH_ENTER_PIPE dunscaith_at=0 dunscaith_pid=$$
# Where the container has process ids of its own, the shim would take this id for another process.
[ -d "/proc/$DISPATCH_ENTER_SHIM" ] || dunscaith_pid=0
while eval "[ \"\$DISPATCH_ENTER_$dunscaith_at\" ]"; do
  eval "export \"\$DISPATCH_ENTER_$dunscaith_at\""
  unset "DISPATCH_ENTER_$dunscaith_at"
  dunscaith_at=$((dunscaith_at + 1))
done
unset DISPATCH_ENTER_PIPE DISPATCH_ENTER_SHIM
[ ! "${DISPATCH_HOOKS_PATH-}" ] || export PYTHONPATH="$DISPATCH_HOOKS_PATH${PYTHONPATH:+:$PYTHONPATH}"
# In a cold start with `preload`, let Python find the sitecustomize.py beside this script.
[ ! "${DISPATCH_OBSERVE-}" ] || export PYTHONPATH="${0%/*}${PYTHONPATH:+:$PYTHONPATH}"
if ! command -v "$1" >/dev/null; then
  printf '%s is not in the image\n' "$1" >&2
  exit 127
fi
echo "entered 0 $dunscaith_pid" >"$dunscaith_pipe"
exec "$@"
