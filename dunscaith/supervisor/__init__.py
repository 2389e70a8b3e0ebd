"""The process that the batch script becomes, and the processes that stand in for it.

`main` starts each of them. `supervise` runs the `attempts` loop, which makes a `claim` for each
attempt and runs it (`attempt/`), with `node_steps/` beside it. `takeover`, `sentinel` and
`follow_up` act for the job when the supervisor is lost.
"""
