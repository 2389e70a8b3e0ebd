"""Runs a training job on a cluster and keeps it running."""
