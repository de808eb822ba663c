"""A Ray cluster of two nodes on this machine, for tests and benchmarks."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray.cluster_utils import Cluster


def add_node(cluster: Any) -> None:
    cluster.add_node(
        num_cpus=8,
        resources={"simulator": 2},
        object_store_memory=200_000_000,
        node_ip_address="127.0.0.1",
        include_dashboard=False,
    )


@contextlib.contextmanager
def local_cluster() -> Iterator[Any]:
    """Start a local Ray cluster that contacts no other machine.

    Even with usage statistics off, Ray's head asks cloud metadata addresses which cloud it is on,
    unless it finds a bootstrap file in the home folder. So Ray gets a home folder with that file.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        settings = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Bind to loopback.
            "PYTHONPATH": str(Path(__file__).parent.parent),
        }
        with mock.patch.dict(os.environ, settings):
            cluster = Cluster()
            try:
                add_node(cluster)
                # Connect while there is only the head. Older Rays attach to any node that has this
                # address, and tests remove the second.
                ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)
                add_node(cluster)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
