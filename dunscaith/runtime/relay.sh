#!/bin/bash -p
# Starts dunscaith's Python between a script and its programs, whatever modules the script has loaded.
#
#   srun ARGUMENT...             through a link on the script's PATH, runs node/batch/relay.py
#   relay.sh ORDERS COMMAND...   as a task of the script's step, runs node/batch/step_task.py
#
# With -p, bash reads no BASH_ENV, and passes exported functions on without defining them.

if [[ ${0##*/} == relay.sh ]]; then
  module=step_task
else
  module=relay
  PATH=:$PATH:
  while [[ $PATH == *":${0%/*}:"* ]]; do PATH=${PATH/":${0%/*}:"/:}; done
  PATH=${PATH#:} PATH=${PATH%:}
  set -- "${0##*/}" "$@"
  [[ -r ${SLURM_DUNSCAITH_CODE-} ]] && type -P -- "$1" >/dev/null || exec -- "$@"
fi

# `protocol.own_environment` puts these back.
for name in LD_LIBRARY_PATH LD_PRELOAD; do
  [[ ! -v $name ]] || export "DISPATCH_KEPT_$name=${!name}"
done
unset LD_PRELOAD
LD_LIBRARY_PATH=$SLURM_DUNSCAITH_LIBRARIES exec "$SLURM_DUNSCAITH_PYTHON" -I -S -Xutf8 -c "
import sys
sys.path.insert(0, sys.argv[1])
from dunscaith.node.batch.$module import main
sys.exit(main(*sys.argv[2:]))" "$SLURM_DUNSCAITH_CODE" "$@"
