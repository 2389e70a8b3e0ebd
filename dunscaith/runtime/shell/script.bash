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

# Runs before each program. A profile or a module may have put the real srun or ssh before ours.
__follow_script() {
  [[ ${DISPATCH_SCRIPT_PIPE-} ]] || return 0
  [[ $_plain == wait?(\ *) ]] || __tell_shim "runs $_command"
  local _path=${DISPATCH_SCRIPT_PATH-} _real
  [[ $_path && ! ${SLURM_STEP_ID-} ]] || return 0
  case $_command in
    *[sS][rR][uU][nN]*) _real=$(type -P srun) ;;
    *ssh* | *pdsh* | *deepspeed*) _real=$(type -P ssh) ;;
    *) return 0 ;;
  esac
  [[ ! $_real || $_real == "$_path"/* || $PATH == "$_path":* ]] || PATH=$_path:$PATH
}

# Succeeds if the failure of the command $1 counts. After `set +e`, only that of a step does.
__counts() { [[ $__mode != ignore || (${DISPATCH_SCRIPT_PIPE-} && $1 == *[sS][rR][uU][nN]*) ]]; }
