"""Measure a profile on servers of its own: `bench` and `tune`."""
