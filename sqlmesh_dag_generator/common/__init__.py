"""Small helpers that every layer uses: time spans, cron ticks, formatting and masking."""
