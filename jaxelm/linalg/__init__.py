"""The one solver. It knows arrays only, and nothing of bases or models. Start at `solver.py`."""
