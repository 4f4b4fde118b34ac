"""Pictures of data, models and sweeps.

The names of columns, levels and classes are shown as they are, never as mathematics.
Each function draws on `ax`, or on a new figure, labels the axes and returns `ax`. None shows a
window: call `matplotlib.pyplot.show()` or `ax.figure.savefig(...)`.
"""

from jaxelm.plot.pictures import centers, data, fit, losses, predictions, regions, sweep
from jaxelm.plot.rule_panels import rule

__all__ = ["centers", "data", "fit", "losses", "predictions", "regions", "rule", "sweep"]
