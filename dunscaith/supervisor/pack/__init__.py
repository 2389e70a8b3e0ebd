"""The processes of a pack: one allocation in which a sweep's members run as job steps.

- `lead` is the batch script's process. It starts a process on each other node, and ends the pack.
- `loop` runs on every node, and has its `worker` claim the members for which there is room.
- `member` supervises one attempt, in a thread, as `supervise` does for a job of its own.

A member's supervisor is on the member's node, so the loss of a node strikes only its own members.
`groups.sweep.packs` submits the packs.
"""
