"""Bundle adjustment, as GradBench defines it: the errors of 30,000 observations, and the blocks of their Jacobian.

A camera has a rotation vector, a centre, a focal length, a principal point and two coefficients of radial distortion.
Each observation has a camera, a point, a weight and the place where the point was seen.
"""

import numpy as np

CAMERAS, POINTS, OBSERVATIONS = 49, 7776, 30_000
TOLERANCE = 1e-10


def inputs():
    random = np.random.default_rng(0)
    pairs = np.column_stack([random.integers(CAMERAS, size=OBSERVATIONS), random.integers(POINTS, size=OBSERVATIONS)])

    def scene():
        cameras = 0.1 * random.standard_normal((CAMERAS, 11))
        cameras[:, 6] += 400
        points = random.standard_normal((POINTS, 3)) + np.array([0, 0, 12])
        return cameras, points, random.uniform(size=OBSERVATIONS), random.normal(0, 50, (OBSERVATIONS, 2)), pairs

    return [scene(), scene()]


def reprojection(xp, camera, point, weight, seen):
    rotation, x = camera[:3], point - camera[3:6]
    square = xp.sum(rotation**2)
    angle = xp.sqrt(xp.where(square == 0, 1, square))
    axis, cos = rotation / angle, xp.cos(angle)
    turned = x * cos + xp.cross(axis, x) * xp.sin(angle) + axis * (xp.dot(axis, x) * (1 - cos))
    x = xp.where(square == 0, x + xp.cross(rotation, x), turned)
    flat = x[:2] / x[2]
    radius = xp.sum(flat**2)
    return weight * (flat * (1 + camera[9] * radius + camera[10] * radius**2) * camera[6] + camera[7:9] - seen)


def errors_and_blocks(library, error):
    """For jitgrad or JAX."""

    def observation(camera, point, weight, seen):
        blocks = library.jacobian(error, (0, 1, 2))(camera, point, weight, seen)
        return error(camera, point, weight, seen), *blocks, *library.value_and_grad(lambda w: 1 - w**2)(weight)

    def every(cameras, points, weights, seen, pairs):
        return library.vmap(observation)(cameras[pairs[:, 0]], points[pairs[:, 1]], weights, seen)

    return library.jit(every)


def jitgrad():
    import jitgrad as jg

    return errors_and_blocks(jg, lambda *args: reprojection(np, *args))


def jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled = errors_and_blocks(jax, lambda *args: reprojection(jax.numpy, *args))
    return lambda *args: tuple(map(np.asarray, compiled(*args)))


def drjit():
    """One frozen kernel. Its results stay as Dr.Jit makes them, a row for each coordinate, and are only viewed."""
    import drjit as dr
    from drjit.llvm.ad import Array2f64, Array3f64, ArrayXf64, Float64, UInt32

    def error(camera, point, weight, seen):
        rotation, x = Array3f64(camera[:3]), point - Array3f64(camera[3:6])
        square = dr.squared_norm(rotation)
        angle = dr.sqrt(dr.select(square == 0, 1, square))
        axis, (sin, cos) = rotation / angle, dr.sincos(angle)
        turned = x * cos + dr.cross(axis, x) * sin + axis * (dr.dot(axis, x) * (1 - cos))
        x = dr.select(square == 0, x + dr.cross(rotation, x), turned)
        flat = Array2f64(x[0], x[1]) / x[2]
        radius = dr.squared_norm(flat)
        distorted = flat * (1 + camera[9] * radius + camera[10] * radius * radius)
        return weight * (distorted * camera[6] + Array2f64(camera[7:9]) - seen)

    @dr.freeze
    def every(cameras, points, weights, seen, pairs):
        place = dr.arange(UInt32, dr.width(weights))
        own, other = (dr.gather(UInt32, pairs, 2 * place + i) for i in range(2))
        camera = [dr.gather(Float64, cameras, 11 * own + i) for i in range(11)]
        point, weight = dr.gather(Array3f64, points, other), Float64(weights)
        dr.enable_grad(camera, point, weight)
        errors, rows = error(camera, point, weight, dr.gather(Array2f64, seen, place)), []
        for i in range(2):
            dr.backward_from(errors[i], flags=dr.ADFlag.ClearInterior)
            rows += [*dr.grad(camera), *dr.grad(point), dr.grad(weight)]
            dr.clear_grad([camera, point, weight])
        found = [*dr.detach(errors), *rows, 1 - weights * weights, -2 * weights]
        return dr.ravel(ArrayXf64(found), order="C")

    def call(*arrays):
        floats = [Float64(x.ravel()) for x in arrays[:-1]]
        found = every(*floats, UInt32(arrays[-1].ravel().astype(np.uint32))).numpy().reshape(-1, OBSERVATIONS).T
        rows = found[:, 2:-2].reshape(-1, 2, 15)
        return found[:, :2], rows[..., :11], rows[..., 11:14], rows[..., 14], found[:, -2], found[:, -1]

    return call
