"""Smooths a Zarr volume that is larger than all the memory of the Dask workers that filter it.

    python examples/filter_zarr_volume.py [--shape 4096 512 512] [--chunk 128] [--workers 2] [--memory-limit 512MiB]

It writes noise to a temporary folder, filters it into a second volume there, checks parts of that, and removes both.
The disk needs room for the two. TMPDIR chooses the folder.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.utils import format_bytes, parse_bytes
from distributed import Client, LocalCluster
from numpy.typing import NDArray

from convprim import ConvDesc, testing
from convprim.interop.dask import conv

BINOMIAL = np.array([1, 4, 6, 4, 1], np.float32) / 16
WEIGHTS = np.einsum("i,j,k->ijk", BINOMIAL, BINOMIAL, BINOMIAL)[None, None]
RADIUS = len(BINOMIAL) // 2


def store(volume: Any, path: Path) -> None:
    """Uncompressed, since noise doesn't compress."""
    volume.to_zarr(
        zarr.create_array(path, shape=volume.shape, chunks=volume.chunksize, dtype=volume.dtype, compressors=None)
    )


def write_noise(path: Path, shape: tuple[int, ...], chunk: int) -> None:
    store(da.random.default_rng(0).random(shape, dtype=np.float32, chunks=chunk), path)


def smooth(source: Path, target: Path) -> None:
    volume = da.from_zarr(source)[None, None]  # one sample, one channel
    store(conv(volume, WEIGHTS, padding="same", padding_mode="reflect")[0, 0], target)


def check_around(point: NDArray[Any], volume: Any, smoothed: Any) -> None:
    """Compares a small box with the float64 reference, given the box's surroundings."""
    shape = np.array(volume.shape)
    start, stop = np.maximum(point - 8, 0), np.minimum(point + 8, shape)
    outer_start, outer_stop = np.maximum(start - RADIUS, 0), np.minimum(stop + RADIUS, shape)
    src = volume[tuple(map(slice, outer_start, outer_stop))].compute()[None, None]
    expected = testing.reference(ConvDesc(src, WEIGHTS, padding="same", padding_mode="reflect"), src, WEIGHTS)[0, 0]
    inner = tuple(map(slice, start - outer_start, stop - outer_start))
    testing.assert_close(smoothed[tuple(map(slice, start, stop))].compute(), expected[inner])


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=3, default=(4096, 512, 512), help="of the float32 volume")
    parser.add_argument("--chunk", type=int, default=128, help="the side of a chunk")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory-limit", type=parse_bytes, default="512MiB", help="for each worker")
    args = parser.parse_args()
    if min(*args.shape, args.chunk, args.workers, args.memory_limit) < 1:
        parser.error("sizes and counts must be positive")

    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=args.workers,
            threads_per_worker=1,
            memory_limit=args.memory_limit,
            local_directory=folder,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # or its health checks would take port 8787
        ) as cluster,
        Client(cluster) as client,
    ):
        source, target = Path(folder, "noise.zarr"), Path(folder, "smooth.zarr")
        workers = set(client.nthreads())
        write_noise(source, tuple(args.shape), args.chunk)
        start = time.perf_counter()
        smooth(source, target)
        seconds = time.perf_counter() - start

        volume, smoothed = da.from_zarr(source), da.from_zarr(target)
        shape = np.array(args.shape)
        points = (0 * shape, shape // 2 // args.chunk * args.chunk, shape)
        for point in points:
            check_around(point, volume, smoothed)

        limit = args.workers * args.memory_limit
        print(f"Filtered {format_bytes(volume.nbytes)} in {volume.npartitions} chunks in {seconds:.1f} s")
        print(f"That is {volume.nbytes / limit:.2g} times the workers' total limit of {format_bytes(limit)}")
        print("Peak memory of each worker:", ", ".join(map(format_bytes, client.run(peak_memory).values())))
        print("Workers restarted:", len(workers - set(client.nthreads())))
        print("Two corners and a meeting of chunks match the reference")


if __name__ == "__main__":
    main()
