"""Which custom ops are shown, by their code, to repeat their results."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, cos

from tightfit_graph._fx.purity import is_pure

LOG, SCALE, NUMBERS = [], 2, itertools.count()
GENERATOR = random.SystemRandom()


def op_of(function):
    name, schema = f"purity::op{next(NUMBERS)}", "(Tensor x) -> Tensor"
    return torch.library.custom_op(name, function, mutates_args=(), schema=schema)


def arithmetic(x: Tensor) -> Tensor:
    return F.gelu(cos(x.to(torch.float64))) * math.sqrt(x.size(0)) + torch.rand_like(x)


def fills_its_result(x):
    result, start = torch.zeros(x.shape, device=x.device), 0
    for index, end in enumerate([int(each) for each in x[0].tolist()]):
        torch.mm(x[start:end], x, out=result[start:end])
        result[index] += 1
        start = end
    return result.mul_(2)


INNER = op_of(arithmetic)


def calls_plain_code(x):
    return INNER(torch.ops.aten.sin(fills_its_result(x)))


def seeds_python(x):
    random.seed(0)
    return x * random.random()


def draws_from_the_system(x):
    return x * GENERATOR.random()


def seeds_itself(x):
    generator = torch.Generator()
    generator.seed()
    return torch.rand(x.shape, generator=generator)


def seeds_torch(x):
    torch.manual_seed(0)
    return torch.rand_like(x)


def reads_a_global(x):
    return x * SCALE


def counts(x):
    global SCALE
    SCALE = 3
    return x.clone()


def counts_on_itself(x):
    arithmetic.calls = 1
    return x.clone()


def logs(x):
    LOG.append(x)
    return x.clone()


def logs_in_a_default(x, log=LOG):
    return x * len(log)


def prints(x):
    print(x)
    return x.clone()


def imports(x):
    import time

    return x * time.time()


def writes_its_argument(x):
    row = x[0]
    row += 1
    return x.clone()


def writes_through_a_method(x):
    return x.view(-1).add_(1).clone()


def reads_an_address(x):
    return x + x.data_ptr() % 128


def reads_a_version(x):
    return x * x._version


def calls_other_code(x):
    return logs(x)


def with_a_cell():
    seen = []

    def remembers(x):
        return x * len(seen)

    return remembers


def overload(op):
    return op._opoverload


@pytest.mark.parametrize("function", [arithmetic, fills_its_result, calls_plain_code])
def test_plain_code_is_pure(function):
    assert is_pure(overload(op_of(function)))


@pytest.mark.parametrize(
    "function",
    [
        *(seeds_python, draws_from_the_system, seeds_itself, seeds_torch, reads_a_global),
        *(counts, counts_on_itself, logs, logs_in_a_default, prints, imports, calls_other_code),
        *(writes_its_argument, writes_through_a_method, with_a_cell()),
        *(reads_an_address, reads_a_version),
    ],
)
def test_code_that_reaches_beyond_its_result_is_not(function):
    assert not is_pure(overload(op_of(function)))


def test_every_devices_kernel_is_read():
    op = op_of(arithmetic)
    op.register_kernel("cuda")(logs)
    assert not is_pure(overload(op))


def test_an_op_whose_code_cannot_be_found_is_not_pure():
    torch.library.define("purity::native", "(Tensor x) -> Tensor")
    assert not is_pure(torch.ops.purity.native.default)
