"""A sweep: a group of ordinary jobs, which are opened as slots come free."""
