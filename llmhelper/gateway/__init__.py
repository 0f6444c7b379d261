"""The optional proxy. `proxy` and `door` carry requests; the rest decides which slot and which snapshot."""
