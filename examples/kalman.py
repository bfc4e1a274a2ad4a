"""One step of thousands of Kalman filters, as one kernel."""

import time

import numpy as np

import modelbuilder as mb

STEP = 0.1
NOISE = 0.5
# The state is a position and a velocity in three dimensions. Only the position is measured.
MOTION = (np.eye(6) + STEP * np.eye(6, k=3)).astype(np.float32)
SENSOR = np.eye(3, 6, dtype=np.float32)
MOTION_NOISE = 1e-4 * np.eye(6, dtype=np.float32)
SENSOR_NOISE = NOISE**2 * np.eye(3, dtype=np.float32)


def kalman_step(mean, covariance, measured):
    """Predicts, then corrects. Also gives the log-likelihood of each measurement."""
    mean = mean @ MOTION.T
    covariance = MOTION @ covariance @ MOTION.T + MOTION_NOISE
    shared = SENSOR @ covariance
    root = np.linalg.cholesky(shared @ SENSOR.T + SENSOR_NOISE)
    gain = np.linalg.solve(root, shared).mT
    surprise = np.linalg.solve(root, (measured - mean @ SENSOR.T)[..., None])
    log_scale = np.log(np.linalg.diagonal(root)).sum(-1) + 1.5 * float(np.log(2 * np.pi))
    likelihood = -0.5 * (surprise**2).sum((-2, -1)) - log_scale
    return mean + (gain @ surprise)[..., 0], covariance - gain @ gain.mT, likelihood


def track(step, measurements):
    """The final positions, and the seconds that a step took."""
    count = measurements.shape[1]
    mean = np.zeros((count, 6), np.float32)
    covariance = np.tile(10 * np.eye(6, dtype=np.float32), (count, 1, 1))
    step(mean, covariance, measurements[0])  # compiles
    start = time.perf_counter()
    for measured in measurements:
        mean, covariance, _ = step(mean, covariance, measured)
    return mean[:, :3], (time.perf_counter() - start) / len(measurements)


def main(count=4096, steps=50, backend="cpu"):
    rng = np.random.default_rng(0)
    start, velocity = rng.standard_normal((2, count, 3))
    truth = start + STEP * np.arange(steps)[:, None, None] * velocity
    measurements = rng.normal(truth, NOISE).astype(np.float32)

    found, seconds = track(mb.kernel(kalman_step, backend=backend), measurements)
    expected, numpy_seconds = track(kalman_step, measurements)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    print(f"{count} filters: error {np.std(found - truth[-1]):.2f}, from sensor noise of {NOISE}")
    print(f"a step takes {seconds * 1e3:.2f} ms, and {numpy_seconds * 1e3:.2f} ms in NumPy")


if __name__ == "__main__":
    main()
