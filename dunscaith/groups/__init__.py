"""Ordinary jobs that are made from one template."""
