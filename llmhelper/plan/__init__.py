"""Profile, host, build and model in; command line and memory budget out. No I/O."""
