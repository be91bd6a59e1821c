"""Real processes are killed, interrupted and starved of disk. Nothing may be lost or repeated."""

import multiprocessing
import os
import random
import resource
import signal
import time
from dataclasses import replace
from functools import partial

import pandas as pd
import psutil
import pytest
import torch
import toy_sweep
from torch import nn

from wmmd._estimators.finetune import EncoderLearner, JobFolder, Tuning
from wmmd._inputs.labels import Labels
from wmmd._plumbing.device import using_device
from wmmd._plumbing.storage import run_jobs, stored_result
from wmmd._search.methods import METHODS
from wmmd._search.search import cross_fit, select
from wmmd._search.targets import Classification
from wmmd.method import trainer
from wmmd.method.models import Network
from wmmd.method.objective import Objective
from wmmd.method.weights import seeded
from wmmd.paper.experiment import gather, plan, reproduce
from wmmd.paper.protocol import PROFILES

# Drivers are forked from a server that has imported torch, so that each starts at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["wmmd._plumbing.storage"])


def drive(folder, workers=1, scheduler=None):
    process = CONTEXT.Process(target=toy_sweep.main, args=(folder, workers, scheduler))
    process.start()
    return process


def starts(folder):
    log = folder / "starts"
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finish(folder):
    jobs = toy_sweep.jobs(folder)
    run_jobs(jobs, folder)
    assert [stored_result(folder, job.key).records[0]["square"] for job in jobs] == [
        k * k for k in range(toy_sweep.COUNT)
    ]
    assert {state for *_, state in starts(folder)} == {"new"}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.exhaustive
def test_driver_killed_at_random_moments(tmp_path):
    draw, done = random.Random(0), set()
    for _ in range(20):
        before, driver = len(starts(tmp_path)), drive(tmp_path)
        wait_until(lambda: len(starts(tmp_path)) > before or not driver.is_alive())  # noqa: B023
        time.sleep(draw.uniform(0.17, 0.22))  # around the moment that the result is written
        driver.kill()
        driver.join()
        now = {job.key for job in toy_sweep.jobs(tmp_path) if stored_result(tmp_path, job.key)}
        assert now >= done
        done = now
    finish(tmp_path)


@pytest.mark.parametrize(
    "victim, how", [("driver", "SIGKILL"), ("driver", "SIGINT"), ("worker", "SIGKILL")]
)
@pytest.mark.grid(1)
def test_a_pool_ends_cleanly_and_resumes(tmp_path, victim, how):
    driver = drive(tmp_path, 2)
    wait_until(lambda: len(starts(tmp_path)) >= 3)
    with pytest.raises(OSError, match="another run is using"):
        run_jobs(toy_sweep.jobs(tmp_path), tmp_path)
    os.kill(
        driver.pid if victim == "driver" else int(starts(tmp_path)[-1][0]), getattr(signal, how)
    )
    wait_until(lambda: not driver.is_alive())
    assert driver.exitcode != 0
    wait_until(lambda: all(is_gone(int(pid)) for pid, *_ in starts(tmp_path)))
    finish(tmp_path)


def drive_with_no_room(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(OSError, match="too large"):
        toy_sweep.main(folder, 1)


@pytest.mark.exhaustive
def test_a_write_that_runs_out_of_room_stops_the_sweep(tmp_path):
    run_jobs(toy_sweep.jobs(tmp_path)[:3], tmp_path)
    driver = CONTEXT.Process(target=drive_with_no_room, args=(tmp_path,))
    driver.start()
    driver.join()
    assert driver.exitcode == 0 and len(list(tmp_path.glob("*.safetensors"))) == 3
    finish(tmp_path)


def test_a_truncated_result_is_made_again(tmp_path):
    finish(tmp_path)
    os.truncate(next(tmp_path.glob("*.safetensors")), 1000)
    finish(tmp_path)
    assert len(starts(tmp_path)) == toy_sweep.COUNT + 1


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, resources={"GPU": 1}, **options
    ) as cluster:
        yield cluster.scheduler_address


