# The part of failures.bash for a batch job's script, which node/batch/outcome.py listens to.

# The pipe to the script's shim. Only the script's own shell writes to it, and no shell below.
__shim=("")
[[ ${DISPATCH_SCRIPT_PIPE-} != /proc/$PPID/* ]] || __shim=("$DISPATCH_SCRIPT_PIPE")
# The record root may be away, and then the real srun is found.
[[ ! ${DISPATCH_SCRIPT_PIPE-} ]] || shopt -s checkhash

__is_script() { [[ $__shim && $BASHPID == "$$" ]]; }

__tell_shim() {
  local _line=${1//$'\n'/ }
  ! __is_script || builtin printf '%s\n' "${_line:0:500}" >>"$__shim" || :
}

# Runs before each program. A profile or a module may have put a real program before our relay.
__follow_script() {
  [[ ${DISPATCH_SCRIPT_PIPE-} ]] || return 0
  if [[ $_plain == wait?(\ *) ]]; then
    __tell_shim waits
  elif [[ $_is_work == maybe ]]; then
    __tell_shim "calls $_command"
  else
    __tell_shim "runs $_command"
  fi
  local _path=${DISPATCH_SCRIPT_PATH-} _real
  [[ $_path && ! ${SLURM_STEP_ID-} ]] || return 0
  case $_command in
    *[sS][rR][uU][nN]*) _real=$(type -P srun) ;;
    *sbatch*) _real=$(type -P sbatch) ;;
    *ssh* | *pdsh* | *deepspeed*) _real=$(type -P ssh) ;;
    *) return 0 ;;
  esac
  [[ ! $_real || $_real == "$_path"/* || $PATH == "$_path":* ]] || PATH=$_path:$PATH
}

# Runs before each tool. A step that runs again after a file has been written may do other work.
__follow_writes() {
  [[ $__shim ]] || return 0
  local _kept=${_command//@(>>|>&|> \/dev\/null)/}
  [[ $_kept != *\>\ * && $_plain != @(cp|git|ln|mv|sed\ *-i*)\ * ]] || __tell_shim writes
}

# Succeeds if the failure of the command $1 counts. After `set +e`, only that of a step does.
__counts() { [[ $__mode != ignore || (${DISPATCH_SCRIPT_PIPE-} && $1 == *[sS][rR][uU][nN]*) ]]; }
