"""Runs on each rank, started by test_distributed.py. Its arguments are the rank, their number and a file."""

import datetime
import sys

import dtensor_checks
import language_model_checks
import model_checks
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

rank, count = map(int, sys.argv[1:3])
limit = datetime.timedelta(seconds=120)
backend = "nccl" if count == 1 else "gloo"
dist.init_process_group(backend, f"file://{sys.argv[3]}", timeout=limit, rank=rank, world_size=count)
if count == 1:
    language_model_checks.check_training(init_device_mesh("cuda", (1,)))
elif count == 2:
    mesh = init_device_mesh("cpu", (2,))
    dtensor_checks.on_a_line(mesh)
    model_checks.on_a_line(mesh)
    language_model_checks.check_training(mesh)
else:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    dtensor_checks.on_a_grid(mesh)
    model_checks.on_a_grid(mesh)
dist.barrier()
dist.destroy_process_group()
print("all checks passed")
