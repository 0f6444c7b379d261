"""The long-lived process that owns one server, and the client that talks to it."""
