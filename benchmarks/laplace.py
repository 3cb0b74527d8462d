"""Laplace marginals and fits, beside TMB's.

python benchmarks/laplace.py [MODEL ...]
python benchmarks/laplace.py scaling [MODEL ...]

The first needs R with TMB and jsonlite. The template is compiled once, in the temporary folder.
"""

import json
import multiprocessing
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from latent_models import MODELS, Model
from timing import machine, seconds

import prim

jax.config.update("jax_enable_x64", True)

# After its fit, it times one value and gradient at each theta that it is sent.
PEER = """
library(TMB)
job <- jsonlite::fromJSON("job.json")
seconds <- function(code) system.time(code)[["elapsed"]]
say <- function(x) {
  cat("out:", jsonlite::toJSON(x, digits = NA, auto_unbox = TRUE), "\\n")
  flush(stdout())
}
out <- list(template = seconds(compile("latent_models.cpp", "-O2", framework = "TMBad")))
dyn.load(dynlib("latent_models"))
out$set_up <- seconds({
  model <- MakeADFun(job$data, list(theta = job$theta, u = job$u), random = "u", silent = TRUE)
  out$value <- as.numeric(model$fn(job$theta))
  out$gradient <- as.numeric(model$gr(job$theta))
})
out$fit <- seconds(report <- sdreport(model, nlminb(job$theta, model$fn, model$gr)$par))
say(c(out, list(errors = unname(sqrt(c(diag(report$cov.fixed), report$diag.cov.random))))))
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  theta <- jsonlite::fromJSON(line)
  say(seconds({ model$fn(theta); model$gr(theta) }))
}
"""


def start_tmb(name: str, model: Model) -> subprocess.Popen:
    (folder := Path(tempfile.gettempdir(), "prim_tmb")).mkdir(exist_ok=True)
    shutil.copy2(Path(__file__).with_name("latent_models.cpp"), folder)
    job = dict(u=model[1], theta=model[2], data=model[3] | dict(model=name))
    (folder / "job.json").write_text(json.dumps(job, default=np.ndarray.tolist))
    (folder / "peer.R").write_text(PEER)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return subprocess.Popen(["Rscript", "peer.R"], cwd=folder, **pipes)


def evaluator(model: Model) -> Callable[[np.ndarray], tuple[jax.Array, jax.Array]]:
    """The value and the gradient, each search starting from the last mode."""
    run = jax.jit(jax.value_and_grad(prim.laplace_marginal(model[0], True), 1, has_aux=True))
    modes = [jax.numpy.asarray(model[1])]

    def evaluate(theta: np.ndarray) -> tuple[jax.Array, jax.Array]:
        (value, posterior), gradient = run(modes.pop(), theta)
        modes.append(posterior.mode)
        return value, gradient

    return evaluate


def near(theta: np.ndarray, k: int) -> np.ndarray:
    return np.asarray(theta) + 0.01 * np.cos(k * np.arange(1, len(theta) + 1))


def beside_tmb(name: str) -> None:
    f, u, theta, _ = model = MODELS[name]()
    with start_tmb(name, model) as peer:
        answers = (json.loads(line[4:]) for line in peer.stdout if line.startswith("out:"))
        tmb, start = next(answers), time.perf_counter()
        fit = prim.laplace_fit(f, u, theta)
        errors, whole = np.r_[fit.theta_errors, fit.mode_errors], time.perf_counter() - start
        value, gradient = (evaluate := evaluator(model))(theta)
        ours, theirs = [], []
        for k in range(1, 17):
            print(near(fit.theta, k).tolist(), file=peer.stdin, flush=True)
            theirs.append(next(answers))
            time.sleep(0.2)  # for the idle threads of each side's BLAS to stop spinning
            ours.append(seconds(lambda k=k: evaluate(near(fit.theta, k))))
            time.sleep(0.2)
    our, their = statistics.median(ours[1:]), statistics.median(theirs[1:])
    slopes = abs(gradient - np.array(tmb["gradient"])).max() / abs(gradient).max()
    print(
        f"{name}, {len(u):,} latent variables\n"
        f"  value and gradient: {1e3 * our:.0f} ms, TMB {1e3 * their:.0f} ms, {their / our:.1f}x\n"
        f"  new model to errors: {whole:.1f} s, or {whole / tmb['set_up']:.1f} of TMB's set-ups. "
        f"TMB {tmb['set_up'] + tmb['fit']:.1f} s, and {tmb['template']:.0f} s for its template\n"
        f"  differences: value {abs(value / tmb['value'] - 1):.0e}, gradient {slopes:.0e}, "
        f"errors {abs(errors / np.array(tmb['errors']) - 1).max():.0e}",
        flush=True,
    )


def at_scale(name: str, scale: int) -> None:
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    f, u, theta, _ = model = MODELS[name](scale)
    evaluate, hessian = evaluator(model), prim.hessian(f, sparse=True)(u, theta)
    first = seconds(lambda: evaluate(theta))
    each = statistics.median(seconds(lambda k=k: evaluate(near(theta, k))) for k in range(1, 6))
    matrix = prim.to_scipy(hessian)
    matrix.setdiag(1 + abs(matrix).sum(1))
    matrix = type(hessian).from_scipy_sparse(matrix)
    logdet = jax.jit(lambda k: prim.factorize(k * matrix, True).logdet())
    alone = statistics.median(seconds(lambda k=k: logdet(1.0 + k)) for k in range(5))
    print(
        f"{name:10} {len(u):7,}: first call {first:4.1f} s, then {1e3 * each:5.0f} ms. One "
        f"factorisation {1e3 * alone:5.1f} ms. Peak {peak():,.0f} MiB",
        flush=True,
    )


if __name__ == "__main__":
    is_scaling = sys.argv[1:2] == ["scaling"]
    if not set(names := sys.argv[1 + is_scaling :] or list(MODELS)) <= set(MODELS):
        sys.exit(f"{__doc__}\nThe models are {', '.join(MODELS)}.")
    print(machine())
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in names:
            for job in [(name, 1), (name, 10)] if is_scaling else [(name,)]:
                pool.apply(at_scale if is_scaling else beside_tmb, job)
