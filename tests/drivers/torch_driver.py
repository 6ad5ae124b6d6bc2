import torch

import lightop.torch
from tests.drivers.framework import FrameworkDriver

# A declined convolution runs on cuDNN, which by default rounds float32 operands to TF32.
torch.backends.cudnn.allow_tf32 = False


class TorchDriver(FrameworkDriver):
    api, library = lightop.torch, torch

    @classmethod
    def has_gpu(cls):
        return torch.cuda.is_available()

    def from_numpy(self, values, dtype):
        return torch.from_numpy(values).to(self.device, getattr(torch, dtype))

    def to_numpy(self, tensor):
        return tensor.detach().float().cpu().numpy()

    def leaf(self, tensor, requires_grad):
        return tensor.detach().requires_grad_(requires_grad)

    def seed(self, value):
        torch.manual_seed(value)

    def assign(self, parameter, array):
        parameter.data.copy_(self.tensor(array).reshape(parameter.shape))

    def grad(self, outputs, inputs, incoming, **options):
        return super().grad(outputs, inputs, incoming, **{"allow_unused": True} | options)

    def trace(self, function):
        # Inductor would only add a wrapper round the same calls. frameworks/torch runs each op under it.
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend="aot_eager")


DRIVER = TorchDriver
