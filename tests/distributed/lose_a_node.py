"""Train on a multi-node cluster, kill a node during an epoch, and check the model is unchanged."""

import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from ray.cluster_utils import Cluster
from ray_mocks import intercept_metadata_queries

from fieldwise import distributed
from fieldwise.data.readers.files import FileSource
from fieldwise.datasets import make_clicks
from fieldwise.distributed.cluster import NO_ACCELERATORS, configure_private_nodes
from fieldwise.distributed.inputs.shards import split_files
from fieldwise.distributed.pipeline import train_on_workers
from fieldwise.distributed.simulation import LocalWorkerGroup
from fieldwise.training.base.observer import Observer
from fieldwise.training.preparation.request import TrainingRequest
from fieldwise.training.settings import Settings

SETTINGS = Settings(n_factors=4, threads=1, max_epochs=4, patience=4, effort=0.01)
N_WORKERS = 2
# By default, Ray takes about 15 s to detect a lost node.
FAST_HEALTH_CHECKS = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
NODE_OPTIONS = {"object_store_memory": 200 << 20, **NO_ACCELERATORS}
KILL_DELAY_SECONDS = 0.15  # From the end of epoch 1, so that epoch 2 has started.


class NodeKiller(Observer):
    def __init__(self, cluster):
        self.cluster = cluster

    def find_node_with_worker(self):
        raylet_pids = {
            process.ppid()
            for process in psutil.Process().children(recursive=True)
            if "ray::Worker" in " ".join(process.cmdline())
        }
        return next(
            node
            for node in self.cluster.worker_nodes
            if node.all_processes["raylet"][0].process.pid in raylet_pids
        )

    def on_epoch_end(self, record):
        if record["epoch"] == 1:
            node = self.find_node_with_worker()
            kill_node = partial(self.cluster.remove_node, node, allow_graceful=False)
            threading.Timer(KILL_DELAY_SECONDS, kill_node).start()


def main(directory):
    """The node also has rows of the files in `directory`, which Ray must then read again."""
    for index, rows in enumerate(make_clicks(100_000, 20).iter_slices(50_000)):
        rows.write_parquet(directory / f"{index}.parquet")
    request = TrainingRequest.open(directory, settings=SETTINGS)
    shards = split_files(FileSource(directory), N_WORKERS)
    expected_model = train_on_workers(request, shards, LocalWorkerGroup())
    with intercept_metadata_queries() as attempts, configure_private_nodes():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, _system_config=FAST_HEALTH_CHECKS, **NODE_OPTIONS)
            for _ in range(N_WORKERS):  # With the head node, one is spare for the restart.
                cluster.add_node(num_cpus=1, **NODE_OPTIONS)
            with distributed.connect(cluster.address):
                recovered_model = distributed.fit(
                    directory, settings=SETTINGS, observer=NodeKiller(cluster), workers=N_WORKERS
                )
        finally:
            cluster.shutdown()
    assert attempts == []
    assert recovered_model.training["recoveries"] >= 1
    np.testing.assert_array_equal(recovered_model.parameters.table, expected_model.parameters.table)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
