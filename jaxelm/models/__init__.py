"""The model families, each made of a basis and the solver or the trainer."""
