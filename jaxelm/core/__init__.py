"""What every layer shares: argument checks, the form of the data, and statuses."""
