"""A service: a group of ordinary jobs, one for each replica."""
