import numpy as np
import oneflow as flow

import lightop.oneflow
from tests.drivers.framework import FrameworkDriver


def has_rows(tensor):
    return tensor.ndim == 0 or tensor.shape[0] > 0


def feedable(tensor):
    """OneFlow ends the process if a graph's input has no rows, so those get one, which the graph slices off."""
    return tensor if has_rows(tensor) else flow.zeros(1, *tensor.shape[1:], dtype=tensor.dtype, device=tensor.device)


def with_rows(tensor, any_rows):
    return tensor if any_rows else tensor[:0]


class Inference(flow.nn.Graph):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def build(self, *inputs):
        return self.module(*inputs)


def run_graph(graph, *inputs):
    """A build that raises leaves its tensors' names behind, and they can end a later one. See docs/oneflow.md."""
    try:
        return graph(*inputs)
    except Exception:
        Inference(flow.nn.ReLU())(flow.ones(1))
        raise


class GradientProbe(flow.nn.Module):
    """A graph gives no gradients, only updated parameters. So a parameter of zeros is added to each wanted
    input, and one step of SGD at rate 1 leaves minus that input's gradient in it. A graph copies its inputs, so
    tensors to be updated are buffers instead."""

    def __init__(self, function, tensors, wanted, layer, updated):
        super().__init__()
        self.function, self.names, self.layer = function, list(tensors), layer
        for name in wanted:
            self.register_parameter(f"zero_{name}", flow.nn.Parameter(flow.zeros_like(feedable(tensors[name]).float())))
        for name in updated:
            self.register_buffer(f"state_{name}", tensors[name])
        self.updated = updated
        self.wanted, self.rows = wanted, {name: has_rows(tensor) for name, tensor in tensors.items()}

    def forward(self, *inputs):
        def probed(name, tensor):
            if name in self.updated:
                return getattr(self, f"state_{name}")
            if name in self.wanted:
                tensor = (tensor.float() + getattr(self, f"zero_{name}")).to(tensor.dtype)
            return with_rows(tensor, self.rows[name])

        return self.function(self.layer, *map(probed, self.names, inputs))


def inner_product(a, b):
    """OneFlow's product takes at most eight axes."""
    return (a.flatten() * b.flatten() if a.ndim > 8 else a * b).sum()


class Training(flow.nn.Graph):
    def __init__(self, probe, incoming):
        super().__init__()
        self.probe, self.incoming = probe, incoming
        self.add_optimizer(flow.optim.SGD(probe.parameters(), lr=1.0))

    def build(self, *inputs):
        outputs = self.probe(*inputs)
        products = [inner_product(o.float(), g) for o, g in zip(outputs, self.incoming, strict=True) if g is not None]
        sum(products[1:], products[0]).backward()
        return outputs


class OneFlowDriver(FrameworkDriver):
    api, library = lightop.oneflow, flow

    @classmethod
    def has_gpu(cls):
        return flow.cuda.is_available()

    def from_numpy(self, values, dtype):
        return flow.tensor(values, device=self.device).to(getattr(flow, dtype))

    def to_numpy(self, tensor):
        return np.array(tensor.detach().float().numpy())

    def leaf(self, tensor, requires_grad):
        return tensor.detach().requires_grad_(requires_grad and not self.traced)

    def seed(self, value):
        flow.manual_seed(value)

    def assign(self, parameter, array):
        parameter.data.copy_(self.tensor(array).reshape(parameter.shape))

    def grad(self, outputs, inputs, incoming, **options):
        # OneFlow's engine runs a node once for each root that it is, so give each root a node of its own.
        roots = [output.clone() for output in outputs] if len(outputs) > 1 else outputs
        return flow.autograd.grad(roots, inputs, incoming, **options)

    def differentiator(self, function, tensors, incoming, wanted, layer, updated):
        if not self.traced:
            return super().differentiator(function, tensors, incoming, wanted, layer, updated)
        probe = GradientProbe(function, tensors, wanted, layer, updated)
        zeros = {name: getattr(probe, f"zero_{name}") for name in probe.wanted}
        graph = (
            Training(probe, [g if g is None else feedable(g).float() for g in incoming]) if zeros else Inference(probe)
        )

        def differentiate():
            outputs = run_graph(graph, *map(feedable, tensors.values()))
            grads = [
                with_rows(-zero.detach(), probe.rows[name]).to(tensors[name].dtype) for name, zero in zeros.items()
            ]
            for zero in zeros.values():
                zero.data.fill_(0)  # `zeros_` also ends the process past eight axes
            return outputs, grads

        return differentiate


DRIVER = OneFlowDriver
