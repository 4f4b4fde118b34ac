"""The RBF network with good defaults."""
