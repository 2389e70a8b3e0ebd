"""Cancel, hold, release, update and resubmit, for one job."""
