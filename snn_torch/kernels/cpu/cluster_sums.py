"""The loop of `Kernel.sum_clusters`."""

import numpy as np

from snn_torch.kernels.cpu.compilation import Array, compile_loop


@compile_loop
def sum_clusters_loop(x: Array, distances: Array, low: Array, high: Array, row_counts: Array, sums: Array) -> None:
    for row in range(len(x)):
        min_distance, winner = np.float32(np.inf), -1
        for cluster in range(len(row_counts)):
            distance = distances[row, cluster]
            winner = cluster if distance < min_distance else winner
            min_distance = min(min_distance, distance)
        if winner >= 0:
            values, cluster_sums = x[row], sums[winner]
            row_counts[winner] += 1
            for feature in range(len(cluster_sums)):
                cluster_sums[feature] += min(max(np.float64(values[feature]), low[feature]), high[feature])
