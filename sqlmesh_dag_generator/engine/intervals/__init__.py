"""What is due, what may load, and loading it."""
