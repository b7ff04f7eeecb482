"""`instep run`: watches a running job for hangs and drift."""
