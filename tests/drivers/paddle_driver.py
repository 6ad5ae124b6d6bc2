import paddle
from paddle.jit.dy2static.pir_partial_program import RunnableProgram

import lightop.paddle
from tests.drivers.framework import FrameworkDriver


def values_without_a_cycle(program, all_values=RunnableProgram._get_program_all_values):
    """Paddle 3.3 leaves this list in a reference cycle, with wrappers that point into the program.

    If they outlive it, pybind11 hands them out for other values at those addresses, and a later `to_static` crashes.
    """
    values = all_values(program)
    copy = list(values)
    values.clear()
    return copy


RunnableProgram._get_program_all_values = staticmethod(values_without_a_cycle)


class PaddleDriver(FrameworkDriver):
    api, library = lightop.paddle, paddle

    @classmethod
    def has_gpu(cls):
        return paddle.device.cuda.device_count() > 0

    def from_numpy(self, values, dtype):
        paddle.set_device("gpu" if self.device == "cuda" else "cpu")
        if dtype in ("bfloat16", "float8_e4m3fn"):  # which NumPy lacks. Paddle's cast truncates, which is exact here
            return paddle.to_tensor(values).astype(dtype)
        return paddle.to_tensor(values.astype(dtype))

    def view(self, tensor, step, argument):
        return tensor.transpose(argument) if step == "permute" else super().view(tensor, step, argument)

    def to_numpy(self, tensor):
        return tensor.detach().astype("float32").numpy()

    def leaf(self, tensor, requires_grad):
        tensor = tensor.detach()
        tensor.stop_gradient = not requires_grad
        return tensor

    def seed(self, value):
        paddle.seed(value)

    def assign(self, parameter, array):
        parameter.set_value(self.tensor(array).reshape(parameter.shape))

    def place(self, layer):
        return layer.to("gpu" if self.device == "cuda" else "cpu")

    def grad(self, outputs, inputs, incoming, **options):
        return paddle.grad(outputs, inputs, incoming, **options)

    def trace(self, function):
        def traceable(values):
            return function(*values)

        program = paddle.jit.to_static(traceable, full_graph=True)
        return lambda *values: program(list(values))


DRIVER = PaddleDriver
