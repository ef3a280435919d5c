"""One file for each request, named after it."""
