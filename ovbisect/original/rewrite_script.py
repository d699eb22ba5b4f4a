"""A reproducer for a rewrite to PagedAttention that changes a model's outputs."""

import shutil
from importlib import resources
from string import Template

import numpy as np

from ovbisect.judge import tolerances
from ovbisect.original.rewrite import Rewritten
from ovbisect.repair.repair import Repair
from ovbisect.repair.reproducer import MOST_WEIGHT_BYTES, SCRIPT, start_check

_TEMPLATES = "ovbisect.runtimes.engines.openvino"


def rewrite_reproducer(sides: Rewritten, output: str) -> Repair | None:
    """The rewrite matches the whole model, so the script has that. Returns None unless it was seen to fail."""
    subject, graph = sides.paged.subject, sides.graph
    path = sides.stateful.runtime.model.path
    weights = path.with_suffix(".bin")
    if path.suffix.lower() != ".xml" or not weights.is_file() or weights.stat().st_size > MOST_WEIGHT_BYTES:
        return None
    subject.pool.check_disk(weights.stat().st_size, "a reproducer's copy of the model")
    folder = subject.pool.new_folder()
    shutil.copyfile(path, folder / "model.xml")
    shutil.copyfile(weights, folder / "model.bin")
    names = [f"inputs_{number}.npz" for number in range(len(sides.calls))]
    for name, call in zip(names, sides.calls, strict=True):
        np.savez(folder / name, **{key: call[port].load() for key, port in graph.inputs.items()})  # type: ignore[arg-type]
    template = Template(resources.files(_TEMPLATES).joinpath("rewrite.template").read_text("utf-8"))
    limit = tolerances.OF_A_NEW_CONVERSION.rel_l2
    script = template.substitute(calls=names, output=list(graph.outputs).index(output), limit=f"{limit:.2g}")
    (folder / SCRIPT).write_text(script, "utf-8")
    return start_check(subject.pool, folder, lambda: None, subject.frontend.release)()
