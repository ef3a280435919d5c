"""How one batch is written: all of it, audited and once, or not at all."""
