import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import wmmd

# Rows on each rank. The first ten rows are all one group, so rank 0 lacks the other.
LAYOUTS = [(7, 23), (30, 0), (15, 15)]


def rank_main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    x, weights, model = torch.randn(30, 4), torch.rand(30), nn.Linear(4, 3)
    groups, strata = (torch.arange(30) >= 10).long(), torch.arange(30) % 2
    whole = wmmd.MMDLoss("median")(model(x), groups, weights, strata)
    expected = torch.autograd.grad(whole, model.weight)[0]

    parallel = nn.parallel.DistributedDataParallel(model)
    for sizes in LAYOUTS:
        mine = [part.split(sizes)[rank] for part in (x, groups, weights, strata)]
        model.zero_grad()
        loss = wmmd.MMDLoss("median", distributed=True)(parallel(mine[0]), *mine[1:])
        loss.backward()
        torch.testing.assert_close(loss, whole)
        torch.testing.assert_close(model.weight.grad, expected, rtol=1e-4, atol=1e-7)

    for objective in ("auto", "paper"):
        alone, together = (
            wmmd.InvariantLoss(strata, groups, objective=objective, distributed=flag)
            for flag in (False, True)
        )
        z = model(x)
        expected = torch.autograd.grad(alone(z[:, :2], strata, groups, z), model.weight)[0]
        for sizes in LAYOUTS:
            mine = [part.split(sizes)[rank] for part in (x, strata, groups)]
            model.zero_grad()
            z = parallel(mine[0])
            together(z[:, :2], *mine[1:], z).backward()
            torch.testing.assert_close(model.weight.grad, expected, rtol=1e-4, atol=1e-7)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort a process that shuts its interpreter down under them


def test_two_ranks_give_the_gradient_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)
