"""What every layer shares: checks, data, statuses, chunks and devices."""
