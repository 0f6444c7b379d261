"""Requests as llama-server reads them: dialects, warm-up files, token sequences and a template's traits."""
