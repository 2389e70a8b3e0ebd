#!/bin/bash
# count.sh LAST: counts to LAST, and fails halfway in its first attempt.
set -eu
progress=progress.$DISPATCH_JOB_ID
[[ -e $progress ]] || echo 0 >"$progress"
echo "attempt $DISPATCH_ATTEMPT, last cause $DISPATCH_LAST_CAUSE"

for ((number = $(<"$progress") + 1; number <= $1; number++)); do
  echo "$number"
  echo "$number" >"$progress.new" && mv "$progress.new" "$progress"
  ((DISPATCH_ATTEMPT > 1 || number < $1 / 2)) || exit 1
done
rm "$progress"
