"""What a user does first: `python main_job.py FRAMEWORK` optimises a small model and trains it."""

import importlib
import sys

import numpy as np

name = sys.argv[1]
framework, api = importlib.import_module(name), importlib.import_module(f"lightop.{name}")
nn = framework.nn
model = nn.Sequential(nn.Linear(32, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 4))
x, target = framework.randn([16, 32]), framework.randn([16, 4])
stock = model(x).detach().numpy()

api.optimize(model)
assert any(entry.fused for entry in api.explain(model)), api.explain(model)
np.testing.assert_allclose(model(x).detach().numpy(), stock, atol=1e-5)

if name == "paddle":
    optimizer = framework.optimizer.SGD(0.05, model.parameters())
else:
    optimizer = framework.optim.SGD(model.parameters(), 0.05)
before = ((model(x) - target) ** 2).mean()
before.backward()
optimizer.step()
after = ((model(x) - target) ** 2).mean()
assert after.item() < before.item()
assert (model[1].weight.detach().numpy() != 1).any()
print(f"trained with {api.__file__}")
