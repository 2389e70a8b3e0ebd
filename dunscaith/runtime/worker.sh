#!/bin/bash -p
# torchrun runs this in place of each worker. It gives the worker a log of its own, and tells the
# shim its process id and its real exit code, neither of which torchrun passes on.
#
# -p keeps bash from reading $BASH_ENV.

shim=$DISPATCH_WORKER_PIPE log=$DISPATCH_WORKER_LOGS.rank-$RANK.log
if [[ $DISPATCH_WORKER_PYTHON == parent ]]; then
  # torchrun's own interpreter, by the name that keeps its virtual environment.
  IFS= read -r -d '' python <"/proc/$PPID/cmdline"
  set -- "$python" "$@"
elif [[ $DISPATCH_WORKER_PYTHON ]]; then
  set -- "$DISPATCH_WORKER_PYTHON" "$@"
fi
if ! type -P -- "$1" >/dev/null; then
  echo "absent $RANK 0" >"$shim"
  exit 127
fi
# In a warm start of torchrun, each worker hands over to a waiting process too.
if [[ $DISPATCH_WORKER_STAND_IN ]]; then
  set -- "$1" -I -S -Xutf8 "$DISPATCH_WORKER_STAND_IN" "$DISPATCH_WORKER_TERMS" "$@"
fi

# A signal to the whole process group is for the worker, so this script must survive it.
trap : HUP INT QUIT TERM USR1 USR2
[[ $DISPATCH_WORKER_REDIRECTED ]] || exec 2>/dev/null
(
  echo "start $RANK $BASHPID" >"$shim"
  [[ $DISPATCH_WORKER_REDIRECTED ]] || exec >>"$log" 2>&1
  if [[ $DISPATCH_WORKER_PYTHON == parent ]]; then unset PYTHON_EXEC; fi
  unset "${!DISPATCH_WORKER_@}"
  exec -- "$@"
)
code=$?

# Where torchrun redirects the output, copy only the end of a failed worker's to its log.
if ((code)) && [[ $DISPATCH_WORKER_REDIRECTED ]]; then
  out=/proc/$$/fd/1 errors=/proc/$$/fd/2
  [[ ! -f $out || $out -ef $errors ]] || tail -c 8192 "$out" >>"$log"
  [[ ! -f $errors ]] || tail -c 49152 "$errors" >>"$log"
fi

# When a worker fails torchrun kills the others, which may be saving. So unless it is to restart
# them, report the real code to the shim, and exit 0.
if echo "exit $RANK $code" >"$shim" && [[ ! $DISPATCH_WORKER_RESTARTS ]]; then exit 0; fi
exit "$code"
