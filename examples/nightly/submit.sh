#!/bin/sh
# Submits job.yaml once a day, however often it runs and on however many hosts. In `crontab -e`:
#
#   PATH=/home/me/.venvs/dunscaith/bin:/usr/bin:/bin
#   17 2-5 * * * sh /home/me/nightly/submit.sh >/dev/null
#
# The later hours do nothing unless the earlier ones failed. The job gets cron's bare environment,
# so load what it needs in the job file's `setup`.
cd "$(dirname "$0")" && exec dunscaith submit job.yaml --key "nightly-$(date +%F)"
