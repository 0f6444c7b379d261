"""The optional proxy. `proxy` and `admission` carry requests; the rest decides which slot and which snapshot."""
