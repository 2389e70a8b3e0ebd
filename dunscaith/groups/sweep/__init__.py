"""A sweep: ordinary jobs, its members, which are opened as slots come free.

A *slot* is the right to be in the queue, of which a sweep has `maxRunning`. A *turn* is one opening
of a member. Each member has a first turn, and each resubmit gives it another. Turns get their slots
in order, except that with `--after-each` a turn waits for its *counterpart*, a member of the
earlier sweep, and lets later turns pass.

In a packed sweep a slot is the right to be claimed by a pack, and `packs` provides those.
"""
