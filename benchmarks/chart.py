"""The README's chart."""

from matplotlib import pyplot

_PANELS = {"pageable>gpu": "Pageable memory to GPU", "gpu>pageable": "GPU to pageable memory"}
_OURS, _PEER = "#1f6fb2", "#b4b9bf"


def draw(path, jobs, results):
    """Our GB/s and the best peer's, for the directions that were timed on a GPU."""
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "offload", "font.size": 9}
    figure, panels = pyplot.subplots(
        1, 2, figsize=(9, 0.3 * len(jobs) + 1), sharex=True, sharey=True, layout="constrained"
    )
    for panel, (direction, title) in zip(panels, _PANELS.items(), strict=True):
        timed = [(job, ratio) for job in jobs if (ratio := results.ratio("offload", job.name, direction))]
        names, ratios = [job.name for job, _ in timed], [ratio for _, ratio in timed]
        ours = [job.nbytes / results.time("offload", job.name, direction) / 1e3 for job, _ in timed]
        theirs = [speed / ratio for speed, ratio in zip(ours, ratios, strict=True)]
        bars = panel.barh(names, ours, -0.4, align="edge", color=_OURS, label="offload")
        panel.barh(names, theirs, 0.4, align="edge", color=_PEER, label="the best peer")
        panel.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
        panel.set(title=title, xlabel="GB/s", xmargin=0.12, ymargin=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})