def test_a_cluster_outlives_a_worker_and_a_driver(cluster, tmp_path):
    driver = drive(tmp_path, scheduler=cluster)
    wait_until(lambda: len(starts(tmp_path)) >= 2)
    os.kill(int(starts(tmp_path)[-1][0]), signal.SIGKILL)
    wait_until(lambda: len(starts(tmp_path)) >= 6)
    driver.kill()
    driver.join()
    run_jobs(toy_sweep.jobs(tmp_path), tmp_path, scheduler=cluster)
    assert all(stored_result(tmp_path, job.key) for job in toy_sweep.jobs(tmp_path))
    finish(tmp_path)


def test_a_cluster_is_told_the_device(cluster, tmp_path):
    with using_device("cpu:0"):
        run_jobs([toy_sweep.Where("a")], tmp_path, scheduler=cluster)
    assert stored_result(tmp_path, "a").records == [{"device": "cpu:0"}]


@pytest.mark.exhaustive
def test_a_cluster_gives_the_same_table(cluster, tmp_path):
    profile = replace(PROFILES["smoke"], simulations=1, backgrounds=("noisy",))
    local = reproduce(profile, gather(), tmp_path / "local")
    remote = reproduce(profile, gather(), tmp_path / "remote", scheduler=cluster)
    pd.testing.assert_frame_equal(local.candidates, remote.candidates, check_exact=True)


def test_identity_follows_settings_and_data():
    smoke, material = PROFILES["smoke"], gather()
    longer = replace(smoke, schedule=replace(smoke.schedule, epochs=4))
    plans = (
        plan(smoke, material),
        plan(longer, material),
        plan(smoke, replace(material, digest="other")),
    )
    assert len({job.key for jobs in plans for job in jobs}) == 3 * len(plans[0])
    assert plan(replace(smoke, simulations=9), material)[0].key == plans[0][0].key


def toy_problem():
    generator = seeded(0)
    y, aux = torch.randint(2, (2, 200), generator=generator)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        encoder = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU())
    return encoder, torch.randn(200, 3, generator=generator) + y[:, None], Labels(y, aux)


def toy_pictures(convolution, layout, *shape):
    *_, rows = toy_problem()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        encoder = nn.Sequential(convolution(3, 4, 2), nn.ReLU(), convolution(4, 2, 2), nn.Flatten())
        return encoder.to(memory_format=layout), torch.randn(200, 3, *shape), rows


@pytest.mark.parametrize(
    "problem",
    [
        toy_problem,
        partial(toy_pictures, nn.Conv2d, torch.channels_last, 4, 4),
        partial(toy_pictures, nn.Conv3d, torch.channels_last_3d, 3, 3, 3),
    ],
    ids=["linear", "channels_last", "channels_last_3d"],
)
@pytest.mark.parametrize("objective", [Objective(alpha=1, l2=1e-3), Objective(dro=0.1)])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, monkeypatch, objective, problem):
    monkeypatch.setattr(trainer, "_CHECKPOINT_SECONDS", 0)

    def trained(checkpoint, stop_after=None):
        (encoder, x, rows), steps = problem(), []

        def jitter(x, generator):
            steps.append(1)
            if len(steps) == stop_after:
                raise KeyboardInterrupt
            return x + 0.1 * torch.randn(x.shape, generator=generator)

        model, schedule = (
            Network(encoder, x[:2], 2),
            trainer.Schedule(5, 50, 0.01, anneal=True),
        )
        trainer.train(
            model, x, rows, [objective], schedule, seeded(1), augment=jitter, checkpoint=checkpoint
        )
        return model.state_dict(), len(steps)

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "state", stop_after=11)
    (unbroken, all_steps), (resumed, later_steps) = trained(None), trained(tmp_path / "state")
    assert (all_steps, later_steps) == (20, 12)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_diverged_candidate_is_recorded_and_the_rest_go_on(tmp_path):
    (encoder, x, rows), auto = toy_problem(), METHODS["auto"]
    objectives, schedule = [Objective(l2=float("inf")), Objective()], trainer.Schedule(3, 50, 0.01)
    learner = EncoderLearner(encoder, objectives, Tuning(schedule), JobFolder(tmp_path))
    twice, held_out = torch.arange(400) % 200, torch.arange(400) >= 200
    problem = x[twice], rows[twice], Classification([0, 1]), auto, seeded(0)
    fit = select(cross_fit([learner], *problem, validation=held_out), seeded(0))
    assert fit.selection.winner == 1 and "diverged" in fit.selection.table["failure"][0]
    assert "1 of 2 candidate models failed" in " ".join(fit.notes)
