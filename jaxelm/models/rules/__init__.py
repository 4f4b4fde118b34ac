"""A linear rule plus exceptions: the fit, its search, and how it is read."""
