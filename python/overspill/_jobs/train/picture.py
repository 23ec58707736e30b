"""Drawing a run's metrics."""

from ..._base.console import say
from ..._base.extras import require
from ..._native import Error
from ..._sharding import roles
from .metrics import Metrics

_PANELS: dict[str, dict[str, str | None]] = {
    "loss": {"loss": "training", "eval_loss": "evaluation"},
    "learning rate": {"learning_rate": None},
    "gradient norm": {"grad_norm": None},
}
_MOST_MARKED_POINTS = 50


@roles.on_first
def draw(metrics: Metrics) -> None:
    """Writes `metrics.png` beside them, or says why not."""
    path = metrics.path.with_suffix(".png")
    try:
        path.unlink(missing_ok=True)
        figure = require("matplotlib.figure", "plot", "drawing it").Figure(
            figsize=(8, 7), layout="constrained"
        )
        lines = list(metrics)
        panels = figure.subplots(len(_PANELS), sharex=True, height_ratios=[2, 1, 1])
        for panel, (title, curves) in zip(panels, _PANELS.items(), strict=True):
            for key, label in curves.items():
                if points := [(line["step"], line[key]) for line in lines if key in line]:
                    marker = "." if len(points) <= _MOST_MARKED_POINTS else None
                    panel.plot(*zip(*points, strict=True), marker=marker, label=label)
            panel.set_ylabel(title)
            panel.grid(alpha=0.3)
        panels[0].legend()
        panels[-1].set_xlabel("step")
        figure.savefig(path, dpi=110)
    except (Error, OSError) as error:
        say(f"Skipped {path}: {error}")
