"""Draws docs/top.svg from a real run: python -m benchmarks.top_picture PHOTOS."""

import io
import re
import sys
from pathlib import Path

from rich.console import Console

from shoal.cli.views.cluster import dashboard

from .cluster import new_cluster

with new_cluster(3) as cluster:
    cluster.client.store.put(sys.argv[1], "photos")
    for name, model, count in [("archive", "resnet50", 8000), ("holiday", "resnet18", 5000)]:
        cluster.client.jobs.submit(model, "store://photos", name=name, count=count)
    overview = next(item for item in cluster.client.watch() if all(item.rates[-40:]))
console = Console(file=io.StringIO(), width=80, record=True)
console.print(dashboard(overview, 80, 24))
# Its font would be fetched from a third party.
picture = re.sub(r"(?s)@font-face \{.*?\}", "", console.export_svg(title="shoal top"))
Path(__file__).parents[1].joinpath("docs/top.svg").write_text(picture)
