"""What a plan may do, and applying it."""
