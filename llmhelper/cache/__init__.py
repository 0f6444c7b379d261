"""Warm-up files, cuts, the snapshot store and warming."""
