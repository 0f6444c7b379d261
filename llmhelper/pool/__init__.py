"""Several machines behind one URL, on the smg router."""
