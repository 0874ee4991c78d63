"""Sharpens a microscope's 3D stack with scikit-image's Richardson-Lucy, before and after one line of convprim.

    python examples/deconvolve_stack.py [--shape 64 256 256] [--iterations 20] [--picture stack.png]

The stack is simulated: hollow beads, blurred most along the optical axis, with photon noise.
"""

import argparse
import time
from typing import Any

import numpy as np
import scipy.signal
import skimage.restoration
from numpy.typing import NDArray
from skimage.io import imsave

from convprim.interop import patch_scipy

Volume = NDArray[Any]
PHOTONS = 400  # from a bead's shell
BLUR = (3.5, 1.8, 1.8)  # standard deviations, in voxels


def beads(shape: tuple[int, ...], random: np.random.Generator) -> Volume:
    volume = np.zeros(shape, np.float32)
    for _ in range(1 + volume.size // 25_000):
        radius = int(random.integers(4, min(12, min(shape) // 2)))
        distance = np.linalg.norm(np.indices((2 * radius + 1,) * 3) - radius, axis=0)
        corner = random.integers(0, np.subtract(shape, 2 * radius))
        region = volume[tuple(slice(at, at + len(distance)) for at in corner)]
        region[abs(distance - radius + 1) < 1] = 1
    return volume


def point_spread() -> Volume:
    offsets = np.ix_(*(np.arange(-round(4 * sigma), round(4 * sigma) + 1) / sigma for sigma in BLUR))
    psf: Volume = np.exp(-sum(offset**2 for offset in offsets) / 2).astype(np.float32)
    psf /= psf.sum()
    return psf


def deconvolve(stack: Volume, psf: Volume, iterations: int) -> tuple[Volume, float]:
    start = time.perf_counter()
    restored = skimage.restoration.richardson_lucy(stack, psf, iterations, clip=False)
    return restored, time.perf_counter() - start


def panel(volume: Volume) -> Volume:
    """The middle plane, above a cut along the optical axis."""
    cuts = np.vstack([volume[len(volume) // 2], np.ones((2, volume.shape[2])), volume[:, volume.shape[1] // 2]])
    return np.pad(255 * cuts.clip(0, 1), 1, constant_values=255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=3, default=(64, 256, 256), metavar=("Z", "Y", "X"))
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--picture", help="where to draw the beads, the stack and the result")
    options = parser.parse_args()
    if min(options.shape) < 10:
        parser.error("each side must be 10 or more, to hold a bead")

    random, psf = np.random.default_rng(0), point_spread()
    truth = beads(tuple(options.shape), random)
    light = scipy.signal.fftconvolve(truth, psf, "same").clip(0) + 0.01
    stack = (random.poisson(PHOTONS * light) / PHOTONS).astype(np.float32)

    expected, before = deconvolve(stack, psf, options.iterations)
    patch_scipy()  # the one line
    restored, after = deconvolve(stack, psf, options.iterations)

    if options.picture:
        imsave(options.picture, np.hstack([panel(one) for one in (truth, stack, restored)]))
    print(f"SciPy took {before:.2f} s and convprim {after:.2f} s, which is {before / after:.1f} times as fast.")
    print(f"The results' relative difference is {np.linalg.norm(restored - expected) / np.linalg.norm(expected):.1e}")


if __name__ == "__main__":
    main()
