"""The Gaussian support vector machine."""
