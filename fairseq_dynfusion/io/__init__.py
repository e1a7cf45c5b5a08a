"""Lines, whole files, tables and worker processes. Knows nothing of translation."""
