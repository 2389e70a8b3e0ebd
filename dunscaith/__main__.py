"""python -m dunscaith, which is how cron runs it."""

from dunscaith.cli.main import main

main()
