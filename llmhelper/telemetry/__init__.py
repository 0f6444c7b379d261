"""What the server's cache did for its clients."""
