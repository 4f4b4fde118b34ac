"""Comparisons as a table and a picture."""

import statistics

import matplotlib.pyplot as plt


def by_work(results):
    groups = {}
    for result in results:
        groups.setdefault(result.work, []).append(result)
    return groups


def mean_ratio(group):
    return statistics.geometric_mean(result.ratio for result in group)


def tables(results):
    """Markdown lines: each kind of work in brief, then every size."""
    yield from ("| Work | Geometric mean | Least |", "| --- | --: | --: |")
    for work, group in by_work(results).items():
        yield f"| {work} | {mean_ratio(group):.1f}× | {min(r.ratio for r in group):.1f}× |"
    yield ""
    yield "| Work | Size | Peer | Ours, s | Peer, s | Ratio | First, s | Error | Peer's error |"
    yield "| --- | --- | --- | --: | --: | --: | --: | --- | --- |"
    for r in (result for group in by_work(results).values() for result in group):
        times = f"{r.seconds:.3g} | {r.peer_seconds:.3g} | {r.ratio:.1f}× | {r.first_call:.1f}"
        yield f"| {r.work} | {r.size} | {r.peer} | {times} | {r.error} | {r.peer_error} |"


def picture(results, path):
    groups = by_work(results)
    figure, ax = plt.subplots(figsize=(8, 1 + 0.35 * len(groups)), layout="constrained")
    for place, group in enumerate(groups.values()):
        (dots,) = ax.plot([r.ratio for r in group], [place] * len(group), "o", c="C0", alpha=0.5)
        (bar,) = ax.plot(mean_ratio(group), place, "|", c="black", markersize=16)
    ax.axvline(1, color="0.5", linewidth=1)
    ax.set(xscale="log", xlabel="the peer's time over ours", yticks=range(len(groups)))
    ax.set_yticklabels([work.strip("`") for work in groups])
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.invert_yaxis()
    ax.legend([dots, bar], ["one size", "geometric mean"])
    figure.savefig(path, dpi=90)
